"""Fetching images, only from the hosts that the operator lists."""

import asyncio
import base64
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import httpx

from polyport.serving.refusals import Refusal

MAX_FETCHES = 64
_MAX_REDIRECTS = 5
_SECONDS = 30
"""For all the images of a request."""


class Fetcher:
    def __init__(self, hosts: Sequence[str], most_bytes: int) -> None:
        self._hosts, self._most_bytes = {host.lower() for host in hosts}, most_bytes

    @cached_property
    def _transport(self) -> httpx.AsyncHTTPTransport:
        """Not a client, which would carry cookies from one user's request to the next, and follow redirects itself."""
        return httpx.AsyncHTTPTransport()

    async def resolve(self, messages: list[dict[str, Any]]) -> None:
        """Turn each image's URL into a data URL, in place."""
        parts, room = list(_remote_parts(messages)), self._most_bytes
        if len(parts) > MAX_FETCHES:
            raise Refusal(f"the request has {len(parts)} image URLs, and the limit is {MAX_FETCHES}")
        try:
            async with asyncio.timeout(_SECONDS):
                for part, url in parts:
                    data = await self._fetch(httpx.URL(url), room)
                    room -= len(data)
                    part["image_url"] = {"url": "data:image/*;base64," + base64.b64encode(data).decode()}
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, UnicodeError) as error:
            raise Refusal(f"an image could not be fetched: {type(error).__name__} {error}") from error

    async def _fetch(self, url: httpx.URL, room: int) -> bytearray:
        for _ in range(_MAX_REDIRECTS + 1):
            self._check(url)
            request = httpx.Request("GET", url, headers={"user-agent": "polyport", "accept-encoding": "identity"})
            response = await self._transport.handle_async_request(request)
            try:
                if not response.has_redirect_location:
                    return await self._download(response, room)
                url = url.join(response.headers["location"])
            finally:
                await response.aclose()
        raise Refusal(f"an image's URL redirects more than {_MAX_REDIRECTS} times")

    def _check(self, url: httpx.URL) -> None:
        """A host listed without a port is allowed only on the usual ones."""
        usual = {"http": 80, "https": 443}.get(url.scheme)
        host = f"[{url.host}]" if ":" in url.host else url.host
        if not usual:
            raise Refusal(f"an image's URL must be a data, http or https URL, not {str(url)!r:.60}")
        if not (f"{host}:{url.port or usual}" in self._hosts or (url.port is None and host in self._hosts)):
            raise Refusal(
                f"images are not fetched from {url.netloc.decode()!r:.200}: send a data URL, "
                "or start the server with --allowed-media-domains"
            )

    async def _download(self, response: httpx.Response, room: int) -> bytearray:
        if response.status_code != 200:
            raise Refusal(f"an image's host answered with status {response.status_code}")
        data = bytearray()
        async for chunk in response.aiter_raw():
            data += chunk
            if len(data) > room:
                raise Refusal(f"the images are too large: at most {self._most_bytes} bytes are fetched", 413)
        return data


def has_only_text(messages: list[dict[str, Any]]) -> bool:
    return all(part.get("type") == "text" for part in _parts(messages))


def _remote_parts(messages: list[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], str]]:
    for part in _parts(messages):
        match part:
            case {"type": "image_url", "image_url": str(url) | {"url": str(url)}} if url[:5].lower() != "data:":
                yield part, url


def _parts(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for message in messages:
        if isinstance(content := message.get("content"), list):
            yield from (part for part in content if isinstance(part, dict))
