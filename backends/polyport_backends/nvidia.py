"""What the adapters of NVIDIA's libraries share."""

from collections.abc import Iterator

from torch import Tensor

from polyport.ops import Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Steps
from polyport_backends.varlen import Lengths, VarlenAttention


def capability(platform: Platform) -> tuple[int, int]:
    """Any platform with the feature `nvidia` has one."""
    return platform.capability  # type: ignore[attr-defined]


def unless_chip_in(platform: Platform, majors: range) -> Iterator[str]:
    major, minor = capability(platform)
    if major not in majors:
        yield f"runs on sm{majors[0]}x to sm{majors[-1]}x, not on sm{major}{minor}"


class FlashAttention(VarlenAttention):
    """Versions 3 and 4 want NHD axes but take any strides, so the cache's own views serve both layouts."""

    def run(self, plan: Lengths, steps: Steps, *tensors: Tensor) -> Tensors:
        """`attend` gets this step's `k` and `v`, with or without a cache."""
        return (self.attend(plan, steps[0], *tensors).flatten(1),)
