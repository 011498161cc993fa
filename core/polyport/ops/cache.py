"""Writing and copying the paged cache."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.kv_cache import CacheFormat, CacheLayout
from polyport.ops.base import Op, Step, Tensors
from polyport.ops.stack import HeadsOp
from polyport.quantization import FP8


@dataclass(frozen=True, kw_only=True)
class CacheOp(HeadsOp):
    """An op that uses `step.cache`. Binding sets the layout and the page size to suit every kernel that shares it."""

    reference_waits = True

    layout: CacheLayout = CacheFormat.layout
    page_size: int = CacheFormat.page_size
    cache_dtype: torch.dtype | None = None
    """An 8-bit float. The cache then holds keys and values divided by its `scales`, and clamped to that type's range.

    Attention may take this step's own keys and values from its inputs, as they were before rounding.
    """

    @property
    def tolerance(self) -> float:
        """A value that lies between two of so few can round either way."""
        return 0.06 if self.cache_dtype else super().tolerance


def in_format(ops: Iterable[Op], form: CacheFormat) -> tuple[Op, ...]:
    return tuple(
        replace(op, layout=form.layout, page_size=form.page_size) if isinstance(op, CacheOp) else op for op in ops
    )


@dataclass(frozen=True, kw_only=True)
class CacheWrite(CacheOp):
    """q, k, v -> the same, with k and v stored at `batch.slots`."""

    name = "cache_write"

    layers: int = 1
    """The heads of k and v are those of this many layers in turn, which are the `layers` of the cache."""

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        real = batch.slots >= 0
        keys, values = (x[real].chunk(self.layers, dim=1) for x in tensors[1:])
        for cache, k, v in zip(step.cache.layers or [step.cache], keys, values, strict=True):
            cache.write(batch.slots[real], k, v)
        return tensors

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, heads=4, kv_heads=2, head_dim=64)
        yield cls(dtype=dtype, heads=3, kv_heads=3, head_dim=72, layout="HND", page_size=32)
        yield cls(dtype=dtype, heads=12, kv_heads=12, head_dim=64, layers=4)
        yield cls(dtype=dtype, heads=6, kv_heads=6, head_dim=72, layers=3, layout="HND")
        yield cls(dtype=dtype, heads=4, kv_heads=2, head_dim=128, cache_dtype=FP8)
        yield cls(dtype=dtype, heads=6, kv_heads=6, head_dim=64, layers=3, layout="HND", cache_dtype=FP8)


@dataclass(frozen=True, kw_only=True)
class PageCopy(CacheOp):
    """int64 source pages, target pages -> nothing. No page is both, and no target repeats."""

    name = "page_copy"
    inputs = 2
    outputs = 0
    reference_waits = False

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        step.cache.copy(*tensors)
        return ()

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        pages = batch.page_table[0].long()
        return pages[:1], (pages[:1] + 1) % 2

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, heads=4, kv_heads=2, head_dim=64)
        yield cls(dtype=dtype, heads=3, kv_heads=3, head_dim=72, layout="HND", page_size=32)
