"""What a request returns."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """Taken before temperature and penalties."""

    logprob: float
    rank: int
    """1 for the likeliest token."""

    def __reduce__(self) -> tuple[type, tuple[float, int]]:
        return Logprob, (self.logprob, self.rank)  # several times faster than a frozen dataclass's own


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

    After an "error", which only a grammar can cause, it says what went wrong.
    """
    num_draft_tokens: int = 0
    """With speculative decoding: the drafts that were verified, and those among them that were right."""
    num_accepted_tokens: int = 0


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    num_cached_tokens: int = 0

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)
