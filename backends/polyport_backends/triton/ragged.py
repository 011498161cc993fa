"""Cutting a ragged batch into tiles that never cross a sequence, with no plan from the host."""

import triton
import triton.language as tl


def tile_count(items: int, sequences: int, size: int) -> int:
    """Some of them are empty."""
    return items // size + sequences


@triton.jit
def first_tile(first_item: tl.tensor, sequence: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return first_item // SIZE + sequence


@triton.jit
def find_tile(
    STARTS: tl.tensor, sequences: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr, PER_ROW: tl.constexpr = 1
) -> tl.tuple:
    """The tile's sequence, that sequence's first row and count of rows, and the tile's first item within it."""
    sequence = -1
    for first in range(0, sequences, 128):
        each = first + tl.arange(0, 128)
        firsts = first_tile(tl.load(STARTS + each, each < sequences, 0) * PER_ROW, each, SIZE)
        sequence += tl.sum(((each < sequences) & (firsts <= tile)).to(tl.int32))
    first_row = tl.load(STARTS + sequence)
    rows = tl.load(STARTS + sequence + 1) - first_row
    return sequence, first_row, rows, (tile - first_tile(first_row * PER_ROW, sequence, SIZE)) * SIZE
