"""Launching, with programmatic dependent launch where the chip has it.

Such a kernel starts while the one before it still runs. Until `await_inputs` it may read only what no kernel of
this step writes (weights, earlier tokens' pages, the batch), and may write nothing.
"""

from typing import Any, TypeGuard

import triton
import triton.language as tl
from torch import Tensor

from polyport.platform import Platform
from polyport.registry.kernel import DEVICE_GRAPH, Kernel, Ops

_ONE_TURN = tl.constexpr(
    "{ .reg .pred again; turn: mov.u32 $0, %nctaid.z; setp.eq.u32 again, $0, 0; bar.warp.sync -1; @again bra turn; }"
)
"""A loop that the assembler cannot see through: it turns again only in a grid of no depth."""


class TritonKernel(Kernel):
    recorded_by = frozenset({DEVICE_GRAPH})

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        early = "dependent_launch" in platform.features
        self.launch: dict[str, Any] = {"EARLY": True, "launch_pdl": True} if early else {"EARLY": False}


def weight_of(step: Any, name: str = "weight") -> Tensor | None:
    """For an optional claim's step. Triton compiles out whatever depends on a None."""
    return step and step.tensor(name)


def may_overwrite(residual: Tensor | None, x: Tensor) -> TypeGuard[Tensor]:
    """Not if it is the input too, which other programs may still be reading."""
    return residual is not None and residual.data_ptr() != x.data_ptr()


def settle(on_device: Tensor) -> None:
    """An ordinary launch. What a plan has written before it is complete, and may be read early."""
    on_device.new_zeros(1)


def power_of_two(count: int, at_least: int = 1) -> int:
    return max(1 << (count - 1).bit_length(), at_least)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@triton.jit
def let_next_start(EARLY: tl.constexpr) -> None:
    if EARLY:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(pointers: tl.tensor, EARLY: tl.constexpr) -> None:
    """Ask for each pointer's line in L2, to keep memory busy during the wait."""
    if EARLY:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def opaque(x: tl.tensor, EARLY: tl.constexpr) -> tl.tensor:
    """The same values. The compiler would rearrange each operand that they come from, waiting for each load in turn."""
    if EARLY:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 32 // x.dtype.primitive_bitwidth)
    return x


@triton.jit
def issue_loads(EARLY: tl.constexpr) -> None:
    """Make the loads before this wait together. To save registers, the assembler would put each off until its use."""
    if EARLY:
        tl.inline_asm_elementwise(_ONE_TURN, "=r", [], tl.int32, False, 1)
