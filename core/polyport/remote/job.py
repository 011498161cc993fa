"""Requests that run in the engine's process, as this process sees them."""

import asyncio
import pickle
import time
from collections.abc import Sequence
from typing import Any

from polyport.errors import PolyportError
from polyport.intake import Request
from polyport.remote.channel import Details
from polyport.results import TokenLogprobs


class Job:
    """Its answers mirror the engine's, and add the text and the stop strings. Any thread may make one."""

    def __init__(self, requests: Sequence[Request], tokenizer: Any, streaming: bool) -> None:
        groups = [request.answers(tokenizer, streaming) for request in requests]
        self.results = [group[0].request for group in groups]
        self.answers = [answer for group in groups for answer in group]
        self.pickled = pickle.dumps(list(requests), pickle.HIGHEST_PROTOCOL)
        self.number = -1
        self.unfinished = len(self.answers)
        self.error: PolyportError | None = None
        self.first_token_at = self.last_token_at = 0.0
        """By `time.monotonic`."""
        self._streaming, self._changed = streaming, asyncio.Event()

    async def changed(self) -> None:
        """Wait for more tokens, or unless it is streaming, for the end. A slow caller gets many at once."""
        await self._changed.wait()
        self._changed.clear()
        if self.error:
            raise self.error

    def take(self, index: int, tokens: list[int], logprobs: list[TokenLogprobs] | None, details: Details | None) -> int:
        """Returns how many of the tokens belong to the answer: a stop string is found only here."""
        answer, taken = self.answers[index], 0
        output = answer.output
        if output.finish_reason:
            return 0
        if details:
            answer.cached_tokens = details.cached_tokens
            output.num_draft_tokens, output.num_accepted_tokens = details.draft_tokens, details.accepted_tokens
            if output.index == 0:
                answer.request.num_cached_tokens = details.cached_tokens
            if details.prompt_logprobs:
                answer.request.prompt_logprobs = details.prompt_logprobs
        for taken, token in enumerate(tokens, 1):
            answer.tokens.append(token)
            if answer.take(token, logprobs[taken - 1] if logprobs else None):
                break
        if details and details.error and not output.finish_reason:
            answer.finish("error", details.error)
        self.last_token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.last_token_at
        self.unfinished -= output.finish_reason is not None
        if self._streaming or not self.unfinished:
            self._changed.set()
        return taken

    def prompt_usage(self) -> tuple[int, int]:
        """The prompts' tokens, and those among them that were cached."""
        results = self.results
        return sum([len(each.prompt_token_ids) for each in results]), sum([each.num_cached_tokens for each in results])

    def end(self, error: PolyportError | None) -> None:
        for answer in self.answers:
            if not answer.output.finish_reason:
                answer.finish("abort")
        self.unfinished, self.error = 0, error
        self._changed.set()
