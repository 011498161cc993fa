"""Products in square tiles, which the chip's copy engine fetches where it has one."""

from collections.abc import Iterator
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from polyport.batch import Batch
from polyport.ops import GatedActivation, Tensors
from polyport.platform import Platform
from polyport.quantization import FP8
from polyport.registry.kernel import Claim, Ops, Steps
from polyport.registry.rules import ALL_ROWS
from polyport_backends.triton.eight_bits import row_scales, widen
from polyport_backends.triton.launch import await_inputs, ceil_div, let_next_start
from polyport_backends.triton.product_fusion import EPILOGUE, LINEAR, NORM, FusedProduct, Product
from polyport_backends.triton.product_tilings import square_tiling
from polyport_backends.triton.rowwise import activate, normalise

_BAND = tl.constexpr(8)
"""Tiles of inputs that meet the weight's tiles together, so that both stay in the cache."""


@triton.jit
def _tile_rows(first: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A gated tile has its gate rows, and then their up rows."""
    half: tl.constexpr = P.tile_rows if P.activation is None else P.tile_rows // 2
    index = tl.arange(0, P.tile_rows)
    return tl.minimum(first + index % half, P.width - 1) + index // half * P.width


@triton.jit(do_not_specialize=["count"])
def _tiled_product(
    X: tl.tensor_descriptor, X_SCALES: tl.tensor, W: tl.tensor_descriptor, SCALES: tl.tensor,
    BIAS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor, count: tl.tensor, P: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    height: tl.constexpr = P.height
    width: tl.constexpr = W.block_shape[1]
    across: tl.constexpr = (P.width + width - 1) // width
    down = tl.cdiv(count, height)
    await_inputs(EARLY)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=P.overlaps):
        band = tile // (_BAND * across) * _BAND
        within = tile - band * across
        tall = tl.minimum(down - band, _BAND)
        first_own, first_column = (band + within % tall) * height, within // tall * width
        first_row = tl.minimum(first_own, tl.maximum(count - height, 0))  # rows past the end are slow to fill in
        own = _tile_rows(first_column, P)
        y = tl.full((height, P.tile_rows), 0, tl.float32)
        for start in range(0, P.depth, P.tile_depth):
            x = X.load([first_row, start])
            w = tl.reshape(W.load([0, first_column, start]), (P.tile_rows, P.tile_depth))
            if X_SCALES is None:
                w = widen(w, x.dtype)
            if P.block is None:
                y = tl.dot(x, tl.trans(w), y, input_precision="ieee")
            else:
                scales = row_scales(SCALES, own, start, P.depth, P.block)
                y += tl.dot(x, tl.trans(w), input_precision="ieee") * scales[None, :]
        rows, columns = first_row + tl.arange(0, height), first_column + tl.arange(0, width)
        if X_SCALES is not None:
            y *= tl.load(X_SCALES + rows, rows < count)[:, None]
        if SCALES is not None and P.block is None:
            y *= tl.load(SCALES + own)[None, :]
        if BIAS is not None:
            y += tl.load(BIAS + own).to(tl.float32)[None, :]
        y *= P.scale
        if P.activation is not None:
            gate, up = tl.split(tl.permute(tl.reshape(y, (height, 2, width)), (0, 2, 1)))
            out = activate(gate, P) * up
        else:
            out = y
        at = rows.to(tl.int64)[:, None] * P.width + columns[None, :]
        inside = ((rows >= first_own) & (rows < count))[:, None] & (columns < P.width)[None, :]
        out = out.to(Y.dtype.element_ty)
        tl.store(Y + at, out if RESIDUAL is None else out + tl.load(RESIDUAL + at, inside), inside)


class _TiledProduct(FusedProduct):
    claims = (NORM, LINEAR, *EPILOGUE)
    eight_bits = False

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        if ops[1].in_features % 16:
            yield "needs in_features to be a multiple of 16"
        if bool(ops[1].quantization) != cls.eight_bits:
            yield f"takes {'only' if cls.eight_bits else 'no'} 8-bit weights"
        elif not (cls.eight_bits or "tile_copies" in platform.features):
            yield "needs a chip that copies whole tiles"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        scheme = self.linear.quantization
        self.rounds = bool(scheme and scheme.rounds_inputs and scheme.dtype == FP8 and "fp8" in platform.features)
        self.product = lru_cache(256)(self._choose)

    def _choose(self, rows: int) -> Product:
        itemsize = 1 if self.rounds else self.linear.dtype.itemsize
        return self.fused(square_tiling(self.linear, rows, itemsize, bool(self.ops[2]), self.platform))

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        x, x_scales = tensors[-1], None
        if self.rounds or self.ops[0]:
            x, x_scales = normalise(x, steps[0], self.launch, self.rounds)
        product = self.product(len(x))
        weight, *operands, y = self.operands(steps, tensors, product.width)
        halves = weight.view(-1, product.width, product.depth)
        _tiled_product[(min(ceil_div(len(x), product.height) * product.programs, self.platform.parallelism),)](
            TensorDescriptor.from_tensor(x, [product.height, product.tile_depth]), x_scales,
            TensorDescriptor.from_tensor(halves, [len(halves), product.tile_rows // len(halves), product.tile_depth]),
            *operands, y, len(x), product, num_warps=product.warps, num_stages=product.stages, **self.launch,
        )  # fmt: skip
        return (y,)


class EightBitProduct(_TiledProduct):
    """Where the chip has FP8 arithmetic, each row of inputs is rounded to FP8 too, along with its norm."""

    rows = range(17, ALL_ROWS.stop)
    eight_bits = True


class MiddleProduct(_TiledProduct):
    rows = range(33, 129)


class LongGatedProduct(_TiledProduct):
    """It only matches the library's speed, but it saves the activation's pass over memory."""

    claims = (NORM, LINEAR, Claim(GatedActivation, "activation"), EPILOGUE[1])
    rows = range(1024, ALL_ROWS.stop)
