"""Products of a few rows, which run at the speed of reading the weights, with their neighbours fused in."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Add, GatedActivation, Linear, Norm, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.triton.launch import (
    TritonKernel,
    await_inputs,
    ceil_div,
    let_next_start,
    power_of_two,
    prefetch,
    weight_of,
)
from polyport_backends.triton.rowwise import activate

_DEFAULT = tl.constexpr("")
_LINEAR = Claim(Linear, "bias", "scale", "float32_output")
_EPILOGUE = (Claim(GatedActivation, "activation", optional=True), Claim(Add, optional=True))


@dataclass(frozen=True)
class Product:
    """What one compiled kernel computes, and how it is cut up."""

    depth: int
    width: int
    """Of the output: half of the weight's rows, if it is gated."""
    scale: float
    activation: str | None
    tile_rows: int
    """Of the weight. If it is gated, gate and up rows alternate."""
    tile_depth: int
    prefetch_lines: int
    """128-byte lines of each weight row to ask for ahead of the inputs."""
    warps: int
    stages: int

    @property
    def programs(self) -> int:
        return ceil_div(self.width * (2 if self.activation else 1), self.tile_rows)


@triton.jit
def _weight_rows(P: tl.constexpr) -> tl.tensor:
    """Past the end, the last row repeats, so that loads need no mask."""
    index = tl.program_id(0) * P.tile_rows + tl.arange(0, P.tile_rows)
    if P.activation is not None:
        rows = tl.minimum(index // 2, P.width - 1) + index % 2 * P.width
    else:
        rows = tl.minimum(index, P.width - 1)
    return rows


@triton.jit
def _prefetch_rows(starts: tl.tensor, first: tl.constexpr, P: tl.constexpr, EARLY: tl.constexpr) -> None:
    if P.prefetch_lines:
        line = 1024 // starts.dtype.element_ty.primitive_bitwidth
        prefetch(starts + tl.minimum(first + tl.arange(0, P.prefetch_lines) * line, P.depth - 1)[None, :], EARLY)


@triton.jit
def _load(pointers: tl.tensor, columns: tl.tensor, P: tl.constexpr, EVICT: tl.constexpr = _DEFAULT) -> tl.tensor:
    if P.depth % P.tile_depth:
        values = tl.load(pointers + columns, columns < P.depth, 0.0, eviction_policy=EVICT)
    else:
        values = tl.load(pointers + columns, eviction_policy=EVICT)
    return values


@triton.jit
def _finish(
    y: tl.tensor, BIAS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor, count: tl.tensor, P: tl.constexpr
) -> None:
    """`y` is [input rows, tile_rows]."""
    if BIAS is not None:
        y += tl.load(BIAS + _weight_rows(P)).to(tl.float32)[None, :]
    y *= P.scale
    if P.activation is not None:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], P.tile_rows // 2, 2)))
        y = activate(gate, P) * up
    rows = tl.arange(0, y.shape[0])[:, None]
    columns = (tl.program_id(0) * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    inside = (rows < count) & (columns < P.width)
    if RESIDUAL is not None:
        y += tl.load(RESIDUAL + rows * P.width + columns, inside).to(tl.float32)
    tl.store(Y + rows * P.width + columns, y, inside)


@triton.jit
def _vector_product(
    X: tl.tensor, GAIN: tl.tensor, W: tl.tensor, BIAS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor,
    NORM: tl.constexpr, P: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    starts = W + _weight_rows(P).to(tl.int64)[:, None] * P.depth
    columns = tl.arange(0, P.tile_depth)[None, :]
    w = _load(starts, columns, P, "evict_first")
    _prefetch_rows(starts, P.tile_depth, P, EARLY)
    if NORM is not None:
        gain = _load(GAIN, columns, P).to(tl.float32) + NORM.offset
    await_inputs(EARLY)
    x = _load(X, columns, P).to(tl.float32)
    squares = x * x
    if NORM is not None:
        x *= gain
    sums = w.to(tl.float32) * x
    for start in range(P.tile_depth, P.depth, P.tile_depth):
        w = _load(starts, start + columns, P, "evict_first")
        x = _load(X, start + columns, P).to(tl.float32)
        if NORM is not None:
            squares += x * x
            x *= _load(GAIN, start + columns, P).to(tl.float32) + NORM.offset
        sums += w.to(tl.float32) * x
    y = tl.sum(sums, 1)
    if NORM is not None:
        y *= tl.rsqrt(tl.sum(squares) / P.depth + NORM.eps)
    _finish(y[None, :], BIAS, RESIDUAL, Y, 1, P)


@triton.jit(do_not_specialize=["count"])
def _skinny_product(
    X: tl.tensor, W: tl.tensor, BIAS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, P: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    starts = W + _weight_rows(P).to(tl.int64)[:, None] * P.depth
    _prefetch_rows(starts, 0, P, EARLY)
    inputs = X + tl.minimum(tl.arange(0, ROWS), count - 1)[None, :] * P.depth
    columns = tl.arange(0, P.tile_depth)
    # The weight is the left operand, because matrix units want that side long.
    sums = tl.full((P.tile_rows, ROWS), 0, tl.float32)
    await_inputs(EARLY)
    for start in range(0, P.depth, P.tile_depth):
        w = _load(starts, start + columns[None, :], P, "evict_first")
        sums = tl.dot(w, _load(inputs, start + columns[:, None], P), sums, input_precision="ieee")
    _finish(tl.trans(sums), BIAS, RESIDUAL, Y, count, P)


class _FusedProduct(TritonKernel):
    """Its last three ops are the linear layer and the two of `_EPILOGUE`."""

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        linear, activation, add = ops[-3:]
        if linear.float32_output and (activation or add):
            yield "fuses nothing after a float32 output"

    def _product(self, **tiling: Any) -> Product:
        linear, activation, _ = self.ops[-3:]
        width = activation.width if activation else linear.out_features
        return Product(linear.in_features, width, linear.scale, activation and activation.activation, **tiling)

    def _operands(self, steps: Steps, tensors: Tensors, width: int) -> tuple[Tensor | None, ...]:
        """The weight, the bias, the residual and the output."""
        linear, x = steps[-3], tensors[-1]
        residual = tensors[0] if self.ops[-1] else None
        y = x.new_empty((x.shape[0], width), dtype=linear.op.output_dtype) if residual is None else residual
        return linear.tensor("weight"), linear.tensor("bias"), residual, y


class VectorProduct(_FusedProduct):
    claims = (Claim(Norm, "offset", optional=True), _LINEAR, *_EPILOGUE)
    rows = range(1, 2)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.product = self._product(**self.tiling(ops[1]))

    def tiling(self, linear: Linear) -> dict[str, int]:
        depth = linear.in_features
        tile_depth = min(max(depth & -depth, 512), power_of_two(depth), 2048)
        return {
            "tile_rows": 8192 // max(tile_depth, 512),
            "tile_depth": tile_depth,
            "prefetch_lines": 0,
            "warps": 4,
            "stages": 1,
        }

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        product = self.product
        *operands, y = self._operands(steps, tensors, product.width)
        _vector_product[(product.programs,)](
            tensors[-1], weight_of(steps[0]), *operands, y, self.ops[0], product,
            num_warps=product.warps, num_stages=product.stages, **self.launch,
        )  # fmt: skip
        return (y,)


class SkinnyProduct(_FusedProduct):
    claims = (_LINEAR, *_EPILOGUE)
    rows = range(2, 65)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.product = cache(lambda rows: self._product(**self.tiling(ops[0], rows)))

    def tiling(self, linear: Linear, rows: int) -> dict[str, int]:
        tile_rows = (
            64
            if linear.out_features >= 48 * self.platform.parallelism
            else 32
            if linear.out_features >= 24 * self.platform.parallelism
            else 16
        )
        tile_depth = min(512 // linear.dtype.itemsize, power_of_two(linear.in_features, 16))
        stage_bytes = (tile_rows + rows) * tile_depth * linear.dtype.itemsize
        stages = min(max(self.platform.local_memory // 2 // stage_bytes, 2), 4)
        return {"tile_rows": tile_rows, "tile_depth": tile_depth, "prefetch_lines": 8, "warps": 4, "stages": stages}

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        x = tensors[-1]
        rows = power_of_two(x.shape[0], 16)
        product = self.product(rows)
        *operands, y = self._operands(steps, tensors, product.width)
        _skinny_product[(product.programs,)](
            x, *operands, y, x.shape[0], rows, product,
            num_warps=product.warps, num_stages=product.stages, **self.launch,
        )  # fmt: skip
        return (y,)
