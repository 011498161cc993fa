"""What all of FlashInfer's kernels share. They read strides, so the cache's NHD views serve both layouts."""

from collections.abc import Iterator

from polyport.platform import Platform
from polyport.registry.kernel import DEVICE_GRAPH, Kernel, Ops
from polyport_backends.nvidia import unless_chip_in
from polyport_backends.varlen import HALF_TYPES, unless_in


class FlashInferKernel(Kernel):
    recorded_by = frozenset({DEVICE_GRAPH})

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        [self.op] = ops

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from unless_chip_in(platform, range(8, 13))
        yield from unless_in(ops[0], "dtype", HALF_TYPES)
        yield from unless_in(ops[0], "head_dim", (64, 128, 256))
