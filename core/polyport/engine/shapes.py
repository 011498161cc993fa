"""The sizes to which steps are padded, so that each fits a recording."""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from polyport.batch import RowKind
from polyport.engine.capacity import Capacity
from polyport.platform import Platform

FEW_PROMPTS, MOST_PROMPTS = 9, 129
"""Each count includes one sequence that takes up the spare rows."""
_PROMPTS = (FEW_PROMPTS, 33, MOST_PROMPTS)
_DECODES_BESIDE_PROMPTS = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
_MOST_PROMPT_ROWS_AT_START = 1024
MIXED = RowKind.DECODE | RowKind.CONTINUED


class StepShape(NamedTuple):
    """Decoding or verifying sequences, then prompts. Each of the two parts ends with its own padding."""

    kind: RowKind
    rows: int
    decodes: int
    """Their part has as many rows."""
    prompts: int = 0
    adapted: bool = False
    shared: bool = False

    @property
    def sequences(self) -> int:
        return self.decodes + self.prompts

    @property
    def is_long(self) -> bool:
        return self.rows - self.decodes > _MOST_PROMPT_ROWS_AT_START

    @property
    def is_rare(self) -> bool:
        """There are too many such shapes to record at start."""
        return self.shared or self.kind == MIXED or self.prompts > FEW_PROMPTS or self.is_long

    @property
    def basic(self) -> "StepShape":
        """Its arrays are in the same places, so what ignores adapters and sharing needs no other recording."""
        return self._replace(adapted=False, shared=False)


def most_draws(capacity: Capacity) -> int:
    """The rows of a step that sample, padding included."""
    return max(capacity.sequences + 1, capacity.verify_rows, FEW_PROMPTS)


def basic_shapes(platform: Platform, capacity: Capacity) -> list[StepShape]:
    """A fresh prompt is also a continued one, with nothing cached."""
    shapes = [
        StepShape(kind, size, size)
        for kind, most in ((RowKind.DECODE, capacity.sequences), (RowKind.VERIFY, capacity.verify_rows))
        for size in _up_to(most, platform.replay_sizes)
        if size > (kind is RowKind.VERIFY)
    ]
    sizes = [size for size in platform.prompt_replay_sizes if size <= capacity.rows]
    counts = _up_to(max(capacity.sequences + 1, FEW_PROMPTS), _PROMPTS)
    with_prompts = [StepShape(RowKind.CONTINUED, rows, 0, prompts) for rows, prompts in product(sizes, counts)]
    if not capacity.drafts_in_cache:  # beside prompts, a draft head's sequences nearly always verify
        with_prompts += [
            StepShape(MIXED, rows, decodes, prompts)
            for decodes in _up_to(capacity.sequences, _DECODES_BESIDE_PROMPTS)
            for rows, prompts in product(_up_to(capacity.rows + decodes, platform.mixed_replay_sizes), counts)
        ]
    # Adapters tell the rows that need logits from all rows by their count.
    return shapes + [shape for shape in with_prompts if shape.sequences < shape.rows]


def _up_to(most: int, sizes: Iterable[int]) -> list[int]:
    return sorted({min(size, most) for size in sizes})
