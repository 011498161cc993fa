"""Norms, activations and gates on their own, where no product fuses them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Gate, GatedActivation, Norm, PlainActivation, Scale, Step, Tensors
from polyport.quantization import FP8
from polyport.registry.kernel import Claim, Steps
from polyport_backends.triton.eight_bits import LARGEST, narrow
from polyport_backends.triton.launch import (
    TritonKernel,
    await_inputs,
    ceil_div,
    let_next_start,
    power_of_two,
    weight_of,
)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The series near 0, where the difference would cancel.
    return tl.where(tl.abs(x) < 0.05, x - x * x * x / 3, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def activate(x: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP.activation == "silu":
        share = tl.sigmoid(x)
    elif OP.activation == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x * share


@triton.jit
def _elementwise(
    X: tl.tensor, SCALES: tl.tensor, Y: tl.tensor, OP: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    blocks: tl.constexpr = (OP.width + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    X += row * (2 if GATED else 1) * OP.width + columns
    x = tl.load(X, columns < OP.width).to(tl.float32)
    y = activate(x, OP) if SCALES is None else x * (1 + tl.load(SCALES + columns, columns < OP.width).to(tl.float32))
    if GATED:
        y *= tl.load(X + OP.width, columns < OP.width).to(tl.float32)
    tl.store(Y + row * OP.width + columns, y, columns < OP.width)


@triton.jit
def _gate(
    GATES: tl.tensor, X: tl.tensor, GAIN: tl.tensor, Y: tl.tensor, GATE_ROW: tl.constexpr,
    OP: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    blocks: tl.constexpr = (OP.heads + HEADS - 1) // HEADS
    row = (tl.program_id(0) // blocks).to(tl.int64)
    heads, channels = (tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, DIM)[None, :]
    columns, inside = heads * OP.head_dim + channels, (heads < OP.heads) & (channels < OP.head_dim)
    gain = tl.load(GAIN + channels, channels < OP.head_dim).to(tl.float32) if GAIN is not None else 1.0
    await_inputs(EARLY)
    x = tl.load(X + row * OP.width + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(GATES + row * GATE_ROW + columns, inside).to(tl.float32)
    if GAIN is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1) / OP.head_dim + OP.eps)[:, None] * gain
    x *= tl.sigmoid(gate) * gate if OP.activation == "silu" else tl.sigmoid(gate)
    tl.store(Y + row * OP.width + columns, x, inside)


@triton.jit
def _normalise(
    X: tl.tensor, GAIN: tl.tensor, BIAS: tl.tensor, Y: tl.tensor, SCALES: tl.tensor,
    OP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gain = None if OP is None else tl.load(GAIN + columns, inside, 0.0).to(tl.float32) + OP.offset
    await_inputs(EARLY)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    if OP is not None:
        if OP.subtract_mean:
            x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + OP.eps) * gain
    if BIAS is not None:
        x += tl.load(BIAS + columns, inside, 0.0).to(tl.float32)
    if SCALES is not None:
        scale = tl.maximum(tl.max(tl.abs(x)), 1e-30) / LARGEST
        tl.store(SCALES + tl.program_id(0), scale)
        x = narrow(x * (1 / scale), Y.dtype.element_ty)
    tl.store(Y + at, x, inside)


def normalise(
    x: Tensor, norm: Step | None, launch: dict[str, Any], rounds: bool = False
) -> tuple[Tensor, Tensor | None]:
    """If it `rounds`, the result is FP8, with a scale for each row."""
    y, block = torch.empty_like(x, dtype=FP8 if rounds else x.dtype), power_of_two(x.shape[1])
    scales = x.new_empty(len(x), dtype=torch.float32) if rounds else None
    _normalise[(len(x),)](
        x, weight_of(norm), weight_of(norm, "bias"), y, scales, norm and norm.op, x.shape[1], block,
        num_warps=min(max(block // (1024 if rounds else 512), 4), 16), **launch,
    )  # fmt: skip
    return y, scales


class _Elementwise(TritonKernel):
    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [op], [x], block = self.ops, tensors, 2048
        y = x.new_empty(x.shape[0], op.width)
        _elementwise[(x.shape[0] * ceil_div(op.width, block),)](
            x, steps[0].tensor("weight"), y, op, isinstance(op, GatedActivation), block, **self.launch
        )
        return (y,)


class Activate(_Elementwise):
    claims = (Claim(GatedActivation, "activation"),)


class ActivatePlainly(_Elementwise):
    claims = (Claim(PlainActivation, "activation"),)


class Rescale(_Elementwise):
    claims = (Claim(Scale),)


class ApplyGate(TritonKernel):
    claims = (Claim(Gate, "activation", "eps"),)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [op], (gates, x) = self.ops, tensors
        y, dim = torch.empty_like(x), power_of_two(op.head_dim)
        heads = max(1024 // dim, 1)
        _gate[(x.shape[0] * ceil_div(op.heads, heads),)](
            gates, x, steps[0].tensor("weight"), y, gates.stride(0), op, heads, dim, **self.launch
        )
        return (y,)


class Normalise(TritonKernel):
    claims = (Claim(Norm, "offset", "subtract_mean", "bias"),)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        return normalise(tensors[0], steps[0], self.launch)[:1]
