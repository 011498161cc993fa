"""Many clients at once, some of them careless. For the full size: `PYTHONPATH=tests python -m support.soak`."""

import asyncio
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

import httpx
import psutil

from support.adapters import ALL_LINEAR, make_adapter
from support.servers import raw_request, serving
from support.tiny_models import Checkpoints

MALFORMED = [b"", b"{", b"[]", b"\xff", b"[" * 9999, b'{"prompt": []}']
MALFORMED += [b'{"prompt": "a", "structured_outputs": {"regex": "("}}']
PROMPTS = [f"{index} " * (3 + index) for index in range(12)]
LENGTH = 12
ADAPTERS = ("first", "second", "third")


def make_adapters(base, folder):
    return {name: make_adapter(base, folder / name, seed, **ALL_LINEAR)[1] for seed, name in enumerate(ADAPTERS)}


class Soak:
    def __init__(self, server, connections):
        self._server, self._connections, self._draw = server, connections, random.Random(0)
        self._expected = {each: self._text(server.complete(**self._body(each)).content) for each in PROMPTS}
        self._adapted_texts = {each: set() for each in PROMPTS}
        for path in ADAPTERS:
            server.http.post("/v1/load_lora_adapter", json={"lora_name": "0", "lora_path": path, "load_inplace": True})
            for prompt, texts in self._adapted_texts.items():
                texts.add(self._text(server.complete(**self._body(prompt, model="0")).content))
        self.outcomes = Counter()

    def run(self, requests):
        """Returns the resident memory of both processes, once every page is back."""
        kinds = [self._whole, self._streamed, self._structured, self._malformed, self._leaving]
        kinds += [self._adapted, self._changing]
        asyncio.run(self._all(iter(self._draw.choices(kinds, [4, 4, 1, 1, 2, 3, 1], k=requests))))
        self._server.wait_until_idle()
        return sum(
            each.memory_info().rss for each in (psutil.Process(self._server.process.pid), self._server.engine_process)
        )

    async def _all(self, kinds):
        async def client():
            for kind in kinds:
                self.outcomes[kind.__name__, await asyncio.wait_for(kind(self._draw.choice(PROMPTS)), 120)] += 1

        await asyncio.gather(*(client() for _ in range(self._connections)))

    def _body(self, prompt, **changes):
        return {"prompt": prompt, "temperature": 0, "max_tokens": LENGTH, "ignore_eos": True} | changes

    def _text(self, body):
        return json.loads(body)["choices"][0]["text"]

    async def _post(self, body, path="/v1/completions", leave_after=None):
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(self._server.url).port)
        request = raw_request(path, body if isinstance(body, bytes) else json.dumps(body).encode())
        try:
            writer.write(request[:-5] if leave_after == 0 else request)
            if leave_after is not None:
                return await asyncio.sleep(leave_after)
            head, _, rest = (await reader.read()).partition(b"\r\n\r\n")
            return int(head.split()[1]), rest
        finally:
            writer.close()

    async def _whole(self, prompt):
        status, body = await self._post(self._body(prompt))
        assert status == 429 or self._text(body) == self._expected[prompt]
        return status

    async def _streamed(self, prompt):
        status, body = await self._post(self._body(prompt, stream=True))
        chunks = [line[6:] for line in body.split(b"\n") if line.startswith(b"data: ")]
        assert status == 429 or ("".join(map(self._text, chunks[:-1])), chunks[-1]) == (
            self._expected[prompt],
            b"[DONE]",
        )
        return status

    async def _structured(self, prompt):
        choices = [str(self._draw.random()) for _ in range(2)]
        status, body = await self._post({"prompt": prompt, "structured_outputs": {"choice": choices}})
        assert status == 429 or self._text(body) in choices
        return status

    async def _adapted(self, prompt):
        status, body = await self._post(self._body(prompt, model=self._draw.choice("001")))
        assert status in (404, 429) or self._text(body) in self._adapted_texts[prompt]
        return status

    async def _changing(self, _):
        loading = {"lora_name": self._draw.choice("01"), "lora_path": self._draw.choice(ADAPTERS), "load_inplace": True}
        body, action = self._draw.choice([(loading, "load"), (loading, "load"), ({"lora_name": "1"}, "unload")])
        status, _ = await self._post(body, f"/v1/{action}_lora_adapter")
        assert status in (200, 404, 429)
        return status

    async def _malformed(self, _):
        status, body = await self._post(self._draw.choice(MALFORMED))
        assert status in (400, 429)
        assert json.loads(body)["error"]["message"]
        return status

    async def _leaving(self, prompt):
        body = self._body(prompt, max_tokens=400, n=2, stream=self._draw.random() < 0.5, stop="never said")
        await self._post(body, leave_after=self._draw.choice([0, 0.001, 0.03, 0.3]))


def main():
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))
        make_adapters(checkpoints.reference(), Path(folder))
        flags = ("--max-queue-length=256", "--kv-cache-memory-bytes=1000000", "--max-loras=2", f"--lora-dir={folder}")
        with serving(checkpoints.folder(), *flags) as server:
            soak = Soak(server, connections=256)
            for _ in range(5):
                print(f"{soak.run(1000) / 2**20:.1f} MiB", flush=True)
            print(sorted(soak.outcomes.items()), f"{server.metric('preemptions_total'):.0f} preemptions")


if __name__ == "__main__":
    main()
