"""Reading and writing 8-bit numbers. A chip with no FP8 type sees their bytes, and converts them by shifting bits."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport.ops import MatrixOp, Step
from polyport.platform import Platform
from polyport.quantization import FP8

LARGEST = tl.constexpr(448.0)


def as_argument(tensor: Tensor, platform: Platform) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == FP8 and "fp8" not in platform.features else tensor


def matrix_of(step: Step, platform: Platform, name: str = "weight") -> tuple[Tensor, Tensor | None]:
    """Its values and any scales."""
    return as_argument(step.weights[name].data, platform), step.weights[name].scales


def scale_block(op: MatrixOp) -> int | None:
    """The columns that share a scale, if a row has several."""
    return op.quantization.block if op.quantization else None


def block_objections(op: MatrixOp) -> Iterator[str]:
    if (block := scale_block(op)) and (block < 32 or block & (block - 1)):
        yield "needs scales for a power of two of columns, and at least 32"


@triton.jit
def widen(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Exact, for every type."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        size = (bits & 0x7F) << 7
        size |= (size + 0x80) & 0x4000  # only NaN's code carries, and that fills the exponent
        x = ((bits & 0x80) << 8 | size).to(tl.float16, bitcast=True) * 256
    if x.dtype != DTYPE and DTYPE == tl.bfloat16:  # noqa: SIM300 (the compiler's constant has the operator)
        x = x.to(tl.float32)  # the direct conversion runs at a quarter of the speed
    return x.to(DTYPE)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From float32 to FP8, or to its bytes. NaN stays, so that an overflow still shows."""
    x = tl.clamp(x, -LARGEST, LARGEST, tl.PropagateNan.ALL)
    if DTYPE == tl.uint8:  # noqa: SIM300
        # Added to a number 2^20 times its own power of two, a value keeps just the bits that FP8 has.
        bits = x.to(tl.uint32, bitcast=True)
        large = tl.maximum((bits & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-6) * 2.0**20
        size = ((tl.abs(x) + large - large) / 256).to(tl.float16).to(tl.uint16, bitcast=True) >> 7
        x = (bits >> 24 & 0x80) | tl.where(x == x, size, 0x7F)
    return x.to(DTYPE)


@triton.jit
def row_scales(
    SCALES: tl.tensor, rows: tl.tensor, column: tl.tensor, DEPTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Of these rows of a matrix, at one column or several."""
    if BLOCK is not None:
        rows = rows * ((DEPTH + BLOCK - 1) // BLOCK) + tl.minimum(column, DEPTH - 1) // BLOCK
    return tl.load(SCALES + rows)


@triton.jit
def decode(
    w: tl.tensor, SCALES: tl.tensor, rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A tile's float32 values. Its last axis has the columns from `start`, and that of `rows` has size 1."""
    w = widen(w, tl.float32)
    if SCALES is not None:
        if BLOCK is not None and w.shape[-1] > BLOCK:
            scales = row_scales(SCALES, rows, start + tl.arange(0, w.shape[-1] // BLOCK) * BLOCK, DEPTH, BLOCK)
            w = tl.reshape(tl.reshape(w, (scales.numel, BLOCK)) * tl.reshape(scales, (scales.numel, 1)), w.shape)
        else:
            w *= row_scales(SCALES, rows, start, DEPTH, BLOCK)
    return w
