"""The steps that LoRA adds to a model's chains."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from polyport.adapters import Entry
from polyport.batch import Batch
from polyport.ops.base import Op, Step, Tensors
from polyport.ops.collectives import shared_rows
from polyport.ops.dense import Embedding
from polyport.weights import Shape


@dataclass(frozen=True, kw_only=True)
class LowRank(Op):
    """x, y -> y * (1 + gain) + x A' B' + shift, by each row's adapter. Both are contiguous, and y may be overwritten.

    y is a projection of x, made of `parts` that are adapted separately. `step.bank` holds the matrices, and
    `batch.adapters.of(rows)` the slots. A part's rank may be anything from 0 to `max_rank`.
    """

    name = "lora"
    inputs = 2
    in_place = True
    reference_waits = True

    in_features: int
    parts: tuple[int, ...]
    max_rank: int
    float32_output: bool = False

    @property
    def out_features(self) -> int:
        return sum(self.parts)

    @property
    def bounds(self) -> list[int]:
        """Each part's first column, then the count of columns."""
        return [0, *accumulate(self.parts)]

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        (x, y), pool = tensors, step.bank.pool
        slots = batch.adapters.of(len(x)).host_slots
        for slot in set(slots.tolist()) - {-1}:
            rows = torch.as_tensor(np.flatnonzero(slots == slot), device=x.device)
            own_x, own_y = x[rows].float(), y[rows].float()
            entries = map(Entry._make, step.bank.host_table[slot].tolist())
            for part, (shrink, expand, rank, affine) in zip(own_y.split(list(self.parts), 1), entries, strict=True):
                a = pool[shrink:][: rank * self.in_features].view(rank, self.in_features).float()
                b = pool[expand:][: (rank + 2 * affine) * part.shape[1]].view(-1, part.shape[1]).float()
                if affine:
                    part.mul_(1 + b[-2]).add_(b[-1])
                part.addmm_(own_x @ a.T, b[:rank])
            y[rows] = own_y.to(y.dtype)
        return (y,)

    def row_shapes(self) -> tuple[Shape, ...]:
        return (self.in_features,), (self.out_features,)

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        x, y = super().example_inputs(batch, generator)
        return x, y.float() if self.float32_output else y

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        plain = cls(dtype=dtype, in_features=256, parts=(128, 64, 64), max_rank=16)
        yield plain
        yield replace(plain, in_features=1100, parts=(3, 1050), max_rank=40)
        yield replace(plain, in_features=33, parts=(20, 1), max_rank=256, float32_output=True)


@dataclass(frozen=True, kw_only=True)
class AdaptedEmbedding(Embedding):
    """An embedding in which each adapter may replace, add or change rows. `step.patches` holds those changes."""

    name = "adapted_embedding"
    needs_kernel = False
    reference_waits = True

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        [ids], table, slots = tensors, step.weights["weight"], batch.adapters.host_slots
        if step.group:
            embedded = shared_rows(step, ids)
        else:
            embedded = table.rows(ids.clamp(max=self.vocabulary - 1) if any(step.patches) else ids)
        for slot in set(slots.tolist()) - {-1}:
            if patch := step.patches[slot]:
                rows = torch.from_numpy(np.flatnonzero(slots == slot)).to(ids.device, non_blocking=True)
                embedded[rows] = patch.embed(ids[rows], embedded[rows])
        return (embedded,)
