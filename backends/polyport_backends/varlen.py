"""What the adapters of FlashAttention-style libraries share: one call over cumulative lengths, paged or not."""

from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polyport.batch import MOST_VERIFY_ROWS, Batch, RowKind
from polyport.ops import Step, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import DEVICE_GRAPH, Kernel, Limits, Ops, Steps

HALF_TYPES = (torch.bfloat16, torch.float16)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()]).astype(np.int32)


class Lengths:
    """A step's lengths, in the forms that libraries take. Each is worked out once, and only if it is used."""

    def __init__(self, batch: Batch, page_size: int) -> None:
        self.batch, self._page_size = batch, page_size

    @cached_property
    def key_starts(self) -> Tensor:
        """int32 [sequences + 1]."""
        return functional.pad(self.batch.context_lens.cumsum(0, dtype=torch.int32), (1, 0))

    @cached_property
    def longest_query(self) -> int:
        """A recording keeps host numbers for good, so there these two are upper bounds."""
        if self.batch.kind == RowKind.DECODE:
            return 1
        if not self.batch.recording:
            return int(self.batch.host_query_lens.max())
        return min(self.batch.rows, MOST_VERIFY_ROWS) if self.batch.kind == RowKind.VERIFY else self.batch.rows

    @cached_property
    def longest_context(self) -> int:
        if self.batch.recording:  # without a cache, only towers are recorded, whose keys are their rows
            return self.batch.page_table.shape[1] * self._page_size or self.batch.rows
        return max(int(self.batch.host_context_lens.max()), 1)


class VarlenAttention(Kernel):
    """A subclass claims `Attention` or `PagedAttention`, states its limits, and makes the call in `attend`."""

    recorded_by = frozenset({DEVICE_GRAPH})
    limits: ClassVar[Limits] = {"dtype": HALF_TYPES}

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        [self.op] = ops
        self.window: tuple[int, int] = self.op.reach if self.op.window else (-1, -1)
        """FlashAttention's `window_size`."""
        self.slopes = self.op.slopes(platform.device)

    def plan(self, batch: Batch) -> Lengths:
        return Lengths(batch, getattr(self.op, "page_size", 0))

    def run(self, plan: Lengths, steps: Steps, *tensors: Tensor) -> Tensors:
        [step], (q, k, v) = steps, tensors
        if step.cache:
            k, v = step.cache.contiguous_pools(self.op.layout)
        return (self.attend(plan, step, q, k, v).reshape(q.shape[0], -1),)

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """With a cache, `k` and `v` are its pools, contiguous and with their axes in the order of the layout."""
        raise NotImplementedError
