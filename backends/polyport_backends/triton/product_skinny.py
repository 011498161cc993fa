"""Products of some tens of rows, with the weight streaming through shared memory."""

from dataclasses import replace
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Ops, Steps
from polyport_backends.triton.eight_bits import row_scales, widen
from polyport_backends.triton.launch import await_inputs, let_next_start, power_of_two
from polyport_backends.triton.product_fusion import (
    EPILOGUE,
    LINEAR,
    FusedProduct,
    finish,
    load_columns,
    load_constants,
    output_places,
    prefetch_rows,
    weight_rows,
)
from polyport_backends.triton.product_tilings import skinny_tiling


@triton.jit(do_not_specialize=["count"])
def _skinny_product(
    X: tl.tensor, W: tl.tensor, SCALES: tl.tensor, BIAS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, P: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY and not P.holds_back)
    starts, places = W + weight_rows(P).to(tl.int64)[:, None] * P.depth, output_places(count, ROWS, P)
    prefetch_rows(starts, 0, P, EARLY)
    scale, shift = load_constants(SCALES, BIAS, P)
    share: tl.constexpr = P.tile_depth // P.slices
    # The weight is the left operand, because matrix units want that side long.
    if P.slices > 1:
        firsts = tl.arange(0, P.slices)[:, None, None] * share
        sums = tl.full((P.slices, P.tile_rows, ROWS), 0, tl.float32)
    else:
        firsts, sums = 0, tl.full((P.tile_rows, ROWS), 0, tl.float32)
    rows = tl.arange(0, ROWS)
    across, down = firsts + tl.arange(0, share)[None, :], firsts + tl.arange(0, share)[:, None]
    await_inputs(EARLY)
    let_next_start(EARLY and P.holds_back)
    residual = None if RESIDUAL is None else tl.load(RESIDUAL + places[0], places[1])
    for start in range(0, P.depth, P.tile_depth):
        w = widen(load_columns(starts, start + across, P, "evict_first"), X.dtype.element_ty)
        x = tl.load(X + rows * P.depth + start + down, (rows < count) & (start + down < P.depth), 0.0)
        if P.block is None:
            sums = tl.dot(w, x, sums, input_precision="ieee")
        else:
            scales = row_scales(SCALES, weight_rows(P)[:, None], start + firsts, P.depth, P.block)
            sums += tl.dot(w, x, input_precision="ieee") * scales
    finish(tl.trans(tl.sum(sums, 0) if P.slices > 1 else sums) * scale + shift, residual, Y, places, P)


class SkinnyProduct(FusedProduct):
    claims = (LINEAR, *EPILOGUE)
    rows = range(2, 65)

    def __init__(self, ops: Ops, platform: Platform, holds_back: bool = False) -> None:
        super().__init__(ops, platform)
        self.product = cache(
            lambda rows: self.fused(replace(skinny_tiling(self.linear, rows, platform), holds_back=holds_back))
        )

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        x = tensors[-1]
        rows = power_of_two(x.shape[0], 8)
        product = self.product(rows)
        *operands, y = self.operands(steps, tensors, product.width)
        _skinny_product[(product.programs,)](
            x, *operands, y, x.shape[0], rows, product,
            num_warps=product.warps, num_stages=product.stages, **self.launch,
        )  # fmt: skip
        return (y,)
