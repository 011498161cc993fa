"""The Python interface."""

import gc
import os
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from polyport.checkpoint.files import ModelFiles
from polyport.engine.answer import Answer
from polyport.engine.engine import Engine
from polyport.engine.startup import bind_model, start_engine
from polyport.errors import PolyportError, RequestError
from polyport.intake import Intake, Request, model_name, read_each
from polyport.options import EngineOptions
from polyport.progress import progress_bar
from polyport.prompts import Conversation, Prompt, Tokenized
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
        bound = bind_model(files, self.platform, chosen, to_load=True)
        self.intake = intake = Intake(files, bound.config, bound.model, chosen)
        self._engine: Engine | None = start_engine(bound, self.platform, chosen)
        intake.limit_to(self._engine.capacity.max_len)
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
        return self._complete(read_each(self.prompts.read, listed), sampling_params, lora_request, use_tqdm)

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
        read = partial(self.prompts.read_chat, variables=chat_template_kwargs, **options)
        prompts = read_each(read, messages if several else [messages])
        return self._complete(prompts, sampling_params, lora_request, use_tqdm)

    def stream(
        self, prompt: Prompt | Tokenized, sampling_params: SamplingParams | None = None
    ) -> Generator[RequestOutput]:
        """Yield the same result again as it grows. Closing the iterator aborts the request."""
        tokenized = prompt if isinstance(prompt, Tokenized) else self.prompts.read(prompt)
        answers = self._answers(tokenized, self.intake.complete(sampling_params), streaming=True)
        return self._updates(answers)

    def _updates(self, answers: list[Answer]) -> Generator[RequestOutput]:
        with self._submitted(answers):
            for answer in answers:
                while self._advance(answer):
                    yield answer.request
        yield answers[0].request

    def results(
        self, prompts: Sequence[Tokenized], params: Params = None, use_tqdm: bool = True
    ) -> Iterator[RequestOutput]:
        """Yield each result, in order, as soon as it and all before it have finished."""
        if isinstance(params, list | tuple):
            if len(params) != len(prompts):
                raise RequestError(f"there are {len(prompts)} prompts and {len(params)} sampling parameters")
            completed = read_each(self.intake.complete, params)
        else:
            completed = [self.intake.complete(params)] * len(prompts)
        groups = [self._answers(prompt, own) for prompt, own in zip(prompts, completed, strict=True)]
        return self._in_order(groups, use_tqdm)

    def _in_order(self, groups: list[list[Answer]], use_tqdm: bool) -> Iterator[RequestOutput]:
        answers = [answer for group in groups for answer in group]
        with self._submitted(answers), progress_bar("Generating", len(groups), "prompt", use_tqdm) as bar:
            for group in groups:
                for answer in group:
                    while self._advance(answer):
                        pass
                bar.update()
                yield group[0].request

    @property
    def acceptance_rate(self) -> float | None:
        """The share of all drafts so far that were right, or None before the first."""
        engine = self.engine
        return engine.accepted_drafts / engine.verified_drafts if engine.verified_drafts else None

    def get_tokenizer(self) -> Any:
        return self.prompts.tokenizer

    def explain(self) -> str:
        """Which backend runs each op, and why not the others."""
        return explain(self.binding)

    def close(self) -> None:
        """Abort what is running, and give the memory back."""
        with self._lock:
            if self._engine:
                self._engine.reset()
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

    def _complete(
        self, prompts: list[Tokenized], params: Params, adapters: Adapters, use_tqdm: bool
    ) -> list[RequestOutput]:
        if any(adapters) if isinstance(adapters, list | tuple) else adapters:
            raise RequestError("lora_request is not supported by this version")
        return list(self.results(prompts, params, use_tqdm))

    def answers(self, request: Request, tokenizer: Any = None, streaming: bool = False) -> list[Answer]:
        """Ready for the engine. It can be slow, and any thread may call it while steps run."""
        return request.answers(tokenizer, streaming, request.lark and self.intake.grammars.compile(request.lark))

    def _answers(self, prompt: Tokenized, params: SamplingParams, streaming: bool = False) -> list[Answer]:
        return self.answers(self.intake.request(prompt, params), self.intake.tokenizer, streaming)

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
