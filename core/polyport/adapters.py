"""What a LoRA op sees: each row's adapter slot, and where each slot's matrices lie."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64
"""Every matrix starts at a multiple of this many elements."""


@dataclass(frozen=True, eq=False)
class AdapterRows:
    """Slot -1 has no adapter. The tensors are int32."""

    host_slots: np.ndarray
    slots: Tensor
    order: Tensor
    """The rows, sorted by slot, with those that have none last."""
    starts: Tensor
    """[slots + 2]: where each slot's rows begin in `order`, then those with none, then the count of rows."""
    outputs: AdapterRows | None = None
    """The same for the rows that need logits, if those are fewer."""

    @staticmethod
    def arrays(slots: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The host's values of the three tensors, with `count` slots."""
        keys = np.where(slots < 0, count, slots)
        order = keys.argsort(kind="stable")
        starts = keys[order].searchsorted(np.arange(count + 2))
        return slots.astype(np.int32), order.astype(np.int32), starts.astype(np.int32)

    def share(self, place: int, places: int) -> AdapterRows:
        """For one of several equal runs of the rows, of which the last are padded."""
        own = np.pad(self.host_slots, (0, -len(self.host_slots) % places), constant_values=-1).reshape(places, -1)[
            place
        ]
        arrays = self.arrays(own, len(self.starts) - 2)
        slots, order, starts = (torch.from_numpy(each).to(self.slots.device, non_blocking=True) for each in arrays)
        return AdapterRows(own, slots, order, starts)

    def of(self, rows: int) -> AdapterRows:
        """For a tensor with this many rows, since a model may have dropped those that need no logits."""
        return self if self.outputs is None or rows == len(self.host_slots) else self.outputs


class Entry(NamedTuple):
    """One adapter's matrices for one part of a projection, as offsets into the pool."""

    shrink: int
    """A, as [rank, in_features]."""
    expand: int
    """B transposed and scaled, as [rank, the part's width]."""
    rank: int
    affine: int
    """1 if two more rows follow B's: a gain and a shift."""


@dataclass(eq=False)
class Bank:
    """One projection's view of the device's slots. Whatever no entry points to may hold anything."""

    pool: Tensor
    """Flat, in the model's dtype."""
    table: Tensor
    """int64 [slots, parts, the fields of `Entry`]. Its slots may have any stride."""
    host_table: np.ndarray
