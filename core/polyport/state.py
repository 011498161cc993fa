"""What a recurrent layer remembers of each sequence, and where a step finds and leaves it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from polyport.weights import Shape

StateLayout = Literal["KV", "VK"]
"""The order in memory of a delta rule's key and value channels."""
MOST_SNAPSHOTS = 2
"""Rows of one prompt chunk, besides its last, after which the state is kept."""


@dataclass(frozen=True)
class StateFormat:
    layout: StateLayout = "KV"
    dtype: torch.dtype = torch.float32


STATE_FORMATS = [
    StateFormat(layout, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16) for layout in ("KV", "VK")
]


@dataclass(frozen=True, eq=False)
class StateSlots:
    """A sequence starts from its source slot, and its state after each row is left in that row's target.

    So nothing is ever copied: a prefix hit starts from a snapshot's slot, and refused drafts are undone by starting
    the next step from the slot of the last accepted row.

    Every decode and verify row has a target. In a prompt, the last row has one, and up to `MOST_SNAPSHOTS` others.
    A prompt's last row, or another sequence's first, may overwrite its own source. No other target is a source, and
    none repeats. Sources may repeat.
    """

    host_sources: np.ndarray
    host_targets: np.ndarray
    sources: Tensor
    """int32 [sequences]. -1 starts from zeros, as padding does."""
    targets: Tensor
    """int32 [rows]. -1 keeps nothing, as padding does."""

    def part(self, sequences: slice, rows: slice) -> StateSlots:
        return StateSlots(
            self.host_sources[sequences], self.host_targets[rows], self.sources[sequences], self.targets[rows]
        )


@dataclass(eq=False)
class State:
    """One layer's pool, which is allocated once its op's format is agreed. A slot not yet written may hold anything."""

    data: Tensor = field(init=False, repr=False)
    """[slots, *the op's `state_shape`], contiguous."""

    def allocate(self, slots: int, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self.data = torch.empty((slots, *shape), dtype=dtype, device=device)
