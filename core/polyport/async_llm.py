"""The Python interface for asyncio."""

import asyncio
import os
import pickle
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any, Self

import polyport
from polyport.checkpoint.architecture import read_config
from polyport.checkpoint.files import ModelFiles
from polyport.errors import OptionError, RequestError
from polyport.intake import Intake, model_name
from polyport.options import EngineOptions
from polyport.prompts import Conversation, Prompt, PromptReader, Tokenized
from polyport.remote.client import EngineClient
from polyport.remote.job import Job
from polyport.results import RequestOutput
from polyport.sampling_params import LoRARequest, SamplingParams


def follow_if_torchrun_worker(model: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """Any rank but 0 works here until the engine closes, and then exits."""
    if EngineOptions.from_arguments(options).is_under_torchrun and os.environ.get("RANK", "0") != "0":
        polyport.LLM(model, **options)


class AsyncLLM:
    """Takes the arguments of `LLM`, and returns once the model is warm. Use it from one event loop at a time.

    The engine runs in a second process, so nothing that this one does can hold up a step.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.options = chosen = EngineOptions.from_arguments(options)
        if not isinstance(chosen.device, str):
            raise OptionError("the engine of AsyncLLM opens its own device: give the device's name")
        follow_if_torchrun_worker(model, options)
        self.engine = EngineClient(model_name(model), vars(chosen))
        try:
            files = ModelFiles(model_name(model), chosen.revision)
            kind, config = read_config(files)  # its imports take seconds, which the engine spends too
            self._ready = ready = self.engine.wait_until_ready()
            self.intake = Intake(files, config, kind(config, ready.dtype), chosen)
        except BaseException:
            self.close()
            raise
        self.intake.limit_to(ready.max_len)
        self.max_model_len, self.binding = ready.max_len, ready.binding
        self._named: dict[str, object] = {}
        """Each request's job, or while its prompt is read, a mark of its own."""

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        """Yield the same result again as it grows. Closing the generator, or cancelling its task, aborts it."""
        return self._updates(partial(PromptReader.read, prompt=prompt), sampling_params, request_id, lora_request)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
        *,
        chat_template_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> AsyncGenerator[RequestOutput]:
        """The same for one conversation. The options are those of `LLM.chat`."""
        read = partial(PromptReader.read_chat, messages=messages, variables=chat_template_kwargs, **options)
        return self._updates(read, sampling_params, request_id, lora_request)

    async def abort(self, request_id: str) -> None:
        """Its last result has the finish reason "abort"."""
        if isinstance(job := self._named.pop(request_id, None), Job):
            self.engine.abort(job)

    def get_tokenizer(self) -> Any:
        return self.intake.prompts.tokenizer

    def explain(self) -> str:
        """Which backend runs each op, and why not the others."""
        return self._ready.explanation

    def close(self) -> None:
        """End the engine's process. Requests that are still running raise an error."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _updates(
        self, read: Callable[[PromptReader], Tokenized], params: Any, name: str | None, adapter: LoRARequest | None
    ) -> AsyncGenerator[RequestOutput]:
        if name in self._named:
            raise RequestError(f"the request_id {name!r:.80} is in use")
        key: Any = object() if name is None else name
        entry = self._named[key] = object()
        job = None
        try:
            intake, job = await asyncio.to_thread(self._job, read, params, adapter)
            job.results[0].request_id = name or job.results[0].request_id
            if self._named.get(key) is entry:
                entry = self._named[key] = job
                self.engine.start(job)
            else:
                job.end(None)
            finished = False
            while not finished:
                await job.changed()
                finished = not job.unfinished
                yield intake.spelt(job.results[0])
        finally:
            if self._named.get(key) is entry:
                self._named.pop(key, None)
            if job:
                self.engine.abort(job)

    def _job(
        self, read: Callable[[PromptReader], Tokenized], params: Any, adapter: LoRARequest | None
    ) -> tuple[Intake, Job]:
        intake = self.intake.for_adapter(adapter)
        request = intake.request(read(intake.prompts), intake.complete(params))
        try:
            return intake, Job([request], intake.tokenizer, streaming=True)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise RequestError(f"a request must hold only plain data: {error}") from error
