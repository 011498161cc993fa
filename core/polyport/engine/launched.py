"""What the runner hands to the engine for each step."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from polyport.engine.answer import Answer
from polyport.engine.logprobs import PendingLogprobs
from polyport.platform import Fence


@dataclass
class Launched:
    """A step's results. They may be read once the device has passed the fence."""

    answers: list[Answer]
    """The owner of each row that samples."""
    fence: Fence = field(init=False)
    tokens: Tensor | None = None
    accepted: dict[Answer, range] | None = None
    """If the host has waited: each answer's rows whose tokens stand."""
    logprobs: tuple[list[int], PendingLogprobs] | None = None
    """With the rows that they belong to."""
    prompt_logprobs: list[tuple[Answer, int, PendingLogprobs]] = field(default_factory=list)
    """Each with the position of its first token."""
    checksums: Tensor | None = None
    """Of the hidden states of the last rows that sample: at least those that end a prompt."""
    void_rows: set[int] = field(default_factory=set)

    def overflowed(self) -> list[Answer]:
        """Those that have come to NaN or infinity."""
        if self.checksums is None:
            return []
        checked = enumerate(self.checksums.tolist(), len(self.answers) - len(self.checksums))
        rows = (row for row, checksum in checked if not (math.isfinite(checksum) or row in self.void_rows))
        return list(dict.fromkeys(self.answers[row] for row in rows))

    def void(self, answer: Answer) -> None:
        """Its tokens must not be handed over."""
        self.void_rows.update(row for row, owner in enumerate(self.answers) if owner is answer)
        if self.accepted:
            self.accepted.pop(answer, None)
