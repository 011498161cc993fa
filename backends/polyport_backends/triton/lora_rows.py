"""LoRA for a few rows, each of which gathers its own adapter's matrices. The base product adds the result."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport import adapters
from polyport.adapters import Bank
from polyport.ops import LowRank
from polyport_backends.triton.launch import await_inputs, let_next_start, power_of_two, prefetch
from polyport_backends.triton.ragged import find_tile

RANKS = tl.constexpr(16)
"""Taken at once. Loops run to each adapter's own rank."""
_ALIGNMENT = tl.constexpr(adapters.ALIGNMENT)


@dataclass(frozen=True)
class Adapted:
    depth: int
    width: int
    parts: int
    padded_parts: int
    max_rank: int
    grain: int
    """Divides every part's width, which lets loads be wide."""

    @classmethod
    def of(cls, op: LowRank) -> "Adapted":
        parts = len(op.parts)
        return cls(op.in_features, op.out_features, parts, power_of_two(parts), op.max_rank, math.gcd(16, *op.parts))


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


@triton.jit(do_not_specialize=["slot_stride"], do_not_specialize_on_alignment=["TABLE", "SLOTS"])
def shrink_rows(
    X: tl.tensor, GAIN: tl.tensor, POOL: tl.tensor, TABLE: tl.tensor, slot_stride: tl.tensor, SLOTS: tl.tensor,
    SMALL: tl.tensor, NORM: tl.constexpr, L: tl.constexpr, BLOCK: tl.constexpr, HOLDS_BACK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """x A', into [rows, parts, max_rank]. If it `HOLDS_BACK` later kernels, they may read x as soon as they start."""
    if not HOLDS_BACK:
        let_next_start(EARLY)
    part, row, columns = tl.program_id(1), tl.program_id(2), tl.arange(0, BLOCK)
    A, _, rank, _ = read_entry(POOL, TABLE, slot_stride, tl.load(SLOTS + row), part)
    if tl.program_id(0) < rank:
        for start in tl.static_range(0, tl.constexpr(L.depth), 64 * 128):
            prefetch(A + tl.program_id(0) * L.depth + tl.minimum(start + tl.arange(0, 128) * 64, L.depth - 1), EARLY)
    await_inputs(EARLY)
    if HOLDS_BACK:
        let_next_start(EARLY)
    for index in range(tl.program_id(0), rank, RANKS):
        sums, squares = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.float32)
        for start in tl.static_range(0, tl.constexpr(L.depth), BLOCK):
            at = start + columns
            x = tl.load(X + row * L.depth + at, at < L.depth, 0.0).to(tl.float32)
            if NORM is not None:
                squares += x * x
                x *= tl.load(GAIN + at, at < L.depth, 0.0).to(tl.float32) + NORM.offset
            sums += x * tl.load(A + index * L.depth + at, at < L.depth, 0.0, eviction_policy="evict_first").to(
                tl.float32
            )
        total = tl.sum(sums)
        if NORM is not None:
            total *= tl.rsqrt(tl.sum(squares) / L.depth + NORM.eps)
        tl.store(SMALL + (row * L.parts + part) * L.max_rank + index, total)


@triton.jit
def load_ranks(B: tl.tensor, width: tl.tensor, rank: tl.tensor, first: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """[RANKS, columns], where B points to each column. Its width and rank may differ by column."""
    ranks = first + tl.arange(0, RANKS)[:, None]
    return tl.load(B[None, :] + ranks * width, inside[None, :] & (ranks < rank), 0.0)


@triton.jit
def load_affine(B: tl.tensor, width: tl.tensor, rank: tl.tensor, affine: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """The gain and the shift of each column."""
    wanted = tl.where(inside, affine, 0) > 0
    return tl.load(B + rank * width, wanted, 0.0).to(tl.float32), tl.load(B + (rank + 1) * width, wanted, 0.0).to(
        tl.float32
    )


@triton.jit
def expand(
    SMALL: tl.tensor,
    loaded: tl.tensor,
    B: tl.tensor,
    width: tl.tensor,
    rank: tl.tensor,
    most: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """One row's product with B, whose first ranks are already `loaded`."""
    ranks = tl.arange(0, RANKS)[:, None]
    sums = tl.sum(loaded.to(tl.float32) * tl.load(SMALL + ranks, ranks < rank, 0.0), 0)
    for first in range(RANKS, most, RANKS):
        small = tl.load(SMALL + first + ranks, first + ranks < rank, 0.0)
        sums += tl.sum(load_ranks(B, width, rank, first, inside).to(tl.float32) * small, 0)
    return sums


@triton.jit(do_not_specialize=["slot_stride"], do_not_specialize_on_alignment=["TABLE", "SLOTS"])
def expand_rows(
    SMALL: tl.tensor, POOL: tl.tensor, TABLE: tl.tensor, slot_stride: tl.tensor, SLOTS: tl.tensor, BOUNDS: tl.tensor,
    TERMS: tl.tensor, L: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Into [rows, 2, width]: what is added to the base product, then its gain."""
    let_next_start(EARLY)
    row = tl.program_id(1)
    part, start, width, first = find_columns(BOUNDS, tl.program_id(0), BLOCK, L)
    columns = first + tl.arange(0, BLOCK)
    inside = columns < width
    _, B, rank, affine = read_entry(POOL, TABLE, slot_stride, tl.load(SLOTS + row), part)
    loaded = load_ranks(B + columns, width, rank, 0, inside)
    gain, shift = load_affine(B + columns, width, rank, affine, inside)
    await_inputs(EARLY)
    sums = expand(SMALL + (row * L.parts + part) * L.max_rank, loaded, B + columns, width, rank, rank, inside)
    tl.store(TERMS + 2 * row * L.width + start + columns, sums + shift, inside)
    tl.store(TERMS + (2 * row + 1) * L.width + start + columns, gain, inside)
