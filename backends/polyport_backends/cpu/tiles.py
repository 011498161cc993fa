"""The one matrix kernel, which serves linear layers and attention: a few rows times a panel of 32 columns.

The left operand is in 32-bit words. Where the CPU has bfloat16 dot products and the model is bfloat16, a word is
a pair of neighbours along the depth. Otherwise it is one float32.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor
from torch.nn import functional

from polyport.weights import Shape, WeightLayout
from polyport_backends.cpu.vectors import (
    BFLOAT16,
    FEATURES,
    FLOAT32,
    FLOATS,
    INTS,
    LANES,
    Address,
    ahead,
    copy,
    emit_load,
    emit_prefetch,
    load_until,
    spread,
    store,
)
from polyport_platforms.cpu.arena import Arena, mapped
from polyport_platforms.cpu.native import I32, I64, Pointer, call_external, inlined, instruction, outlined

PANEL = 2 * LANES
PITCH = 400
"""Words from one row of a left operand to the next. An odd count of cache lines spreads rows over the cache."""
MOST_WORDS = 384
HAS_PAIR_PRODUCTS = "+avx512bf16" in FEATURES
_ACCUMULATORS = 24 if "+avx512f" in FEATURES else 6
"""Vectors that fit in the registers beside the operands."""
TILE_ROWS = min(_ACCUMULATORS, 12)
_PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class Panels(WeightLayout):
    """[panel, depth / group, 32 rows of the weight, group], padded with zeros. bfloat16 is grouped in pairs."""

    arena: Arena = field(compare=False, repr=False)

    def staging(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.from_numpy(mapped(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    def pack(self, dense: Tensor) -> Tensor:
        group = 2 if dense.dtype == torch.bfloat16 else 1
        padding = (0, -dense.shape[1] % group, 0, -dense.shape[0] % PANEL)
        padded = functional.pad(dense, padding) if any(padding) else dense
        words = padded.view(torch.int32) if group == 2 else padded
        panels = words.unflatten(0, (-1, PANEL)).transpose(1, 2)
        return self.arena.empty(panels.shape, panels.dtype).copy_(panels).unsqueeze(3).view(dense.dtype)

    def unpack(self, packed: Tensor, shape: Shape) -> Tensor:
        return packed.transpose(1, 2).flatten(2).flatten(0, 1)[: shape[0], : shape[1]]

    def rows(self, packed: Tensor, shape: Shape, indices: Tensor) -> Tensor:
        return packed[indices // PANEL, :, indices % PANEL].flatten(1)[:, : shape[1]].contiguous()


def _operand_type(like: Any) -> Any:
    return types.CPointer(BFLOAT16 if HAS_PAIR_PRODUCTS and like.dtype == BFLOAT16 else FLOAT32)


@instruction(lambda words, like: _operand_type(like))
def as_operand(builder: ir.IRBuilder, words: Pointer, like: Pointer) -> ir.Value:
    """The words, as a pointer to the elements that they hold."""
    paired = HAS_PAIR_PRODUCTS and like.element == BFLOAT16
    return builder.bitcast(words.value, like.value.type) if paired else words.value


@instruction(lambda source: types.CPointer(FLOAT32) if _operand_type(source) == source else source)
def as_words(builder: ir.IRBuilder, source: Pointer) -> ir.Value:
    """A pointer from which `load` gives an operand's words."""
    paired = HAS_PAIR_PRODUCTS and source.element == BFLOAT16
    return builder.bitcast(source.value, ir.FloatType().as_pointer()) if paired else source.value


@instruction(types.int64)
def group_of(builder: ir.IRBuilder, pointer: Pointer) -> ir.Value:
    """How many neighbours along the depth lie together, in an operand or a panel of this type."""
    return I64(2 if pointer.element == BFLOAT16 else 1)


@inlined
def copy_to_operand(source: Address, count: int, words: Address) -> None:
    """Padded with zeros to whole vectors."""
    target, whole = as_operand(words, source), count - count % LANES
    for index in range(0, whole, LANES):
        copy(source, target, index)
    if whole < count:
        store(target, whole, load_until(source, whole, count))


class _Bfloat16Type(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat16Type)

    def __hash__(self) -> int:
        return hash(_Bfloat16Type)


_PAIRS = ir.VectorType(_Bfloat16Type(), 2 * LANES)


def _emit_step(builder: ir.IRBuilder, left: Pointer, panel: Pointer, words: list[Any], sums: list[list[Any]]) -> None:
    """Add one group of the depth. `words[row][i]` points to that row's i-th word, and `sums` are stack slots."""
    vectors = range(len(sums[0]))
    if panel.element == BFLOAT16:
        pair_words = Pointer(builder.bitcast(panel.value, ir.FloatType().as_pointer()), FLOAT32)
        pairs = [builder.bitcast(emit_load(builder, pair_words, I64(LANES * each)), INTS) for each in vectors]
        if left.element == BFLOAT16:
            rights = [[builder.bitcast(each, _PAIRS) for each in pairs]]
        else:
            halves = (
                [builder.shl(each, INTS(16)) for each in pairs],
                [builder.and_(each, INTS(-0x10000)) for each in pairs],
            )
            rights = [[builder.bitcast(each, FLOATS) for each in half] for half in halves]
    else:
        rights = [[emit_load(builder, panel, I64(LANES * each)) for each in vectors]]
    for index, columns in enumerate(rights):
        for own_words, own_sums in zip(words, sums, strict=True):
            word = builder.bitcast(spread(builder, builder.load(own_words[index])), columns[0].type)
            for total, column in zip(own_sums, columns, strict=True):
                if left.element == BFLOAT16:
                    value = call_external(
                        builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, builder.load(total), column, word
                    )
                else:
                    value = call_external(builder, "llvm.fmuladd.v16f32", FLOATS, column, word, builder.load(total))
                builder.store(value, total)


