"""Real server processes, on ports of loopback that they choose themselves."""

import json
import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass
from subprocess import Popen

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from polyport.bench.serving import started_server

KEY = "a-key"
HEADERS = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}


@dataclass
class Server:
    url: str
    process: Popen
    http: httpx.Client
    openai: openai.OpenAI
    """It checks every response against the types that are generated from OpenAI's schema."""

    def complete(self, **body):
        return self.http.post("/v1/completions", json={"prompt": "Hi", "temperature": 0, "max_tokens": 4} | body)

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(each.value for family in families for each in family.samples if each.name == f"polyport_{name}")

    def wait_for(self, **metrics):
        eventually(lambda: {name: self.metric(name) for name in metrics} == metrics)

    def wait_until_idle(self):
        self.wait_for(queue_length=0, num_requests_running=0, num_requests_waiting=0, kv_cache_used_pages=0)

    def connect(self):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", httpx.URL(self.url).port))
        return connection

    def post_without_reading(self, **body):
        connection = self.connect()
        connection.sendall(raw_request("/v1/completions", json.dumps(body).encode()))
        return connection

    @property
    def engine_process(self):
        [child] = psutil.Process(self.process.pid).children()
        return child


@contextmanager
def serving(model, *flags, **options):
    arguments = (str(model), "--device=cpu", "--served-model-name=model", f"--api-key={KEY}", *flags)
    with (
        started_server(*arguments, **options) as (url, process),
        httpx.Client(base_url=url, headers=HEADERS, timeout=120, trust_env=False) as http,
    ):
        own = {"http_client": openai.DefaultHttpxClient(trust_env=False), "_strict_response_validation": True}
        with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, **own) as client:
            yield Server(url, process, http, client)


def raw_request(path, body, length=None):
    headers = HEADERS | {"host": "here", "connection": "close", "content-length": length or len(body)}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode() + body


def events(text):
    """A stream's chunks. It must end properly."""
    *chunks, last = (line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: "))
    assert last == "[DONE]"
    return list(map(json.loads, chunks))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
