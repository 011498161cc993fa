"""The same workloads through `polyport serve`, with one streaming client for each request."""

import asyncio
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec

from polyport.errors import EngineError
from polyport.results import CompletionOutput, RequestOutput
from polyport.sampling_params import SamplingParams


@contextmanager
def started_server(*arguments: str, **options: Any) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Its URL, on a free port of loopback, and its process."""
    command = [sys.executable, "-m", "polyport", "serve", "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise EngineError(f"the server did not start (exit status {process.wait()})")
            yield line.split()[-1], process
        finally:
            process.terminate()


class _Choice(msgspec.Struct):
    text: str
    token_ids: list[int]


class _Chunk(msgspec.Struct):
    choices: list[_Choice]


class StreamingClients:
    """Stands where `measure` expects an `LLM`. On bare sockets: an HTTP library would cost more than the server."""

    def __init__(self, url: str, key: str, vocabulary_size: int, max_model_len: int) -> None:
        self._url, self._key = urlsplit(url), key
        self.vocabulary_size, self.max_model_len = vocabulary_size, max_model_len
        self._decoder, self._runner = msgspec.json.Decoder(_Chunk), asyncio.Runner()
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    def generate(self, prompts: Any, params: Any, use_tqdm: bool) -> list[RequestOutput]:
        if isinstance(params, SamplingParams):
            prompts, params = [prompts], [params]
        return self._runner.run(self._all(prompts, params))

    def close(self) -> None:
        for _, writer in self._idle:
            writer.close()
        self._runner.close()

    async def _all(self, prompts: Sequence[Any], params: Sequence[SamplingParams]) -> list[RequestOutput]:
        return await asyncio.gather(*map(self._one, (prompt["prompt_token_ids"] for prompt in prompts), params))

    async def _one(self, prompt: list[int], params: SamplingParams) -> RequestOutput:
        body = msgspec.json.encode(vars(params) | {"prompt": prompt, "stream": True, "return_token_ids": True})
        head = (
            f"POST /v1/completions HTTP/1.1\r\nhost: {self._url.netloc}\r\nauthorization: Bearer {self._key}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        reader, writer = connection = await self._connection()
        output = CompletionOutput(0)
        try:
            writer.write(head.encode() + body)
            if b" 200 " not in (await reader.readuntil(b"\r\n\r\n"))[:15]:
                raise EngineError(f"the server refused a request: {(await reader.read(4096)).decode()}")
            # Our server never cuts an event, so the sizes of HTTP's chunks lie only between them.
            while not (data := (await reader.readuntil(b"\n\n")).partition(b"data: ")[2]).startswith(b"[DONE]"):
                [choice] = self._decoder.decode(data).choices
                output.text += choice.text
                output.token_ids += choice.token_ids
            await reader.readuntil(b"0\r\n\r\n")
        except (EOFError, msgspec.DecodeError) as error:
            raise EngineError(f"the server broke off an answer: {error}") from error
        self._idle.append(connection)
        return RequestOutput(None, prompt, [output])

    async def _connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Kept alive between requests, as OpenAI's client keeps its own."""
        while self._idle:
            if not (connection := self._idle.pop())[0].at_eof():
                return connection
        return await asyncio.open_connection(self._url.hostname, self._url.port, limit=2**24)