def _emit_tile(
    builder: ir.IRBuilder, rows: int, strides: tuple[int, int], left: Pointer, panel: Pointer, out: Pointer,
    groups: ir.Value, add: ir.Value, upcoming: ir.Value, upcoming_step: ir.Value,
) -> None:  # fmt: skip
    group = 2 if panel.element == BFLOAT16 else 1
    words_per_step = 1 if left.element == BFLOAT16 else group
    step_bytes = PANEL * group * panel.element.bitwidth // 8
    words = builder.bitcast(left.value, I32.as_pointer())
    # So few rows are the only ones, and weights that are read once should not evict everything else.
    locality = 0 if 2 * rows < TILE_ROWS else 2
    vectors = 2 if 2 * rows <= _ACCUMULATORS else 1
    for first in range(0, PANEL, vectors * LANES):
        places = [[I64(row * PANEL + first + each * LANES) for each in range(vectors)] for row in range(rows)]
        sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in own] for own in places]
        cells = [cell for own in zip(sums, places, strict=True) for cell in zip(*own, strict=True)]
        with builder.if_then(add):
            for total, place in cells:
                builder.store(emit_load(builder, out, place), total)
        with cgutils.for_range(builder, groups) as loop:
            own_words = builder.gep(words, [builder.mul(loop.index, I64(words_per_step * strides[1]))])
            own_panel = builder.gep(
                panel.value, [builder.add(builder.mul(loop.index, I64(PANEL * group)), I64(first * group))]
            )
            if strides[1] == 1 and first == 0:
                line = builder.gep(upcoming, [builder.mul(loop.index, upcoming_step)])
                for offset in range(0, step_bytes, 64):
                    emit_prefetch(builder, builder.gep(line, [I64(offset)]), locality=locality)
            each_word = [
                [builder.gep(own_words, [I64(row * strides[0] + each * strides[1])]) for each in range(words_per_step)]
                for row in range(rows)
            ]
            _emit_step(builder, left, Pointer(own_panel, panel.element), each_word, sums)
        for total, place in cells:
            builder.store(
                builder.load(total), builder.bitcast(builder.gep(out.value, [place]), FLOATS.as_pointer()), align=4
            )


def _tile_instruction(strides: tuple[int, int]) -> Any:
    """`strides` go from row to row and along the depth. Being constants, they cost no registers."""

    @instruction()
    def tile(
        builder: ir.IRBuilder, rows: ir.Value, left: Pointer, panel: Pointer, out: Pointer, groups: ir.Value,
        add: ir.Value, upcoming: Pointer, upcoming_step: ir.Value,
    ) -> None:  # fmt: skip
        upcoming_bytes = builder.bitcast(upcoming.value, ir.IntType(8).as_pointer())
        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, I64(count))):
                _emit_tile(builder, count, strides, left, panel, out, groups, add, upcoming_bytes, upcoming_step)

    return tile


_tile, _transposed_tile = _tile_instruction((PITCH, 1)), _tile_instruction((1, PITCH))


@instruction(types.int64)
def _bytes_of(builder: ir.IRBuilder, pointer: Pointer) -> ir.Value:
    return I64(pointer.element.bitwidth // 8)


@outlined
def multiply(words: Address, rows: int, panel: Address, depth: int, out: Address, add: bool, like: Address) -> None:
    """out[row, 32] (+)= sum over k of words[row, k] * panel[k, 32]. Meanwhile, what follows the panel is fetched."""
    group, tiles = group_of(panel), -(-rows // TILE_ROWS)
    step_bytes = PANEL * group * _bytes_of(panel)
    for tile in range(tiles):
        # One tile reads the panel at the speed of memory. Several each fetch their share of the next stretch.
        upcoming = ahead(
            panel, _PREFETCH_BYTES // _bytes_of(panel) if tiles == 1 else depth * PANEL * (tiles + tile) // tiles
        )
        first, stop = rows * tile // tiles, rows * (tile + 1) // tiles
        left = as_operand(ahead(words, first * PITCH), like)
        _tile(stop - first, left, panel, ahead(out, first * PANEL), depth // group, add, upcoming, step_bytes // tiles)


@inlined
def multiply_transposed(words: Address, rows: int, panel: Address, depth: int, out: Address, like: Address) -> None:
    """out[row, 32] += sum over k of words[k, row] * panel[k, 32]."""
    for first in range(0, rows, TILE_ROWS):
        left, count = as_operand(ahead(words, first), like), min(TILE_ROWS, rows - first)
        _transposed_tile(count, left, panel, ahead(out, first * PANEL), depth // group_of(panel), True, panel, 0)
