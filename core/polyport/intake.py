"""Checking and preparing requests, for `LLM` and `AsyncLLM` alike. It needs neither weights nor a device."""

import os
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, lru_cache, partial
from hashlib import blake2b
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from polyport.checkpoint.files import ModelFiles, reporting
from polyport.checkpoint.generation import read_generation_defaults
from polyport.checkpoint.tokenizer import read_tokenizer
from polyport.engine.answer import Answer
from polyport.errors import AdapterError, CheckpointError, OptionError, RequestError
from polyport.grammars import Grammars, as_lark
from polyport.layers.model import Model
from polyport.lora.files import AdapterFiles
from polyport.lora.modules import vocabulary_of
from polyport.lora.tokenizers import AdapterTokenizers
from polyport.options import EngineOptions
from polyport.prompts import PromptReader, Tokenized
from polyport.results import RequestOutput
from polyport.sampling_params import LoRARequest, SamplingParams, StructuredOutputsParams

_REMEMBERED_ADAPTERS = 256
_request_numbers = count()


class Request(NamedTuple):
    """Checked, complete, and plain enough to send to another process."""

    prompt: Tokenized
    params: SamplingParams
    keys: list[int]
    """One for each answer, to seed its draws."""
    max_len: int
    end_ids: frozenset[int]
    lark: str | None
    """The grammar that its answers must follow."""
    adapter: AdapterFiles | None = None

    def answers(self, tokenizer: Any = None, streaming: bool = False, **loaded: Any) -> list[Answer]:
        """They share one result. Without a tokenizer they have no text, and so meet no stop string."""
        prompt, params = self.prompt, self.params
        scores: Any = None if params.prompt_logprobs is None else [None]
        result = RequestOutput(prompt.text, prompt.token_ids, [], scores, request_id=str(next(_request_numbers)))
        salt = b"" if prompt.salt is None else blake2b(ascii(prompt.salt).encode()).digest()
        shared = {"max_len": self.max_len, "end_ids": self.end_ids, "tokenizer": tokenizer, **loaded}
        return [Answer(result, prompt, params, key=key, salt=salt, streaming=streaming, **shared) for key in self.keys]


class Intake:
    def __init__(self, files: ModelFiles, config: Any, model: Model, options: EngineOptions) -> None:
        self.tokenizer = tokenizer = (
            read_tokenizer(ModelFiles(options.tokenizer)) if options.tokenizer else read_tokenizer(files, config)
        )
        if options.tokenizer and tokenizer is None:
            raise CheckpointError(f"{options.tokenizer} has no tokenizer files")
        self.defaults = read_generation_defaults(files, config, tokenizer, options.generation_config == "auto")
        self.vocabulary = model.vocabulary
        self.grammars = Grammars(tokenizer, self.vocabulary, self.defaults.end_ids)
        self._images = model.image_reader(files, tokenizer)
        self._seeds = np.random.default_rng(None if options.seed is None else options.seed % 2**64)
        self._options, self._renames, self._token_tables = options, model.renames, model.token_tables
        self.adapter: AdapterFiles | None = None
        self._adapted = lru_cache(maxsize=_REMEMBERED_ADAPTERS)(self._adapt)
        self._tokenizers = AdapterTokenizers(tokenizer, config)
        self.limit_to(model.max_context)

    def for_adapter(self, request: Any) -> "Intake":
        """The same, with the adapter's tokenizer and vocabulary. It looks at the files, which may have changed."""
        if request is None:
            return self
        if not (
            isinstance(request, LoRARequest) and isinstance(request.lora_path, str | os.PathLike) and request.lora_path
        ):
            raise RequestError(f"an adapter must be a LoRARequest with a path, not {request!r:.80}")
        if not self._options.enable_lora:
            raise RequestError("lora_request needs an engine that was started with enable_lora")
        return self._adapted(AdapterFiles.find(os.fspath(request.lora_path)))

    def _adapt(self, files: AdapterFiles) -> "Intake":
        own = copy(self)
        try:
            files.config()
            own.vocabulary = vocabulary_of(files.shapes(), self._renames, self._token_tables, self.vocabulary)
            if (added := own.vocabulary - self.vocabulary) > self._options.lora_extra_vocab_size:
                raise AdapterError(f"it adds {added} tokens: raise lora_extra_vocab_size")
            own.adapter, own.tokenizer = files, self._tokenizers.of(files)
            if self._images:
                with reporting("cannot follow its image processor", AdapterError):
                    own._images = self._images.for_adapter(ModelFiles(files.folder), own.tokenizer)
        except AdapterError as error:
            raise AdapterError(f"cannot use the adapter in {files.folder}: {error}") from None
        if own.tokenizer is not None and own.tokenizer.eos_token_id is not None:
            own.defaults = replace(self.defaults, end_ids=self.defaults.end_ids | {own.tokenizer.eos_token_id})
        own.limit_to(self.max_len)
        return own

    def limit_to(self, max_len: int) -> None:
        """The context is known only once the engine has its memory."""
        self.max_len = max_len
        self.prompts = PromptReader(self.tokenizer, self.vocabulary, max_len, self._images)
        self._spell = cache(partial(_token_text, self.tokenizer))

    def complete(self, params: Any) -> SamplingParams:
        """A checked copy, with the model's defaults filled in, and any structure as a Lark grammar."""
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"sampling parameters must be a SamplingParams, not {type(params).__name__}")
        params = self.defaults.complete(params or SamplingParams())
        self.prompts.check_token_ids(params.stop_token_ids or (), "stop_token_ids")
        self.prompts.check_token_ids(list(params.logit_bias or ()), "logit_bias")
        if max(params.logprobs or 0, params.prompt_logprobs or 0) > self.vocabulary:
            raise RequestError(f"logprobs and prompt_logprobs cannot exceed the vocabulary, {self.vocabulary}")
        if (params.stop_strings or params.structured_outputs) and self.tokenizer is None:
            raise RequestError("stop strings and structured_outputs need a tokenizer, and this model has none")
        if params.structured_outputs:
            params.structured_outputs = StructuredOutputsParams(grammar=as_lark(params.structured_outputs))
        return params

    def spelt(self, result: RequestOutput) -> RequestOutput:
        """With the text of each token that has a log-probability."""
        if self.tokenizer is not None:
            result.spell_logprobs(self._spell)
        return result

    def request(self, prompt: Tokenized, completed: SamplingParams) -> Request:
        seeds = self._seeds if completed.seed is None else np.random.default_rng(completed.seed % 2**64)
        keys = seeds.integers(2**63, size=completed.n).tolist()
        lark = completed.structured_outputs and completed.structured_outputs.grammar
        return Request(prompt, completed, keys, self.max_len, self.defaults.end_ids, lark, self.adapter)


def _token_text(tokenizer: Any, token: int) -> str:
    """Decoded after itself, since some tokenizers drop the space that begins a text."""
    once, twice = (tokenizer.decode([token] * times, clean_up_tokenization_spaces=False) for times in (1, 2))
    return twice[len(once) :] if twice == f"{once} {once}" else once


def model_name(model: Any) -> str:
    if not isinstance(model, str | os.PathLike):
        raise OptionError(f"the model must be a hub name or a folder, not {model!r:.80}")
    return os.fspath(model)


def read_each(read: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """An error says which of several items is at fault."""
    results = []
    for index, item in enumerate(items):
        try:
            results.append(read(item))
        except RequestError as error:
            raise RequestError(f"request {index}: {error}" if len(items) > 1 else str(error)) from None
    return results
