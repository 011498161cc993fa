"""What the adapters of vLLM-style libraries share: rope from a table, the cache write by slot, and RMS norm."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.kv_cache import KVCache
from polyport.ops import CacheWrite, HeadNorm, Norm, Rope, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import DEVICE_GRAPH, Claim, Kernel, Limits, Ops, Steps

ANY_ROPE = Claim(Rope, "rotary_dim", "interleaved", "scaling", "sections", "interleaved_sections", "restarts", "only")
WHOLE_VECTORS = range(8, 2**16 + 1, 8)
"""Widths that 16-byte loads cover exactly."""


def _with_adjacent_heads(x: Tensor) -> Tensor:
    """These libraries take a stride for rows, but none for heads."""
    return x if x.stride(1) == x.shape[2] else x.contiguous()


def table_positions(op: Rope, batch: Batch) -> Tensor:
    """With three axes only if the rope has sections."""
    positions = batch.positions
    return (positions if op.sections or positions.ndim == 1 else positions[0]).contiguous()


class PerToken(Kernel):
    recorded_by = frozenset({DEVICE_GRAPH})


class PairRope(PerToken):
    """For a call that always turns both q and k. Under `only`, a copy of one head takes the other's place."""

    def turn(self, plan: Any, q: Tensor, k: Tensor) -> Tensors:
        """It may overwrite them."""
        raise NotImplementedError

    def run(self, plan: Any, steps: Steps, *tensors: Tensor) -> Tensors:
        (q, k, v), only = tensors, self.ops[0].only
        if only is None:
            return (*self.turn(plan, q, k), v)
        own = q if only == "q" else k
        turned, _ = self.turn(plan, own, own[:, :1].clone(memory_format=torch.contiguous_format))
        return (turned, k, v) if only == "q" else (q, turned, v)


class TableRope(PairRope):
    claims: ClassVar[tuple[Claim, ...]] = (Claim(Rope, "rotary_dim", "interleaved", "scaling", "only"),)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        [op] = ops
        self.head_dim, self.pairs_halves = op.head_dim, not op.interleaved
        self.tables = [table.to(op.dtype) for table in self.arrange(*op.table(platform.device))]

    def arrange(self, cos: Tensor, sin: Tensor) -> Tensors:
        """The tables as the library reads them."""
        return (torch.cat([cos, sin], 1),)

    def plan(self, batch: Batch) -> Tensor:
        return table_positions(self.ops[0], batch)

    def turn(self, plan: Tensor, q: Tensor, k: Tensor) -> Tensors:
        q, k = map(_with_adjacent_heads, (q, k))
        self.rotate(plan, q.flatten(1), k.flatten(1))
        return q, k

    def rotate(self, positions: Tensor, q: Tensor, k: Tensor) -> None:
        """In place, on [rows, heads * channels]."""
        raise NotImplementedError


class SlotWrite(PerToken):
    claims = (Claim(CacheWrite, "layout", "page_size"),)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.unit_scale = torch.ones(1, dtype=torch.float32, device=platform.device)
        """Some libraries read a scale even for a cache that is not quantised."""

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        self.write(steps[0].cache, _with_adjacent_heads(tensors[1]), _with_adjacent_heads(tensors[2]), plan.slots)
        return tensors

    def write(self, cache: KVCache, k: Tensor, v: Tensor, slots: Tensor) -> None:
        raise NotImplementedError

    def destination(self, cache: KVCache, slots: Tensor) -> tuple[Any, ...]:
        """What follows k and v in `reshape_and_cache_flash`."""
        scales = ("auto", self.unit_scale, self.unit_scale) if cache.scales is None else ("fp8", *cache.scales.chunk(2))
        return *cache.contiguous_pools(self.ops[0].layout), slots, *scales


class RmsNorm(PerToken):
    """A subclass of a library's one may claim `HeadNorm` instead."""

    claims: ClassVar[tuple[Claim, ...]] = (Claim(Norm),)
    limits: ClassVar[Limits] = {"width": WHOLE_VECTORS, "head_dim": WHOLE_VECTORS}

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [step] = steps
        if not isinstance(step.op, HeadNorm):
            return (self.normalise(tensors[0].contiguous(), step.tensor("weight")),)
        q, k = (
            self.normalise(x.contiguous().flatten(0, 1), step.tensor(name)).view(x.shape)
            for name, x in zip("qk", tensors, strict=False)
        )
        return q, k, tensors[2]

    def normalise(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x` is a contiguous matrix."""
        raise NotImplementedError
