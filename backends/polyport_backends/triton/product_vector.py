"""The product of one row, which runs at the speed of reading the weight."""

from typing import Any, ClassVar

import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.triton.eight_bits import decode
from polyport_backends.triton.launch import await_inputs, let_next_start, weight_of
from polyport_backends.triton.lora_bank import load_expansion
from polyport_backends.triton.product_fusion import (
    EPILOGUE,
    LINEAR,
    NORM,
    FusedProduct,
    finish,
    load_columns,
    load_constants,
    output_places,
    prefetch_rows,
    weight_rows,
)
from polyport_backends.triton.product_tilings import vector_tiling


@triton.jit(do_not_specialize=["slot_stride"], do_not_specialize_on_alignment=["TABLE", "SLOTS"])
def _vector_product(
    X: tl.tensor, GAIN: tl.tensor, W: tl.tensor, SCALES: tl.tensor, BIAS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor,
    SMALL: tl.tensor, POOL: tl.tensor, TABLE: tl.tensor, slot_stride: tl.tensor, SLOTS: tl.tensor, BOUNDS: tl.tensor,
    L: tl.constexpr, NORM: tl.constexpr, P: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The arguments from `SMALL` to `L` are an adapter's, or None."""
    let_next_start(EARLY)
    # No thread takes more neighbouring weights than inputs, or the two would be spread over the threads differently.
    rows, columns = weight_rows(P).to(tl.int64)[:, None], tl.max_contiguous(tl.arange(0, P.tile_depth), 8)[None, :]
    starts, places = W + rows * P.depth, output_places(1, 1, P)
    BLOCK_SCALES = None if P.block is None else SCALES
    w = load_columns(starts, columns, P, "evict_first")
    prefetch_rows(starts, P.tile_depth, P, EARLY)
    scale, shift = load_constants(SCALES, BIAS, P)
    if NORM is not None:
        gain = load_columns(GAIN, columns, P).to(tl.float32) + NORM.offset
    if L is not None:
        b, ranks, rank, part = load_expansion(POOL, TABLE, slot_stride, SLOTS, BOUNDS, weight_rows(P), L)
    await_inputs(EARLY)
    if L is not None:  # past the rank come B's gain, which is taken apart, and its shift
        small = tl.load(SMALL + part * L.max_rank + ranks, ranks < rank, (ranks > rank).to(tl.float32))
    x = load_columns(X, columns, P).to(tl.float32)
    residual = None if RESIDUAL is None else tl.load(RESIDUAL + places[0], places[1])
    squares = x * x
    if NORM is not None:
        x *= gain
    sums = decode(w, BLOCK_SCALES, rows, 0, P.depth, P.block) * x
    for start in range(P.tile_depth, P.depth, P.tile_depth):
        w = load_columns(starts, start + columns, P, "evict_first")
        x = load_columns(X, start + columns, P).to(tl.float32)
        if NORM is not None:
            squares += x * x
            x *= load_columns(GAIN, start + columns, P).to(tl.float32) + NORM.offset
        sums += decode(w, BLOCK_SCALES, rows, start, P.depth, P.block) * x
    y = tl.sum(sums, 1)[None, :] * scale
    if NORM is not None:
        y *= tl.rsqrt(tl.sum(squares) / P.depth + NORM.eps)
    y += shift
    if L is not None:
        y += y * tl.sum(tl.where(ranks == rank, b.to(tl.float32), 0.0), 1)[None, :] + tl.sum(b * small, 1)[None, :]
    finish(y, residual, Y, places, P)


class VectorProduct(FusedProduct):
    claims: ClassVar[tuple[Claim, ...]] = (NORM, LINEAR, *EPILOGUE)
    rows = range(1, 2)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.product = self.fused(vector_tiling(self.linear, platform))

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        return self.multiply(steps, tensors, (None,) * 7)

    def multiply(self, steps: Steps, tensors: Tensors, adapter: tuple[Any, ...]) -> Tensors:
        product = self.product
        *operands, y = self.operands(steps, tensors, product.width)
        _vector_product[(product.programs,)](
            tensors[-1], weight_of(steps[0]), *operands, y, *adapter, self.ops[0], product,
            num_warps=product.warps, num_stages=product.stages, **self.launch,
        )  # fmt: skip
        return (y,)
