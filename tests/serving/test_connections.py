"""Who may connect, and for how long. The server runs in this process, without a model."""

import asyncio
import socket
from unittest.mock import MagicMock

import httpx
import pytest
import uvicorn

from polyport.serving.app import Service
from polyport.serving.options import ServerOptions
from polyport.serving.server import _Server


def app(is_loopback=True, **options):
    return Service(MagicMock(), MagicMock(), ServerOptions(**options)).app(is_loopback)


@pytest.mark.parametrize(
    ("host", "from_a_page", "settings", "status"),
    [
        ("page.example:8000", True, {}, 403),
        ("localhost.example", True, {}, 403),
        ("localhost:8000", True, {}, 200),
        ("[::1]:8000", True, {}, 200),
        ("proxy.example", False, {}, 200),
        ("page.example", True, {"api_key": "key"}, 200),
        ("page.example", True, {"is_loopback": False}, 200),
    ],
)
def test_a_web_page_cannot_reach_a_keyless_server_under_its_own_name(host, from_a_page, settings, status):
    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app(**settings))) as client:
            return await client.get(
                f"http://{host}/health", headers={"origin": f"http://{host}"} if from_a_page else {}
            )

    assert asyncio.run(ask()).status_code == status


def test_a_connection_that_never_finishes_a_request_is_closed():
    async def run(listener):
        config = uvicorn.Config(app(), interface="asgi3", lifespan="off", log_config=None, timeout_keep_alive=0)
        server = _Server(config, MagicMock(), 1)
        serving = asyncio.create_task(server._serve([listener]))
        connections = [await asyncio.open_connection(*listener.getsockname()) for _ in range(2)]
        connections[1][1].write(b"GET /health HTTP/1.1\r\nhost")
        async with asyncio.timeout(60):
            received = [await reader.read() for reader, _ in connections]
        server.should_exit = True
        await serving
        return received

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert asyncio.run(run(listener)) == [b"", b""]
