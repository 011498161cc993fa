"""What the Ascend kernels share."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Step
from polyport.platform import Platform
from polyport.registry.kernel import DEVICE_GRAPH, Kernel, Ops, unless_in
from polyport_platforms.npu import Chip, NpuPlatform

MASK_SIZE = 2048
"""Attention takes one triangle of this size, whatever the lengths."""


class AscendKernel(Kernel):
    platform: NpuPlatform
    recorded_by = frozenset({DEVICE_GRAPH})
    chips: ClassVar[tuple[Chip, ...]] = tuple(Chip)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.op = ops[-1]

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        chip = cast(NpuPlatform, platform).chip
        if chip not in cls.chips:
            yield f"is only for {', '.join(each.value for each in cls.chips)}"
            return
        yield from super().objections(ops, platform)
        if "dtype" not in cls.limits:
            yield from unless_in(ops[-1], "dtype", platform.dtypes)
        yield from cls.further_objections(ops[-1], chip)

    @classmethod
    def further_objections(cls, op: Any, chip: Chip) -> Iterator[str]:
        yield from ()


def future_mask(device: torch.device) -> Tensor:
    """True where a key is hidden."""
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.bool, device=device).triu(1)


def each_layer(write: Step, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each layer's k, v and two pools. All the layers' pools together could be too large to address."""
    rows = ([own.contiguous() for own in x.chunk(write.op.layers, 1)] for x in (k, v))
    return zip(*rows, *(pool.chunk(write.op.layers) for pool in (write.cache.keys, write.cache.values)), strict=True)


def real_runs(batch: Batch, longest: int) -> Iterator[tuple[int, int]]:
    """The first and the stop of each run of sequences without padding, cut to at most `longest`."""
    first = 0
    for real, group in groupby((batch.host_context_lens > 0).tolist()):
        stop = first + len(list(group))
        if real:
            yield from ((at, min(at + longest, stop)) for at in range(first, stop, longest))
        first = stop
