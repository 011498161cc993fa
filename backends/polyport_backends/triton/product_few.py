"""Norm, product and what follows for a few rows, with operands that go from memory straight to the matrix units.

Each warp takes its own columns. Their order does not matter to a product, so each thread loads neighbouring columns,
and they are renumbered to be the ones that the matrix unit wants from that thread. The inputs never pass through
shared memory, and the weights are in registers before the inputs are ready.
"""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from polyport.batch import Batch
from polyport.ops import Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Ops, Steps
from polyport_backends.triton.launch import await_inputs, issue_loads, let_next_start, power_of_two, weight_of
from polyport_backends.triton.product_fusion import (
    EPILOGUE,
    LINEAR,
    NORM,
    FusedProduct,
    Product,
    finish,
    load_columns,
    load_constants,
    output_places,
    weight_rows,
)
from polyport_backends.triton.product_tilings import few_rows_tiling


@triton.jit
def _spread(ROWS: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """Rows and columns of a tile, as [.., 32]: four threads span that axis, and eight the rows."""
    index = tl.arange(0, ROWS * P.tile_depth // 32)[:, None]
    warp, rest = index // 8 % P.warps, index // (8 * P.warps)
    runs: tl.constexpr = P.tile_depth // (32 * P.warps)
    return index % 8 + rest // runs * 8, (warp * runs + rest % runs) * 32 + tl.arange(0, 32)[None, :]


@triton.jit
def _as_operand(tile: tl.tensor, ROWS: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """[warps, rows, columns]. No value changes its thread."""
    runs: tl.constexpr = P.tile_depth // (32 * P.warps)
    tile = tl.permute(tl.reshape(tile, (ROWS // 8, runs, P.warps, 8, 4, 4, 2)), (2, 0, 3, 1, 5, 4, 6))
    return tl.reshape(tile, (P.warps, ROWS, 32 * runs))


@triton.jit
def _load_weights(W: tl.tensor, start: tl.tensor, P: tl.constexpr) -> tl.tensor:
    rows, columns = _spread(P.tile_rows, P)
    return load_columns(W + weight_rows(P, rows).to(tl.int64) * P.depth, start + columns, P, "evict_first")


@triton.jit
def _copy_weights(TILES: tl.tensor_descriptor, P: tl.constexpr) -> tl.tensor:
    """The first tile, spread in the same way."""
    w = TILES.load([tl.program_id(0) * TILES.block_shape[0], 0, 0])
    w = tl.reshape(w, (P.tile_rows // 8, 8, P.warps, P.tile_depth // (32 * P.warps), 32))
    return tl.reshape(tl.permute(w, (0, 3, 2, 1, 4)), (P.tile_rows * P.tile_depth // 32, 32))


@triton.jit
def _with_gain(w: tl.tensor, GAIN: tl.tensor, start: tl.tensor, NORM: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """The weights take the norm's gain, so that the inputs need no work."""
    dtype: tl.constexpr = w.dtype
    w = _as_operand(w, P.tile_rows, P)
    if NORM is not None:
        gain = _as_operand(load_columns(GAIN, start + _spread(8, P)[1], P), 8, P)
        if NORM.offset != 0:
            gain = gain.to(tl.float32) + NORM.offset
        w = tl.reshape(w, (P.warps, P.tile_rows // 8, 8, w.shape[2])) * gain[:, None, :, :]
        w = tl.reshape(w, (P.warps, P.tile_rows, w.shape[3]))
    return w.to(dtype)


@triton.jit
def _accumulate(state: tl.tuple, w: tl.tensor, x: tl.tensor, ROWS: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """The products, and those of the inputs with each other, whose diagonal the norm needs."""
    x = _as_operand(x, ROWS, P)
    down = tl.permute(x, (0, 2, 1))
    return tl.dot(w, down, state[0], input_precision="ieee"), tl.dot(x, down, state[1], input_precision="ieee")


@triton.jit(do_not_specialize=["count"])
def _few_rows_product(
    X: tl.tensor, GAIN: tl.tensor, TILES: tl.tensor_descriptor, W: tl.tensor, SCALES: tl.tensor, BIAS: tl.tensor,
    RESIDUAL: tl.tensor, Y: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, NORM: tl.constexpr, P: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    inputs, down = _spread(ROWS, P)
    places = output_places(count, ROWS, P)
    X += tl.minimum(inputs, count - 1) * P.depth
    w = _with_gain(_copy_weights(TILES, P) if P.is_copied else _load_weights(W, 0, P), GAIN, 0, NORM, P)
    scale, shift = load_constants(SCALES, BIAS, P)
    state = tl.full((P.warps, P.tile_rows, ROWS), 0, tl.float32), tl.full((P.warps, ROWS, ROWS), 0, tl.float32)
    await_inputs(EARLY)
    x = load_columns(X, down, P)
    residual = None if RESIDUAL is None else tl.load(RESIDUAL + places[0], places[1])
    issue_loads(EARLY)
    state = _accumulate(state, w, x, ROWS, P)
    for start in range(P.tile_depth, P.depth, P.tile_depth):
        x = load_columns(X, start + down, P)
        state = _accumulate(state, _with_gain(_load_weights(W, start, P), GAIN, start, NORM, P), x, ROWS, P)
    y = tl.trans(tl.sum(state[0], 0)) * scale
    if NORM is not None:
        squares = tl.where(tl.arange(0, ROWS)[:, None] == tl.arange(0, ROWS)[None, :], state[1], 0.0)
        y *= tl.rsqrt(tl.sum(tl.sum(squares, 1), 0) / P.depth + NORM.eps)[:, None]
    finish(y + shift, residual, Y, places, P)


def _tiles_of(weight: Any, product: Product) -> TensorDescriptor:
    """Each gate row beside its up row."""
    pairs = weight.view(-1, product.width, product.depth).transpose(0, 1)
    return TensorDescriptor.from_tensor(
        pairs, [product.tile_rows // pairs.shape[1], pairs.shape[1], product.tile_depth]
    )


class FewRowsProduct(FusedProduct):
    claims = (NORM, LINEAR, *EPILOGUE)
    rows = range(2, 17)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        if "register_operands" not in platform.features:
            yield "needs matrix units that take their operands from the registers of 32 threads"
        if ops[1].quantization or ops[1].in_features * ops[1].out_features > 2**16 * platform.parallelism:
            yield "a pipeline is faster for 8-bit weights, and for any that outgrow the chip's registers"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.product = self.fused(few_rows_tiling(self.linear, platform))

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        x, product = tensors[-1], self.product
        *operands, y = self.operands(steps, tensors, product.width)
        tiles = _tiles_of(operands[0], product) if product.is_copied else None
        _few_rows_product[(product.programs,)](
            x, weight_of(steps[0]), tiles, *operands, y, len(x), power_of_two(len(x), 8), self.ops[0], product,
            num_warps=product.warps, num_stages=1, **self.launch,
        )  # fmt: skip
        return (y,)
