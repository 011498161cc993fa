"""What the adapters of NVIDIA's libraries share."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from polyport.ops import Step, Tensors
from polyport.platform import Platform
from polyport.quantization import FP8
from polyport.registry.kernel import Steps
from polyport_backends.varlen import Lengths, VarlenAttention


def capability(platform: Platform) -> tuple[int, int]:
    """Any platform with the feature `nvidia` has one."""
    return platform.capability  # type: ignore[attr-defined]


def unless_chip_in(platform: Platform, majors: range) -> Iterator[str]:
    major, minor = capability(platform)
    if major not in majors:
        chips = " to ".join(f"sm{each}x" for each in sorted({majors[0], majors[-1]}))
        yield f"runs this on {chips}, not on sm{major}{minor}"


class FlashAttention(VarlenAttention):
    """Versions 3 and 4 want NHD axes but take any strides, so the cache's own views serve both layouts."""

    def run(self, plan: Lengths, steps: Steps, *tensors: Tensor) -> Tensors:
        """`attend` gets this step's `k` and `v`, with or without a cache."""
        return (self.attend(plan, steps[0], *tensors).flatten(1),)

    def over_pages(self, call: Callable[..., Tensor], step: Step, q: Tensor, **arguments: Any) -> Tensor:
        """An FP8 cache needs FP8 queries. They take no scale, since one for the whole step would couple requests."""
        cache, largest = step.cache, torch.finfo(FP8).max
        if not cache.stored_dtype:
            return call(q, cache.keys, cache.values, softmax_scale=self.op.scale, **arguments)
        q, (k_scale, v_scale) = q.clamp(-largest, largest).to(FP8), cache.host_scales
        out = call(q, cache.keys, cache.values, softmax_scale=self.op.scale * k_scale, **arguments)
        return torch.mul(out, v_scale, out=torch.empty_like(out, dtype=self.op.dtype))
