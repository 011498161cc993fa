"""The one matrix kernel, which serves linear layers and attention: a few rows times a panel of 32 columns.

A panel of 8-bit numbers is summed one block at a time, and each block's sums are then scaled. Formats and instruction
sets differ only in how a step loads its columns, and in the innermost product.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from polyport_backends.cpu.operands import (
    BLOCK_OFFSETS,
    BLOCK_SCALES,
    BYTE_BLOCK,
    PITCH,
    SUM_BIAS,
    as_operand,
    operand_for,
    panel_group,
    per_word,
)
from polyport_backends.cpu.panels import PANEL
from polyport_backends.cpu.vectors import (
    BFLOAT16,
    FEATURES,
    FLOAT8,
    FLOAT8_UNIT,
    FLOAT32,
    FLOATS,
    INT8,
    INTS,
    LANES,
    PAIRS,
    VECTOR,
    Address,
    ahead,
    bytes_of,
    emit_bfloat16s,
    emit_load,
    emit_row_sums,
    spread,
)
from polyport_platforms.cpu.native import (
    I32,
    I64,
    Pointer,
    call_external,
    emit_prefetch,
    inlined,
    instruction,
    outlined,
)

_ACCUMULATORS = 24 if "+avx512f" in FEATURES else 6
"""Vectors that fit in the registers beside the operands."""
_TILE_ROWS = min(_ACCUMULATORS, 12)
_PREFETCH_BYTES, _PREFETCH_BLOCKS = 4096, 32
_BYTE = ir.IntType(8).as_pointer()


def _words_at(builder: ir.IRBuilder, pointer: ir.Value, index: int | ir.Value = 0) -> ir.Value:
    words = builder.gep(builder.bitcast(pointer, I32.as_pointer()), [I64(index) if isinstance(index, int) else index])
    return builder.load(builder.bitcast(words, INTS.as_pointer()), align=1)


def _emit_product(builder: ir.IRBuilder, element: types.Type, total: ir.Value, column: ir.Value, word: ir.Value) -> Any:
    """The total, plus each lane's dot product of two words."""
    if element == BFLOAT16:
        pairs = (builder.bitcast(each, PAIRS) for each in (column, word))
        return call_external(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)
    if element == FLOAT32:
        return call_external(builder, "llvm.fmuladd.v16f32", FLOATS, column, builder.bitcast(word, FLOATS), total)
    if "+avx512vnni" in FEATURES:
        return call_external(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, total, column, word)
    half, halves = ir.VectorType(I32, LANES // 2), []
    for first in (0, LANES // 2):
        lanes = half(list(range(first, first + LANES // 2)))
        operands = (builder.shuffle_vector(each, each, lanes) for each in (total, column, word))
        halves.append(call_external(builder, "llvm.x86.avx512.vpdpbusd.256", half, *operands))
    return builder.shuffle_vector(*halves, INTS(list(range(LANES))))


def _emit_columns(builder: ir.IRBuilder, element: types.Type, panel: Pointer, group: int, vector: int) -> list[Any]:
    """One group of the depth for 16 columns: a vector for each word of an operand of `element` that it spans."""
    if group == 1:
        return [emit_load(builder, panel, I64(LANES * vector))]
    if panel.element == FLOAT8:
        return [emit_bfloat16s(builder, *(emit_load(builder, panel, I64(LANES * (2 * vector + i))) for i in (0, 1)))]
    words = _words_at(builder, panel.value, LANES * vector)
    if element != FLOAT32:
        return [words]
    return [builder.bitcast(x, FLOATS) for x in (builder.shl(words, INTS(16)), builder.and_(words, INTS(-0x10000)))]


class _Tile(NamedTuple):
    left: Pointer
    strides: tuple[int, int]
    """Of the left operand's words, from row to row and along the depth. Being constants, they cost no registers."""
    panel: Pointer
    group: int
    panel_step: ir.Value
    """Elements from one group of the depth to the next."""
    upcoming: ir.Value | None
    upcoming_step: ir.Value
    """The bytes by which each step moves on in what is prefetched."""


def _emit_steps(builder: ir.IRBuilder, tile: _Tile, first: int, sums: list[list[Any]], start: Any, stop: Any) -> None:
    """Add some groups of the depth to `sums[row][vector]`, which are stack slots for the columns from `first`."""
    element, (row_stride, word_stride) = tile.left.element, tile.strides
    words_per_step = tile.group * element.bitwidth // 32
    # So few rows are the only ones, and weights that are read once should not evict everything else.
    locality = 0 if 2 * len(sums) < _most_rows(element) else 2
    with cgutils.for_range(builder, stop, start) as step:
        # Or LLVM would unroll the loop, which only makes it slower to enter and to compile.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        offset = builder.add(builder.mul(step.index, tile.panel_step), I64(first * tile.group))
        panel = Pointer(builder.gep(tile.panel.value, [offset]), tile.panel.element)
        words = builder.bitcast(tile.left.value, I32.as_pointer())
        words = builder.gep(words, [builder.mul(step.index, I64(words_per_step * word_stride))])
        if tile.upcoming is not None and first == 0:
            line = builder.gep(builder.bitcast(tile.upcoming, _BYTE), [builder.mul(step.index, tile.upcoming_step)])
            for byte in range(0, PANEL * tile.group * panel.element.bitwidth // 8, 64):
                emit_prefetch(builder, builder.gep(line, [I64(byte)]), locality=locality)
        vectors = [_emit_columns(builder, element, panel, tile.group, each) for each in range(len(sums[0]))]
        for index, columns in enumerate(zip(*vectors, strict=True)):
            for row, own_sums in enumerate(sums):
                word = spread(builder, builder.load(builder.gep(words, [I64(row * row_stride + index * word_stride)])))
                for total, column in zip(own_sums, columns, strict=True):
                    builder.store(_emit_product(builder, element, builder.load(total), column, word), total)


def _emit_store(builder: ir.IRBuilder, out: Pointer, index: int, x: ir.Value) -> None:
    builder.store(x, builder.bitcast(builder.gep(out.value, [I64(index)]), FLOATS.as_pointer()), align=4)


def _emit_block_word(builder: ir.IRBuilder, words: ir.Value, index: int, block: ir.Value) -> ir.Value:
    """The scale or the offset of a block of int8, in every lane."""
    place = builder.gep(builder.bitcast(words, I32.as_pointer()), [builder.add(block, I64(index))])
    return spread(builder, builder.load(place))


def _emit_scaled(builder: ir.IRBuilder, total: Any, sums: Any, factors: Any, row_scale: Any) -> ir.Value:
    """The total, plus one block's sums."""
    if sums.type == INTS:  # as float32 they are `SUM_BIAS` too large, and its product with a bfloat16 is exact
        x = _emit_product(builder, FLOAT32, builder.fmul(factors, FLOATS(-SUM_BIAS)), factors, sums)
    else:
        x = builder.fmul(sums, factors)
    return _emit_product(builder, FLOAT32, total, x, row_scale)


@instruction()
def add_block(
    builder: ir.IRBuilder, sums: Pointer, words: Pointer, block: ir.Value, scales: Pointer, out: Pointer
) -> None:
    """For a multiplier that leaves them in memory: add one row's int32 sums over one block to `out`."""
    offset, row_scale = (_emit_block_word(builder, words.value, each, block) for each in (BLOCK_OFFSETS, BLOCK_SCALES))
    for lane in range(0, PANEL, LANES):
        factors = emit_load(builder, scales, builder.add(builder.mul(block, I64(PANEL)), I64(lane)))
        own = builder.add(_words_at(builder, sums.value, lane), offset)
        _emit_store(
            builder, out, lane, _emit_scaled(builder, emit_load(builder, out, I64(lane)), own, factors, row_scale)
        )


def _emit_blocks(
    builder: ir.IRBuilder, tile: _Tile, first: int, totals: list[list[Any]], groups: ir.Value, scales: Pointer,
    block_groups: ir.Value,
) -> None:  # fmt: skip
    integers, words = tile.left.element == INT8, tile.left.value
    block_groups = I64(BYTE_BLOCK // tile.group) if integers else block_groups
    with cgutils.for_range_slice(builder, I64(0), groups, block_groups) as (start, block):
        sums = []
        for row, own in enumerate(totals):
            zero = _emit_block_word(builder, words, row * PITCH + BLOCK_OFFSETS, block) if integers else FLOATS(0.0)
            sums.append([cgutils.alloca_once_value(builder, zero) for _ in own])
        stop = builder.add(start, block_groups)
        if not integers:  # their depth is whole blocks
            stop = builder.select(builder.icmp_signed("<", stop, groups), stop, groups)
        _emit_steps(builder, tile, first, sums, start, stop)
        own_scales = Pointer(builder.gep(scales.value, [builder.mul(block, I64(PANEL))]), scales.element)
        emit_prefetch(builder, builder.gep(own_scales.value, [I64(_PREFETCH_BLOCKS * PANEL)]))
        factors = [emit_load(builder, own_scales, I64(first + LANES * each)) for each in range(len(sums[0]))]
        for row, own in enumerate(totals):
            row_scale = FLOATS(FLOAT8_UNIT if tile.panel.element == FLOAT8 else 1.0)
            if integers:
                row_scale = _emit_block_word(builder, words, row * PITCH + BLOCK_SCALES, block)
            for total, part, factor in zip(own, sums[row], factors, strict=True):
                builder.store(_emit_scaled(builder, builder.load(total), builder.load(part), factor, row_scale), total)


def _most_rows(left: types.Type) -> int:
    """With int8, a block's sums and the totals both need registers."""
    return _TILE_ROWS // 2 if left == INT8 else _TILE_ROWS


@instruction(types.int64)
def _tile_rows(builder: ir.IRBuilder, left: Pointer) -> ir.Value:
    return I64(_most_rows(left.element))


def _emit_tile(
    builder: ir.IRBuilder, tile: _Tile, rows: ir.Value, out: Pointer, groups: ir.Value, add: ir.Value, *scaling: Any
) -> None:
    """Code for each count of rows, so that all the sums have registers."""
    for count in range(1, _most_rows(tile.left.element) + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(count))):
            vectors = 2 if 2 * count * (1 + (tile.left.element == INT8)) <= _ACCUMULATORS else 1
            for first in range(0, PANEL, vectors * LANES):
                sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in range(vectors)] for _ in range(count)]
                cells = [
                    (sums[row][i], row * PANEL + first + i * LANES) for row in range(count) for i in range(vectors)
                ]
                with builder.if_then(add):
                    for total, place in cells:
                        builder.store(emit_load(builder, out, I64(place)), total)
                if scaling:
                    _emit_blocks(builder, tile, first, sums, groups, *scaling)
                else:
                    _emit_steps(builder, tile, first, sums, I64(0), groups)
                for total, place in cells:
                    _emit_store(builder, out, place, builder.load(total))


def _scale_element(panel: types.Type) -> types.Type:
    return BFLOAT16 if panel == INT8 else FLOAT32


@instruction(lambda address, panel: types.CPointer(_scale_element(panel.dtype)))
def scales_at(builder: ir.IRBuilder, address: ir.Value, panel: Pointer) -> ir.Value:
    return builder.inttoptr(address, (ir.IntType(16) if panel.element == INT8 else ir.FloatType()).as_pointer())


@instruction(types.int64)
def group_of(builder: ir.IRBuilder, panel: Pointer, like: Pointer) -> ir.Value:
    return I64(panel_group(like.element, panel.element))


@instruction()
def _panel_tile(
    builder: ir.IRBuilder, rows: ir.Value, left: Pointer, panel: Pointer, out: Pointer, groups: ir.Value, add: ir.Value,
    upcoming: Pointer, upcoming_step: ir.Value, scales: Pointer, block_groups: ir.Value,
) -> None:  # fmt: skip
    group = panel_group(left.element, panel.element)
    tile = _Tile(left, (PITCH, 1), panel, group, I64(PANEL * group), upcoming.value, upcoming_step)
    _emit_tile(builder, tile, rows, out, groups, add, *(scales, block_groups) * (panel.element.bitwidth == 8))


@instruction()
def _transposed_tile(
    builder: ir.IRBuilder, rows: ir.Value, left: Pointer, panel: Pointer, out: Pointer, groups: ir.Value
) -> None:
    group = panel_group(left.element, panel.element)
    _emit_tile(
        builder,
        _Tile(left, (1, PITCH), panel, group, I64(PANEL * group), None, I64(0)),
        rows,
        out,
        groups,
        cgutils.true_bit,
    )


@instruction()
def _strided_tile(
    builder: ir.IRBuilder, rows: ir.Value, left: Pointer, right: Pointer, stride: ir.Value, out: Pointer,
    depth: ir.Value, upcoming: Pointer,
) -> None:  # fmt: skip
    stride_bytes = builder.mul(stride, I64(right.element.bitwidth // 8))
    _emit_tile(
        builder,
        _Tile(left, (PITCH, 1), right, 1, stride, upcoming.value, stride_bytes),
        rows,
        out,
        depth,
        cgutils.true_bit,
    )


@outlined
def multiply(
    words: Address, rows: int, panel: Address, depth: int, out: Address, add: bool, like: Address, scales: int = 0,
    block: int = 0,
) -> None:  # fmt: skip
    """out[row, 32] (+)= sum over k of words[row, k] * panel[k, 32]. Meanwhile, what follows the panel is fetched.

    A panel of 8-bit numbers has 32 `scales` for each `block` of its depth.
    """
    group, tiles = group_of(panel, like), -(-rows // _tile_rows(operand_for(words, like, panel)))
    upcoming_step, share = PANEL * group * bytes_of(panel) // tiles, depth * PANEL // tiles
    # One tile reads the panel at the speed of memory. Several each fetch their share of the next stretch.
    upcoming = ahead(panel, _PREFETCH_BYTES // bytes_of(panel) if tiles == 1 else depth * PANEL)
    for tile in range(tiles):
        first, stop = rows * tile // tiles, rows * (tile + 1) // tiles
        _panel_tile(
            stop - first, operand_for(ahead(words, first * PITCH), like, panel), panel, ahead(out, first * PANEL),
            depth // group, add, ahead(upcoming, tile * share), upcoming_step, scales_at(scales, panel), block // group,
        )  # fmt: skip


@inlined
def multiply_transposed(
    words: Address, rows: int, panel: Address, depth: int, out: Address, spare: Address, like: Address
) -> None:
    """out[row, 32] += sum over k of words[k, row] * panel[k, 32]. `spare` has room for 32 rows of an operand."""
    tiles = -(-rows // _TILE_ROWS)
    for tile in range(tiles):
        first, stop = rows * tile // tiles, rows * (tile + 1) // tiles
        left = as_operand(ahead(words, first), like)
        _transposed_tile(stop - first, left, panel, ahead(out, first * PANEL), depth // per_word(like))


@outlined
def _one_strided_tile(
    floats: Address, rows: int, right: Address, stride: int, depth: int, out: Address, upcoming: Address
) -> None:
    """Apart from any loop, before which LLVM would set up the addresses of every count of rows."""
    _strided_tile(rows, floats, right, stride, out, depth, upcoming)


@inlined
def multiply_strided(
    floats: Address, rows: int, right: Address, stride: int, depth: int, out: Address, upcoming: Address
) -> None:
    """out[row, 32] += sum over k of floats[row, k] * right[k * stride + 32]. The same of `upcoming` is fetched."""
    for first in range(0, rows, _TILE_ROWS):
        left, count = ahead(floats, first * PITCH), min(_TILE_ROWS, rows - first)
        _one_strided_tile(left, count, right, stride, depth, ahead(out, first * PANEL), upcoming)


@instruction(VECTOR)
def dots(builder: ir.IRBuilder, left: Pointer, rows: Pointer, stride: ir.Value, depth: ir.Value) -> ir.Value:
    """Lane i is the dot product of one row of an operand with the i-th of 16 rows. `depth` fills whole vectors."""
    paired = left.element == BFLOAT16

    def vector(pointer: Pointer, index: ir.Value) -> ir.Value:
        if paired:
            return _words_at(builder, builder.gep(pointer.value, [index]))
        return emit_load(builder, pointer, index)

    sums, at_once = [cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in range(LANES)], _ACCUMULATORS * 2 // 3
    for first in range(0, LANES, at_once):
        with cgutils.for_range_slice(builder, I64(0), depth, I64(LANES * (1 + paired))) as (index, _):
            word = vector(left, index)
            for row in range(first, first + at_once):
                column = vector(rows, builder.add(index, builder.mul(stride, I64(row))))
                builder.store(_emit_product(builder, left.element, builder.load(sums[row]), column, word), sums[row])
    return emit_row_sums(builder, list(map(builder.load, sums)))
