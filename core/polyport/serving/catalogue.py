"""What a request's `model` may name: the base model, or an adapter."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from polyport.async_llm import AsyncLLM
from polyport.intake import Intake
from polyport.sampling_params import LoRARequest, SamplingParams
from polyport.serving.dialect import Dialect
from polyport.serving.refusals import Refusal
from polyport.serving.spelling import Spelling

MAX_ADAPTERS = 1024


class Served:
    """What reads one model's prompts and answers. It is slow to make, unless it is `like` one with its tokenizer."""

    def __init__(self, intake: Intake, template: str | None, like: "Served | None" = None) -> None:
        self.intake, self.template = intake, template
        same = like if like and like.intake.tokenizer is intake.tokenizer else None
        self.spelling: Spelling = same.spelling if same else Spelling(intake)
        self._dialect: Dialect = same._dialect if same else intake.tokenizer and Dialect(intake.tokenizer, template)

    @property
    def dialect(self) -> Dialect:
        _ = self.intake.prompts.tokenizer  # which says so if there is none
        return self._dialect


class _Adapter(NamedTuple):
    request: LoRARequest
    is_confined: bool
    """A client named it, so it must stay inside the folder."""
    served: Served


class Catalogue:
    def __init__(self, llm: AsyncLLM, names: Sequence[str], template: str | None, folder: Path | None) -> None:
        self._llm, self._names, self._folder, self._created = llm, names, folder, int(time.time())
        self._base = Served(llm.intake, template)
        self._adapters: dict[str, _Adapter] = {}

    async def find(self, name: str | None) -> tuple[str, Served]:
        """An adapter is what its files hold now."""
        if not name or name in self._names:
            return name or self._names[0], self._base
        known = self._adapter(name)
        fresh = await asyncio.to_thread(self._refreshed, known)
        if self._adapters.get(name) is known:
            self._adapters[name] = fresh
        return name, fresh.served

    def card(self, name: str) -> dict[str, Any]:
        parent = None if name in self._names else self._adapter(name) and self._names[0]
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "polyport", "parent": parent}
        return card | {"max_model_len": self._llm.max_model_len}

    def cards(self) -> list[dict[str, Any]]:
        return list(map(self.card, [*self._names, *self._adapters]))

    async def add(self, request: LoRARequest, is_confined: bool = False, replaces: bool = False) -> None:
        """It gets its name only once it has given a token."""
        self._check_room(request.lora_name, replaces)
        adapter = await asyncio.to_thread(self._refreshed, _Adapter(request, is_confined, self._base))
        async for _ in self._llm.generate({"prompt_token_ids": [0]}, SamplingParams(max_tokens=1), None, request):
            pass
        self._check_room(request.lora_name, replaces)
        self._adapters[request.lora_name] = adapter

    async def load(self, name: str, path: str, replaces: bool) -> None:
        await self.add(LoRARequest(name, 0, str(self._changeable_folder() / path)), True, replaces)

    def unload(self, name: str) -> None:
        """Requests that already use it run to their end."""
        self._changeable_folder()
        self._adapter(name)
        del self._adapters[name]

    def _adapter(self, name: str) -> _Adapter:
        if name not in self._adapters:
            raise Refusal(
                f"no model or adapter is named {name!r:.200}: see /v1/models", 404, "model", "model_not_found"
            )
        return self._adapters[name]

    def _changeable_folder(self) -> Path:
        if self._folder is None:
            raise Refusal("adapters can be loaded and unloaded only if the server was started with --lora-dir", 403)
        return self._folder

    def _check_room(self, name: str, replaces: bool) -> None:
        if name in self._names or (name in self._adapters and not replaces):
            raise Refusal(f"the name {name!r} is in use", param="lora_name")
        if name not in self._adapters and len(self._adapters) >= MAX_ADAPTERS:
            raise Refusal(f"{MAX_ADAPTERS} adapters are loaded, which is the limit")

    def _refreshed(self, adapter: _Adapter) -> _Adapter:
        if adapter.is_confined and not _lies_inside(Path(adapter.request.lora_path), self._changeable_folder()):
            raise Refusal("an adapter must be a folder inside --lora-dir, with no link out of it", param="lora_path")
        intake, served = self._llm.intake.for_adapter(adapter.request), adapter.served
        return adapter if intake is served.intake else adapter._replace(served=Served(intake, served.template, served))


def _lies_inside(folder: Path, root: Path) -> bool:
    with suppress(OSError, ValueError, RuntimeError):  # a null byte, or links in a circle
        if folder.resolve().is_relative_to(root) and folder.is_dir():
            return all(each.resolve().is_relative_to(root) for each in folder.rglob("*") if each.is_symlink())
    return False
