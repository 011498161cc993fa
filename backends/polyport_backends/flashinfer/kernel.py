"""What all of FlashInfer's kernels share. They read strides, so the cache's NHD views serve both layouts."""

from collections.abc import Iterator
from typing import ClassVar

from polyport.platform import Platform
from polyport.registry.kernel import DEVICE_GRAPH, Kernel, Limits, Ops
from polyport_backends.nvidia import unless_chip_in
from polyport_backends.varlen import HALF_TYPES


class FlashInferKernel(Kernel):
    recorded_by = frozenset({DEVICE_GRAPH})
    limits: ClassVar[Limits] = {"dtype": HALF_TYPES, "head_dim": (64, 128, 256)}

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        [self.op] = ops

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from unless_chip_in(platform, range(8, 13))
        yield from super().objections(ops, platform)
