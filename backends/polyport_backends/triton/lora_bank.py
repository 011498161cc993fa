"""Finding an adapter's matrices in the pool."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport import adapters
from polyport.adapters import Bank
from polyport.ops import GatedActivation, LowRank
from polyport_backends.triton.launch import ceil_div, power_of_two
from polyport_backends.triton.ragged import find_tile, tile_count

_ALIGNMENT = tl.constexpr(adapters.ALIGNMENT)


@dataclass(frozen=True)
class Adapted:
    depth: int
    width: int
    parts: int
    padded_rank: int
    max_rank: int
    grain: int
    """Divides every part's width, which lets loads be wide."""

    @classmethod
    def of(cls, op: LowRank) -> "Adapted":
        parts = len(op.parts)
        return cls(
            op.in_features, op.out_features, parts, power_of_two(op.max_rank + 2), op.max_rank, math.gcd(16, *op.parts)
        )

    def column_tiles(self, size: int, gate: GatedActivation | None) -> int:
        """For `find_columns`. With a gate, a tile of the first part brings its partner in the second."""
        return ceil_div(gate.width, size) if gate else tile_count(self.width, self.parts, size)


def fusion_objections(op: LowRank, gate: GatedActivation | None) -> Iterator[str]:
    if gate and op.parts != (gate.width, gate.width):
        yield "fuses an activation only if gate and up are its two parts"


def bounds_of(op: LowRank, device: torch.device) -> Tensor:
    return torch.tensor(op.bounds, dtype=torch.int32, device=device)


def bank_arguments(bank: Bank) -> tuple[Tensor, Tensor, int]:
    return bank.pool, bank.table, bank.table.stride(0)


@triton.jit
def read_entry(POOL: tl.tensor, TABLE: tl.tensor, slot_stride: tl.tensor, slot: tl.tensor, part: tl.tensor) -> tl.tuple:
    """A, B, the rank, and whether a gain and a shift follow B. Slot -1 has rank 0."""
    entry, real = TABLE + slot * slot_stride + part * 4, slot + 0 * part >= 0
    a, b = tl.load(entry, real, 0) // _ALIGNMENT * _ALIGNMENT, tl.load(entry + 1, real, 0) // _ALIGNMENT * _ALIGNMENT
    return POOL + a, POOL + b, tl.load(entry + 2, real, 0).to(tl.int32), tl.load(entry + 3, real, 0).to(tl.int32)


@triton.jit
def find_columns(BOUNDS: tl.tensor, tile: tl.tensor, BLOCK: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """A tile's part, that part's first column and width, and the tile's first column within it."""
    part, start, width, first = find_tile(BOUNDS, L.parts, tile, BLOCK)
    return part, start // L.grain * L.grain, width // L.grain * L.grain, first


@triton.jit
def load_affine(B: tl.tensor, width: tl.tensor, rank: tl.tensor, affine: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """The gain and the shift of each column."""
    wanted = tl.where(inside, affine, 0) > 0
    return tl.load(B + rank * width, wanted, 0.0).to(tl.float32), tl.load(B + (rank + 1) * width, wanted, 0.0).to(
        tl.float32
    )


@triton.jit
def load_expansion(
    POOL: tl.tensor, TABLE: tl.tensor, slot_stride: tl.tensor, SLOTS: tl.tensor, BOUNDS: tl.tensor,
    columns: tl.tensor, L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For one row: B as [columns, padded_rank], with any gain and shift; its ranks; each column's rank and part."""
    columns, ranks = columns[:, None], tl.arange(0, L.padded_rank)[None, :]
    part, first, stop = columns * 0, columns * 0, columns * 0 + tl.load(BOUNDS + 1)
    for each in tl.static_range(1, tl.constexpr(L.parts)):
        later = columns >= stop
        part, first, stop = (
            part + later,
            tl.where(later, stop, first),
            tl.where(later, tl.load(BOUNDS + each + 1), stop),
        )
    _, B, rank, affine = read_entry(POOL, TABLE, slot_stride, tl.load(SLOTS), part)
    return tl.load(B + ranks * (stop - first) + columns - first, ranks < rank + 2 * affine, 0.0), ranks, rank, part
