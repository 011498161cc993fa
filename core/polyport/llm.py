"""The Python interface."""

import gc
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Self

from polyport.checkpoint.files import ModelFiles
from polyport.engine.answer import Answer
from polyport.engine.engine import Engine
from polyport.engine.startup import bind_model, start_engine
from polyport.errors import PolyportError, RequestError
from polyport.intake import Intake, Request, model_name, read_each
from polyport.lora.files import AdapterFiles
from polyport.lora.store import Adapter
from polyport.options import EngineOptions
from polyport.platform import Platform
from polyport.progress import progress_bar
from polyport.prompts import Conversation, Prompt, PromptReader, Tokenized
from polyport.quick_start import collector_paused
from polyport.registry.discovery import open_platform
from polyport.registry.report import explain
from polyport.results import RequestOutput
from polyport.sampling_params import LoRARequest, SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model, loaded from a hub name or a folder. The keyword arguments are the fields of `EngineOptions`.

    Threads may share one: their requests then share steps.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.options = chosen = EngineOptions.from_arguments(options)
        self.platform = open_platform(chosen.device)
        files = ModelFiles(model_name(model), chosen.revision)
        engine: Engine
        if chosen.is_parallel:
            from polyport.parallel.start import start_parallel  # slow to import

            self.platform, bound, intake, engine = start_parallel(files, self.platform, chosen)
            weakref.finalize(self, engine.close)
        else:
            with collector_paused(), _waking(self.platform):  # reading a config and a tokenizer imports much
                bound = bind_model(files, self.platform, chosen, to_load=True)
                intake = Intake(files, bound.config, bound.model, chosen)
            engine = start_engine(bound, self.platform, chosen)
        self._engine: Engine | None = engine
        self.intake = intake
        intake.limit_to(engine.capacity.max_len)
        self.prompts, self.defaults, self.binding = intake.prompts, intake.defaults, bound.binding
        self.vocabulary_size, self.max_model_len, self.dtype = intake.vocabulary, intake.max_len, bound.model.dtype
        self._lock = threading.RLock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. Every prompt is checked before any runs."""
        listed = [prompts] if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__iter__") else list(prompts)
        return self._complete(PromptReader.read, listed, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation of OpenAI messages, or each of a list of them."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        options: dict[str, Any] = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
        }
        read = partial(PromptReader.read_chat, variables=chat_template_kwargs, **options)
        return self._complete(read, messages if several else [messages], sampling_params, lora_request, use_tqdm)

    def _complete(
        self,
        read: Callable[[PromptReader, Any], Tokenized],
        items: Sequence[Any],
        params: Params,
        adapters: Adapters,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        listed = (
            _one_each(adapters, len(items), "adapters")
            if isinstance(adapters, list | tuple)
            else [adapters] * len(items)
        )
        found = {id(each): each for each in listed}
        intake_of = {key: self.intake.for_adapter(each) for key, each in found.items()}
        intakes = [intake_of[id(each)] for each in listed]
        prompts = read_each(lambda pair: read(pair[0].prompts, pair[1]), list(zip(intakes, items, strict=True)))
        return list(self.results(prompts, params, use_tqdm, intakes))

    def results(
        self,
        prompts: Sequence[Tokenized],
        params: Params = None,
        use_tqdm: bool = True,
        intakes: Sequence[Intake] | None = None,
        salvage: Callable[[int, RequestOutput], object] | None = None,
    ) -> Generator[RequestOutput]:
        """Yield each result, in order, as soon as it and all before it have finished.

        For adapters, `intakes` has the one that read each prompt. If the iterator is closed or interrupted, `salvage`
        gets the index and the result of each prompt that had finished and was still waiting for its turn.
        """
        intakes = intakes or [self.intake] * len(prompts)
        if isinstance(params, list | tuple):
            pairs = list(zip(intakes, _one_each(params, len(prompts), "sampling parameters"), strict=True))
            completed = read_each(lambda pair: pair[0].complete(pair[1]), pairs)
        else:
            completed = list(map(cache(lambda intake: intake.complete(params)), intakes))
        loaded = cache(self._load_caught_up)
        groups = [
            self.answers(intake.request(prompt, own), intake.tokenizer, load=loaded)
            for intake, prompt, own in zip(intakes, prompts, completed, strict=True)
        ]
        return self._in_order(groups, intakes, use_tqdm, salvage)

    def _in_order(
        self,
        groups: list[list[Answer]],
        intakes: Sequence[Intake],
        use_tqdm: bool,
        salvage: Callable[[int, RequestOutput], object] | None,
    ) -> Generator[RequestOutput]:
        answers, given = [answer for group in groups for answer in group], 0
        try:
            with self._submitted(answers), progress_bar("Generating", len(groups), "prompt", use_tqdm) as bar:
                for group, intake in zip(groups, intakes, strict=True):
                    for answer in group:
                        while self._advance(answer):
                            pass
                    bar.update()
                    result, given = intake.spelt(group[0].request), given + 1
                    yield result
        finally:
            for index in range(given, len(groups)):
                if salvage and all(answer.output.finish_reason not in (None, "abort") for answer in groups[index]):
                    salvage(index, intakes[index].spelt(groups[index][0].request))

    def stream(
        self,
        prompt: Prompt | Tokenized,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> Generator[RequestOutput]:
        """Yield the same result again as it grows. Closing the iterator aborts the request."""
        intake = self.intake.for_adapter(lora_request)
        tokenized = prompt if isinstance(prompt, Tokenized) else intake.prompts.read(prompt)
        request = intake.request(tokenized, intake.complete(sampling_params))
        return self._updates(intake, self.answers(request, intake.tokenizer, streaming=True, load=self._load_caught_up))

    def _updates(self, intake: Intake, answers: list[Answer]) -> Generator[RequestOutput]:
        with self._submitted(answers):
            for answer in answers:
                while self._advance(answer):
                    yield intake.spelt(answer.request)
        yield intake.spelt(answers[0].request)

    @property
    def acceptance_rate(self) -> float | None:
        """The share of all drafts so far that were right, or None before the first."""
        engine = self.engine
        return engine.accepted_drafts / engine.verified_drafts if engine.verified_drafts else None

    def get_tokenizer(self) -> Any:
        return self.prompts.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """With the model's own values filled in."""
        return self.intake.complete(None)

    def explain(self) -> str:
        """Which backend runs each op, and why not the others."""
        return explain(self.binding)

    def close(self) -> None:
        """Abort what is running, and give the memory back."""
        with self._lock:
            if self._engine:
                self._engine.close()
                self._engine = None
                gc.collect()
                self.platform.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise PolyportError("this LLM has been closed")
        return self._engine

    def answers(
        self,
        request: Request,
        tokenizer: Any = None,
        streaming: bool = False,
        load: Callable[[AdapterFiles], Adapter] | None = None,
    ) -> list[Answer]:
        """Ready for the engine. It can be slow, and any thread may call it while steps run."""
        grammar = request.lark and self.intake.grammars.compile(request.lark)
        adapter = request.adapter and (load or self._load)(request.adapter)
        return request.answers(tokenizer, streaming, grammar=grammar, adapter=adapter)

    def _load(self, files: AdapterFiles) -> Adapter:
        return self.engine.adapter_store.load(files)

    def _load_caught_up(self, files: AdapterFiles) -> Adapter:
        """Loading can wait for a stage's device, which waits for us to take its step. Perhaps nobody is stepping."""
        if self.engine.capacity.stages == 1:
            return self._load(files)
        with self._lock:
            self.engine.catch_up()
            return self._load(files)

    @contextmanager
    def _submitted(self, answers: list[Answer]) -> Iterator[None]:
        """Leaving early aborts them."""
        try:
            with self._lock:
                self.engine.add(answers)
            yield
        finally:
            with self._lock:
                if self._engine:
                    self._engine.abort(answers)

    def _advance(self, answer: Answer) -> bool:
        """Run a step, unless someone else's steps have finished the answer. Returns whether it needs more."""
        with self._lock:
            if answer.output.finish_reason is None:
                self.engine.step()
        if answer.output.finish_reason == "abort":
            raise PolyportError("the request was aborted: another caller's step was interrupted, or the LLM was closed")
        return answer.output.finish_reason is None


@contextmanager
def _waking(platform: Platform) -> Iterator[None]:
    """An accelerator's first use takes about a second, which needs no Python."""

    def wake() -> None:
        with platform.active():
            platform.fence().synchronize()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(wake)  # a fault shows again when the device is used
        yield


def _one_each(items: Sequence[Any], count: int, noun: str) -> Sequence[Any]:
    if len(items) != count:
        raise RequestError(f"there are {count} prompts and {len(items)} {noun}")
    return items
