"""The routes."""

import hmac
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from polyport.async_llm import AsyncLLM
from polyport.errors import PolyportError
from polyport.serving.bodies import B, Chat, Completion, Detokenize, LoadAdapter, Tokenize, UnloadAdapter, read_body
from polyport.serving.catalogue import Catalogue
from polyport.serving.chat import ChatReply
from polyport.serving.completions import CompletionReply
from polyport.serving.exchange import exchange
from polyport.serving.media import Fetcher, has_only_text
from polyport.serving.metrics import Metrics
from polyport.serving.options import ServerOptions
from polyport.serving.refusals import Refusal, as_refusal, error_response, json_response
from polyport.serving.threads import inline_if
from polyport.serving.tokens import detokenize, tokenize

_QUICKLY_MADE_ANSWERS = 8
_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class Service:
    def __init__(self, llm: AsyncLLM, catalogue: Catalogue, options: ServerOptions) -> None:
        self._llm, self._catalogue, self._options = llm, catalogue, options
        self._metrics = Metrics(llm.engine)
        self._fetcher = Fetcher(options.allowed_media_domains or (), options.max_body_bytes)

    def app(self, is_loopback: bool) -> ASGIApp:
        handlers: Any = dict.fromkeys((PolyportError, HTTPException, Exception), self._refuse)
        app = FastAPI(openapi_url=None, exception_handlers=handlers, redirect_slashes=False)
        readings: dict[str, Any] = {
            "/health": self._health,
            "/metrics": self._measure,
            "/explain": self._explain,
            "/v1/models": self._models,
            "/v1/models/{name:path}": self._model,
        }
        actions = {
            "/v1/chat/completions": partial(self._generate, Chat, ChatReply),
            "/v1/completions": partial(self._generate, Completion, CompletionReply),
            "/tokenize": partial(self._convert, Tokenize, tokenize),
            "/detokenize": partial(self._convert, Detokenize, detokenize),
        }
        for path, read in readings.items():
            app.add_route(path, read, ["GET"])
        for path, act in actions.items():
            app.add_route(path, _Action(act), ["POST"])  # type: ignore[arg-type]  # an ASGI app is a route too
        app.add_route("/v1/load_lora_adapter", self._load, ["POST"])
        app.add_route("/v1/unload_lora_adapter", self._unload, ["POST"])
        if self._options.api_key:
            return partial(self._guard, app)
        return partial(self._guard_loopback, app) if is_loopback else app

    async def _guard_loopback(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """A web page can make its own name resolve to loopback. The browser then lets it post and read freely."""
        headers = Headers(scope=scope)
        if "origin" in headers and not _LOOPBACK_HOST.fullmatch(headers.get("host", "")):
            app = await self._refuse(None, Refusal("without --api-key, web pages must call this server localhost", 403))
        await app(scope, receive, send)

    async def _guard(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        expected = (self._options.api_key or "").encode(errors="surrogateescape")
        is_right = scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), expected)
        if not is_right and scope["path"] != "/health":
            app = await self._refuse(None, Refusal("the API key is missing or wrong", 401, code="invalid_api_key"))
        await app(scope, receive, send)

    async def _refuse(self, _request: Request | None, error: Exception) -> Response:
        self._metrics.count_error(as_refusal(error).status)
        return error_response(error)

    async def _health(self, _request: Request) -> Response:
        self._llm.engine.listen()
        return json_response({"status": "ok"})

    async def _measure(self, _request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _explain(self, _request: Request) -> Response:
        return json_response(self._llm.binding)

    async def _models(self, _request: Request) -> Response:
        return json_response({"object": "list", "data": self._catalogue.cards()})

    async def _model(self, request: Request) -> Response:
        return json_response(self._catalogue.card(request.path_params["name"]))

    async def _generate(self, kind: Any, new_reply: Any, request: Request, send: Send) -> None:
        arrived_at = time.monotonic()
        with self._places(1):
            body, is_small = await self._read(request, kind)
            count, most = body.n * (len(body.prompts) if kind is Completion else 1), self._options.max_queue_length
            if count > most:
                raise Refusal(f"the request asks for {count} answers, and the limit is {most}")
            with self._places(count - 1):
                name, served = await self._catalogue.find(body.model)
                has_grammar = "grammar" in (body.structured_outputs or ())  # another process reads GBNF
                is_quick = is_small and count <= _QUICKLY_MADE_ANSWERS and not has_grammar
                reply = await inline_if(is_quick, new_reply, body, name, served)
                del body
                try:
                    await exchange(self._llm.engine, reply, request.receive, send)
                finally:
                    self._metrics.count_job(reply.job, arrived_at)

    async def _convert(self, kind: Any, convert: Any, request: Request, send: Send) -> None:
        with self._places(1):
            body, is_small = await self._read(request, kind)
            _, served = await self._catalogue.find(body.model)
            await json_response(await inline_if(is_small, convert, body, served))(request.scope, request.receive, send)

    async def _load(self, request: Request) -> Response:
        with self._places(1):
            body, _ = await self._read(request, LoadAdapter)
            await self._catalogue.load(body.lora_name, body.lora_path, body.load_inplace)
        return json_response(self._catalogue.card(body.lora_name))

    async def _unload(self, request: Request) -> Response:
        with self._places(1):
            body, _ = await self._read(request, UnloadAdapter)
        self._catalogue.unload(body.lora_name)
        return json_response({"id": body.lora_name, "object": "model", "deleted": True})

    async def _read(self, request: Request, kind: type[B]) -> tuple[B, bool]:
        body, is_small = await read_body(request, kind, self._options.max_body_bytes)
        if isinstance(body, Chat) and not has_only_text(body.messages):
            await self._fetcher.resolve(body.messages)
            return body, False
        return body, is_small

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        most = self._options.max_queue_length
        if self._metrics.queue_length + count > most:
            raise Refusal(f"the queue is full: its limit is {most} answers", 429, code="rate_limit_exceeded")
        self._metrics.queue_length += count
        try:
            yield
        finally:
            self._metrics.queue_length -= count


class _Action:
    """A route that sends its own response, and so knows when the client has taken it."""

    def __init__(self, act: Callable[[Request, Send], Awaitable[None]]) -> None:
        self._act = act

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._act(Request(scope, receive), send)
