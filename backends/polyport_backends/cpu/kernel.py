"""What the CPU kernels share on the Python side."""

from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from polyport.platform import Platform
from polyport.quantization import FP8
from polyport.registry.kernel import Kernel, Ops
from polyport_backends.cpu.vectors import BFLOAT16, FEATURES, FLOAT8, FLOAT16, FLOAT32, INT8
from polyport_platforms.cpu import CpuPlatform
from polyport_platforms.cpu.native import Task
from polyport_platforms.cpu.team import NATIVE_CALLS

ELEMENTS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32, torch.int8: INT8, FP8: FLOAT8}


class NativeKernel(Kernel):
    recorded_by = frozenset({NATIVE_CALLS})

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.team = cast(CpuPlatform, platform).team  # promised by the feature native_calls
        self.dtype = next(op for op in ops if op).dtype

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        dtypes = {each for op in ops if op for each in (op.dtype, stored_dtype(op))}
        if "+sse2" in FEATURES and "+f16c" not in FEATURES and dtypes & {torch.float16, FP8}:
            yield "this CPU cannot convert float16"
        yield from (f"does not know {each}" for each in dtypes - ELEMENTS.keys())

    def task(self, function: Callable[..., None], arguments: type, *stored: torch.dtype) -> Task:
        """Compile the function for this kernel's dtype, and for that of the matrix or the cache if it reads one."""
        return Task(function, arguments, *(ELEMENTS[each] for each in (self.dtype, *stored)))


def stored_dtype(op: Any) -> torch.dtype:
    """Of the op's matrices or its cache."""
    quantization = getattr(op, "quantization", None)
    return quantization.dtype if quantization else getattr(op, "cache_dtype", None) or op.dtype


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def weight_address(step: Any, name: str = "weight") -> int:
    """0 if the claim was optional and found no step, or if the op has no such weight."""
    return address(step and step.tensor(name))
