"""The products of `polyport_backends.cpu.tiles`, on AMX. Its operands and panels already have the layout of tiles.

A tile is 16 rows of 64 bytes. Tiles 0 to 3 hold a 32 by 32 block of sums, 4 and 5 the left operand, and 6 and 7 the
panel. Rows are taken 16 at a time, so up to 15 rows past the last are read and written, to no effect.

With int8, a product covers one block of the depth: 16 rows of 32 bytes by 8 rows of 64. Its sums are then stored, and
scaled with vectors.
"""

import struct

from llvmlite import ir
from numba import types
from numba.core import cgutils

from polyport_backends.cpu import tiles as vector_tiles
from polyport_backends.cpu.operands import BYTE_BLOCK, PITCH
from polyport_backends.cpu.panels import PANEL
from polyport_backends.cpu.tiles import add_block, scales_at
from polyport_backends.cpu.vectors import INT8, LANES, Address, ahead, bytes_of, retyped, store, transpose
from polyport_platforms.cpu.native import I64, Pointer, call_external, emit_prefetch, inlined, instruction, outlined

BLOCK = 2 * LANES
"""The rows of a block of sums, and the depth of one product."""
_I8 = ir.IntType(8)


def _configuration(depth_bytes: int) -> bytes:
    """Palette 1, then each tile's bytes per row, then its rows."""
    widths, heights = [64] * 4 + [depth_bytes] * 2 + [64] * 2, [16] * 6 + [depth_bytes // 4] * 2
    return struct.pack("B15x8H16x8B8x", 1, *widths, *heights)


def emit(builder: ir.IRBuilder, name: str, *operands: int | ir.Value) -> None:
    """One AMX instruction, by LLVM's name for it. Integers are tile numbers."""
    values = (_I8(each) if isinstance(each, int) else each for each in operands)
    call_external(builder, f"llvm.x86.{name}", ir.VoidType(), *values)


def _byte(builder: ir.IRBuilder, pointer: ir.Value, offset: int | ir.Value = 0) -> ir.Value:
    return builder.gep(builder.bitcast(pointer, _I8.as_pointer()), [I64(offset) if isinstance(offset, int) else offset])


@instruction()
def _configure(builder: ir.IRBuilder, panel: Pointer) -> None:
    configuration = cgutils.make_bytearray(_configuration(BLOCK * panel.element.bitwidth // 8))
    emit(builder, "ldtilecfg", _byte(builder, cgutils.alloca_once_value(builder, configuration)))


@instruction()
def _release(builder: ir.IRBuilder) -> None:
    emit(builder, "tilerelease")


@instruction()
def _block(
    builder: ir.IRBuilder, rows: ir.Value, words: Pointer, panel: Pointer, steps: ir.Value, out: Pointer,
    add: ir.Value, upcoming: Pointer, upcoming_lines: ir.Value,
) -> None:  # fmt: skip
    """Each step also prefetches so many lines of `upcoming`. With int8, only the operand is signed."""
    depth_bytes = BLOCK * panel.element.bitwidth // 8
    product = "tdpbsud" if panel.element == INT8 else "tdpbf16ps"
    for halves, condition in ((1, "<="), (2, ">")):
        with builder.if_then(builder.icmp_signed(condition, rows, I64(LANES))):
            sums = [_byte(builder, out.value, 4 * LANES * (tile // 2 * PANEL + tile % 2)) for tile in range(2 * halves)]
            with builder.if_else(add) as (adding, starting):
                with adding:
                    for tile, place in enumerate(sums):
                        emit(builder, "tileloadd64", tile, place, I64(4 * PANEL))
                with starting:
                    for tile in range(len(sums)):
                        emit(builder, "tilezero", tile)
            with cgutils.for_range(builder, steps) as step:
                left = _byte(builder, words.value, builder.mul(step.index, I64(depth_bytes)))
                right = _byte(builder, panel.value, builder.mul(step.index, I64(depth_bytes * PANEL)))
                for side in range(2):
                    emit(builder, "tileloadd64", 6 + side, _byte(builder, right, 64 * side), I64(4 * PANEL))
                for half in range(halves):
                    emit(
                        builder, "tileloadd64", 4 + half, _byte(builder, left, 4 * PITCH * LANES * half), I64(4 * PITCH)
                    )
                    for side in range(2):
                        emit(builder, product, 2 * half + side, 4 + half, 6 + side)
                with cgutils.for_range(builder, upcoming_lines) as line:
                    index = builder.add(builder.mul(step.index, upcoming_lines), line.index)
                    emit_prefetch(builder, _byte(builder, upcoming.value, builder.mul(index, I64(64))), locality=2)
            for tile, place in enumerate(sums):
                emit(builder, "tilestored64", tile, place, I64(4 * PANEL))


@inlined
def _whole_steps(words: Address, rows: int, panel: Address, steps: int, out: Address, add: bool, fetch: bool) -> None:
    blocks = -(-rows // BLOCK)
    lines = -(-BLOCK * PANEL * 2 // 64 // blocks) if fetch else 0
    # One block reads the panel at the speed of memory. Several each fetch their share of the next stretch.
    lead = steps * BLOCK * PANEL if blocks > 1 else 4 * BLOCK * PANEL
    _configure(panel)
    for block in range(blocks):
        first, upcoming = block * BLOCK, ahead(panel, lead + block * steps * lines * 32)
        _block(rows - first, ahead(words, first * PITCH), panel, steps, ahead(out, first * PANEL), add, upcoming, lines)
    _release()


@instruction(types.CPointer(types.float32))
def _two_blocks_of_sums(builder: ir.IRBuilder) -> ir.Value:
    with builder.goto_entry_block():
        sums = builder.alloca(ir.FloatType(), 2 * BLOCK * PANEL)
    sums.align = 64
    return sums


@inlined
def _multiply_bytes(
    words: Address, rows: int, panel: Address, steps: int, out: Address, add: bool, scales: int
) -> None:
    """The tiles work on one block of the depth while the vectors scale the one before."""
    blocks, sums = -(-rows // BLOCK), _two_blocks_of_sums()
    lines = -(-BYTE_BLOCK * PANEL // 64 // blocks)
    for index in range(0, 0 if add else rows * PANEL, LANES):
        store(out, index, 0.0)
    _configure(panel)
    for block in range(blocks):
        first, count = block * BLOCK, min(BLOCK, rows - block * BLOCK)
        left, upcoming = ahead(words, first * PITCH), ahead(panel, steps * (BYTE_BLOCK * PANEL + block * lines * 64))
        for step in range(steps + 1):
            if step < steps:
                _block(
                    count, ahead(left, step * BYTE_BLOCK // 4), ahead(panel, step * BYTE_BLOCK * PANEL), 1,
                    ahead(sums, step % 2 * BLOCK * PANEL), False, ahead(upcoming, step * lines * 64), lines,
                )  # fmt: skip
            for row in range(count if step else 0):
                own = ahead(sums, (step - 1) % 2 * BLOCK * PANEL + row * PANEL)
                add_block(
                    own, ahead(left, row * PITCH), step - 1, scales_at(scales, panel), ahead(out, (first + row) * PANEL)
                )
    _release()


@outlined
def multiply(
    words: Address, rows: int, panel: Address, depth: int, out: Address, add: bool, like: Address, scales: int = 0,
    block: int = 0,
) -> None:  # fmt: skip
    if bytes_of(panel) == 1:
        _multiply_bytes(words, rows, panel, depth // BYTE_BLOCK, out, add, scales)
        return
    done = depth - depth % BLOCK
    if done:
        _whole_steps(words, rows, panel, done // BLOCK, out, add, depth > 8 * BLOCK)
    if done < depth:
        rest = retyped(ahead(panel, done * PANEL), like)
        vector_tiles.multiply(ahead(words, done // 2), rows, rest, depth - done, out, add or done > 0, like)


@inlined
def multiply_transposed(
    words: Address, rows: int, panel: Address, depth: int, out: Address, turned: Address, like: Address
) -> None:
    """Tiles want the depth along their rows, so the operand is turned, 32 channels at a time."""
    done = depth - depth % BLOCK
    for first in range(0, rows if done else 0, BLOCK):
        for channel in range(0, min(BLOCK, rows - first), LANES):
            for pair in range(0, done // 2, LANES):
                source = ahead(words, pair * PITCH + first + channel)
                transpose(source, PITCH, ahead(turned, channel * PITCH + pair), PITCH)
        _whole_steps(turned, min(BLOCK, rows - first), panel, done // BLOCK, ahead(out, first * PANEL), True, False)
    if done < depth:
        rest = ahead(panel, done * PANEL)
        vector_tiles.multiply_transposed(ahead(words, done // 2 * PITCH), rows, rest, depth - done, out, turned, like)
