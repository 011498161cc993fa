"""The life of the server: bind, load, serve, drain."""

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import uvicorn

from polyport.async_llm import AsyncLLM, follow_if_torchrun_worker
from polyport.errors import EngineError, OptionError
from polyport.sampling_params import LoRARequest
from polyport.serving.app import Service
from polyport.serving.catalogue import Catalogue
from polyport.serving.options import KEY_VARIABLES, ServerOptions

logger = logging.getLogger(__name__)

_STALLED_READER_SECONDS = 120
_IDLE_CONNECTION_SECONDS = 75
"""Longer than clients keep theirs, so that none sends on a connection just as we close it."""
_SECONDS_TO_SEND_ERRORS = 2
_TICKS_BETWEEN_SWEEPS = 10


def serve(model: str, engine: dict[str, Any], options: ServerOptions, adapters: Iterable[LoRARequest]) -> None:
    """Connections are refused until the model is warm. Then its URL is printed."""
    follow_if_torchrun_worker(model, engine)  # first, since the address and the files are those of rank 0's machine
    keys = [options.api_key, *map(os.environ.get, KEY_VARIABLES)]
    options, template = replace(options, api_key=next(filter(None, keys), None)), _read_template(options.chat_template)
    folder = _adapter_folder(options.lora_dir)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn drains first, then raises the signal again
    with _bind(options) as listener, AsyncLLM(model, **engine) as llm:
        catalogue = Catalogue(llm, options.served_model_name or [model], template, folder)
        for adapter in adapters:
            asyncio.run(catalogue.add(adapter))
        config = uvicorn.Config(
            Service(llm, catalogue, options).app(_is_loopback(listener)),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=round(options.shutdown_timeout) + _SECONDS_TO_SEND_ERRORS,
        )
        _allow_many_connections()
        gc.freeze()  # a full collection over torch's objects would hold up every stream
        try:
            _Server(config, llm, options.shutdown_timeout).run([listener])
        finally:
            if failure := llm.engine.failure:
                raise EngineError(f"{failure} ({llm.engine.close()})")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: AsyncLLM, deadline: float) -> None:
        super().__init__(config)
        self._engine, self._deadline = llm.engine, deadline
        self._engine.on_failure = lambda: setattr(self, "should_exit", True)
        self._idle_since: dict[tuple[Any, Any], float] = {}
        """By connection and its last request."""

    async def startup(self, sockets: Any = None) -> None:
        self._engine.listen()
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        print(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_BETWEEN_SWEEPS == 0:
            self._close_idle_connections()
        return await super().on_tick(counter)

    def _close_idle_connections(self) -> None:
        """uvicorn's own timer spares one that has sent nothing yet, or only part of a request's head."""
        now, connections = time.monotonic(), cast(set[Any], self.server_state.connections)
        idle = [(each, each.cycle) for each in connections if each.cycle is None or each.cycle.response_complete]
        self._idle_since = {key: self._idle_since.get(key, now) for key in idle}
        for (connection, _), since in self._idle_since.items():
            if now - since > self.config.timeout_keep_alive:
                connection.transport.close()

    async def shutdown(self, sockets: Any = None) -> None:
        if self._engine.failure:
            self.config.timeout_graceful_shutdown = _SECONDS_TO_SEND_ERRORS
        late = EngineError("the server shut down before the request had finished")
        asyncio.get_running_loop().call_later(self._deadline, self._engine.abort_all, late)
        await super().shutdown(sockets)


def _bind(options: ServerOptions) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    try:
        *kind, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {options.host} port {options.port}: {error}") from error
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _STALLED_READER_SECONDS)
    if not options.api_key and not _is_loopback(listener):
        logger.warning("Anyone who can reach %s can use this server. --api-key guards it.", options.host)
    return listener


def _is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is below our own on the queue."""
    with suppress(ValueError, OSError):  # macOS refuses its own hard limit
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _adapter_folder(given: str | None) -> Path | None:
    if given is None:
        return None
    if not (given and (folder := Path(given).expanduser().resolve()).is_dir()):
        raise OptionError(f"--lora-dir must be a folder, and {given!r} is none")
    return folder


def _read_template(given: str | None) -> str | None:
    if given is None or "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise OptionError(f"cannot read the chat template {given!r:.200}: {error}") from error
