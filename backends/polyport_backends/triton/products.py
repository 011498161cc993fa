"""Products of a few rows, which run at the speed of reading the weights, with their neighbours fused in."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, asdict, dataclass
from functools import cache
from typing import Any, ClassVar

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
from polyport_backends.triton.lora_bank import load_expansion
from polyport_backends.triton.product_tilings import Tiling, is_wide, skinny_tiling, vector_tiling
from polyport_backends.triton.rowwise import activate

_DEFAULT = tl.constexpr("")
LINEAR = Claim(Linear, "bias", "scale", "float32_output")
EPILOGUE = (Claim(GatedActivation, "activation", optional=True), Claim(Add, optional=True))


@dataclass(frozen=True)
class Product(Tiling):
    """What one compiled kernel computes."""

    _: KW_ONLY
    depth: int
    width: int
    """Of the output: half of the weight's rows, if it is gated. Gate and up rows then alternate within a tile."""
    scale: float
    activation: str | None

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
    y: tl.tensor, BIAS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor, count: tl.tensor, P: tl.constexpr,
    term: tl.tensor = None, gain: tl.tensor = None,
) -> None:  # fmt: skip
    """`y` is [input rows, tile_rows], and so are an adapter's term and gain."""
    if BIAS is not None:
        y += tl.load(BIAS + _weight_rows(P)).to(tl.float32)[None, :]
    y *= P.scale
    if term is not None:
        y += y * gain + term
    if P.activation is not None:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], P.tile_rows // 2, 2)))
        y = activate(gate, P) * up
    rows = tl.arange(0, y.shape[0])[:, None]
    columns = (tl.program_id(0) * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    inside = (rows < count) & (columns < P.width)
    if RESIDUAL is not None:
        y += tl.load(RESIDUAL + rows * P.width + columns, inside).to(tl.float32)
    tl.store(Y + rows * P.width + columns, y, inside)


@triton.jit(do_not_specialize=["slot_stride"], do_not_specialize_on_alignment=["TABLE", "SLOTS"])
def _vector_product(
    X: tl.tensor, GAIN: tl.tensor, W: tl.tensor, BIAS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor,
    SMALL: tl.tensor, POOL: tl.tensor, TABLE: tl.tensor, slot_stride: tl.tensor, SLOTS: tl.tensor, BOUNDS: tl.tensor,
    L: tl.constexpr, NORM: tl.constexpr, P: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The arguments from `SMALL` to `L` are an adapter's, or None."""
    let_next_start(EARLY)
    starts = W + _weight_rows(P).to(tl.int64)[:, None] * P.depth
    columns = tl.arange(0, P.tile_depth)[None, :]
    w = _load(starts, columns, P, "evict_first")
    _prefetch_rows(starts, P.tile_depth, P, EARLY)
    if NORM is not None:
        gain = _load(GAIN, columns, P).to(tl.float32) + NORM.offset
    if L is not None:
        b, ranks, rank, part = load_expansion(POOL, TABLE, slot_stride, SLOTS, BOUNDS, _weight_rows(P), L)
    await_inputs(EARLY)
    if L is not None:  # past the rank come B's gain, which is taken apart, and its shift
        small = tl.load(SMALL + part * L.max_rank + ranks, ranks < rank, (ranks > rank).to(tl.float32))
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
    if L is not None:
        term, adapter_gain = tl.sum(b * small, 1), tl.sum(tl.where(ranks == rank, b.to(tl.float32), 0.0), 1)
        _finish(y[None, :], BIAS, RESIDUAL, Y, 1, P, term[None, :], adapter_gain[None, :])
    else:
        _finish(y[None, :], BIAS, RESIDUAL, Y, 1, P)


@triton.jit(do_not_specialize=["count"])
def _skinny_product(
    X: tl.tensor, W: tl.tensor, BIAS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, P: tl.constexpr, HOLDS_BACK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """If it `HOLDS_BACK` the next kernel, that one may read x as soon as it starts."""
    if not HOLDS_BACK:
        let_next_start(EARLY)
    starts = W + _weight_rows(P).to(tl.int64)[:, None] * P.depth
    _prefetch_rows(starts, 0, P, EARLY)
    rows = tl.arange(0, ROWS)
    # The weight is the left operand, because matrix units want that side long.
    if P.slices > 1:
        share: tl.constexpr = P.tile_depth // P.slices
        firsts = tl.arange(0, P.slices)[:, None, None] * share
        across, down = firsts + tl.arange(0, share)[None, None, :], firsts + tl.arange(0, share)[None, :, None]
        starts, rows = starts[None, :, :], rows[None, None, :]
        sums = tl.full((P.slices, P.tile_rows, ROWS), 0, tl.float32)
    else:
        rows, across, down = rows[None, :], tl.arange(0, P.tile_depth)[None, :], tl.arange(0, P.tile_depth)[:, None]
        sums = tl.full((P.tile_rows, ROWS), 0, tl.float32)
    await_inputs(EARLY)
    if HOLDS_BACK:
        let_next_start(EARLY)
    for start in range(0, P.depth, P.tile_depth):
        w = _load(starts, start + across, P, "evict_first")
        x = tl.load(X + rows * P.depth + start + down, (rows < count) & (start + down < P.depth), 0.0)
        sums = tl.dot(w, x, sums, input_precision="ieee")
    _finish(tl.trans(tl.sum(sums, 0) if P.slices > 1 else sums), BIAS, RESIDUAL, Y, count, P)


class _FusedProduct(TritonKernel):
    """It claims one linear layer, and its last two claims are `EPILOGUE`."""

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._at = self.claims.index(LINEAR)
        self.linear: Linear = ops[self._at]

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        if ops[cls.claims.index(LINEAR)].float32_output and any(ops[-2:]):
            yield "fuses nothing after a float32 output"

    def _product(self, tiling: Tiling) -> Product:
        linear, gate = self.linear, self.ops[-2]
        width, activation = (gate.width, gate.activation) if gate else (linear.out_features, None)
        return Product(
            **asdict(tiling), depth=linear.in_features, width=width, scale=linear.scale, activation=activation
        )

    def _operands(
        self, steps: Steps, tensors: Tensors, width: int
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor]:
        """The weight, the bias, the residual and the output."""
        linear, x = steps[self._at], tensors[-1]
        residual = tensors[0] if self.ops[-1] else None
        y = x.new_empty((x.shape[0], width), dtype=linear.op.output_dtype) if residual is None else residual
        return linear.tensor("weight"), linear.tensor("bias"), residual, y


class VectorProduct(_FusedProduct):
    claims: ClassVar[tuple[Claim, ...]] = (Claim(Norm, "offset", optional=True), LINEAR, *EPILOGUE)
    rows = range(1, 2)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.product = self._product(vector_tiling(self.linear))

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        return self.multiply(steps, tensors, (None,) * 7)

    def multiply(self, steps: Steps, tensors: Tensors, adapter: tuple[Any, ...]) -> Tensors:
        product = self.product
        *operands, y = self._operands(steps, tensors, product.width)
        _vector_product[(product.programs,)](
            tensors[-1], weight_of(steps[0]), *operands, y, *adapter, self.ops[0], product,
            num_warps=product.warps, num_stages=product.stages, **self.launch,
        )  # fmt: skip
        return (y,)


class SkinnyProduct(_FusedProduct):
    claims = (LINEAR, *EPILOGUE)
    rows = range(2, 65)

    def __init__(self, ops: Ops, platform: Platform, holds_back: bool = False) -> None:
        super().__init__(ops, platform)
        self._holds_back = holds_back
        self.product = cache(lambda rows: self._product(skinny_tiling(self.linear, rows, platform)))

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        x = tensors[-1]
        rows = power_of_two(x.shape[0], 16)
        product = self.product(rows)
        *operands, y = self._operands(steps, tensors, product.width)
        _skinny_product[(product.programs,)](
            x, *operands, y, x.shape[0], rows, product, self._holds_back,
            num_warps=product.warps, num_stages=product.stages, **self.launch,
        )  # fmt: skip
        return (y,)


class WideProduct(SkinnyProduct):
    rows = range(65, 129)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        if not is_wide(ops[0], platform):
            yield "the weight has too few rows to fill the chip"
