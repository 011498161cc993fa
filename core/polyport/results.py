"""What a request returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "abort", "error"]


class Logprob(Struct, gc=False):  # a step makes hundreds, which the collector would go through again and again
    """Taken before temperature and penalties."""

    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None = None
    """None if the model has no tokenizer."""


TokenLogprobs = dict[int, Logprob]
"""One position: the actual token, and the likeliest ones if they were asked for."""


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or stop token id that ended it. None for the model's own end token.

    After an "error", which a grammar or an overflow can cause, it says what went wrong.
    """
    num_draft_tokens: int = 0
    """With speculative decoding: the drafts that were verified, and those among them that were right."""
    num_accepted_tokens: int = 0

    @property
    def cumulative_logprob(self) -> float | None:
        """None unless `logprobs` were asked for."""
        if self.logprobs is None:
            return None
        return sum(position[token].logprob for token, position in zip(self.token_ids, self.logprobs, strict=True))


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    num_cached_tokens: int = 0
    request_id: str = field(default="", compare=False)

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)

    def spell_logprobs(self, spell: Callable[[int], str]) -> None:
        """Fill in `decoded_token`, at the positions that have come since the last call."""
        for positions in (self.prompt_logprobs, *(output.logprobs for output in self.outputs)):
            for position in filter(None, reversed(positions or ())):
                if next(iter(position.values())).decoded_token is not None:
                    break
                for token, entry in position.items():
                    entry.decoded_token = spell(token)
