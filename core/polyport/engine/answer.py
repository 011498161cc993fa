"""One answer of a request: a sequence with its sampling parameters, its output and its reasons to stop."""

from functools import cached_property
from typing import Any

from polyport.engine.schedule import Sequence
from polyport.engine.text import TextStream
from polyport.lora.store import Adapter
from polyport.prompts import Tokenized
from polyport.results import CompletionOutput, FinishReason, RequestOutput, TokenLogprobs
from polyport.sampling_params import SamplingParams


class Answer(Sequence):
    def __init__(
        self,
        request: RequestOutput,
        read: Tokenized,
        params: SamplingParams,
        *,
        key: int,
        salt: bytes,
        max_len: int,
        end_ids: frozenset[int],
        tokenizer: Any,
        streaming: bool,
        grammar: Any = None,
        adapter: Adapter | None = None,
    ) -> None:
        """Adds its output to the request. `key` seeds its random draws."""
        prompt = request.prompt_token_ids
        self.request, self.params, self.key, self.grammar = request, params, key, grammar
        self.output = CompletionOutput(len(request.outputs), logprobs=None if params.logprobs is None else [])
        request.outputs.append(self.output)
        self.scores_prompt = params.prompt_logprobs is not None and self.output.index == 0
        limit = min(max_len, len(prompt) + (params.max_tokens or max_len))
        super().__init__(list(prompt), limit, reusable=0 if self.scores_prompt else limit, salt=salt, adapter=adapter)
        self.pictures, self.positions = read.pictures, read.positions
        self.digests = tuple((int(picture.places[0]), picture.digest) for picture in read.pictures)
        self.digests += ((-1, adapter.digest),) if adapter else ()
        self.stop_ids = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else end_ids)
        self._text = tokenizer and TextStream(tokenizer, prompt, params.skip_special_tokens, params.stop_strings)
        # Otherwise one call at the end decodes everything, which is much cheaper.
        self._decodes_each_token = bool(tokenizer and (streaming or params.stop_strings))

    @cached_property
    def matcher(self) -> Any:
        """Its own place in the grammar. Copied late, so that a long queue shares one."""
        return self.grammar.new_matcher()

    def take(self, token: int, logprobs: TokenLogprobs | None = None) -> bool:
        """Record a token that the scheduler has accepted. Returns whether it was the last."""
        output = self.output
        if self.grammar and self.matcher.is_error():
            self.grammar.retire()
            return self.finish("error", f"the grammar failed: {self.matcher.get_error().strip():.500}")
        if output.logprobs is not None and logprobs:
            output.logprobs.append(logprobs)
        output.token_ids.append(token)
        if token in self.stop_ids:
            asked_for = token in (self.params.stop_token_ids or ())
            return self.finish("stop", token if asked_for else None, spoken=len(output.token_ids) - 1)
        if self._decodes_each_token:
            if stop := self._text.push(token, may_stop=len(output.token_ids) > self.params.min_tokens):
                return self.finish("stop", stop)
            output.text = self._text.settled
        return len(self.tokens) >= self.limit and self.finish("length")

    def finish(self, reason: FinishReason, cause: str | int | None = None, spoken: int | None = None) -> bool:
        """Only the first `spoken` tokens become text."""
        if self._text:
            self.output.text = self._text.finish(() if self._decodes_each_token else self.output.token_ids[:spoken])
        self.grammar = self.matcher = None
        if self.output.index == 0:
            self.request.num_cached_tokens = self.cached_tokens or 0
        self.output.finish_reason, self.output.stop_reason = reason, cause
        return True
