"""LoRA for many rows. They are grouped by adapter, so each tile of rows is one product on the matrix units."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Add, GatedActivation, LowRank, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.triton.launch import TritonKernel, await_inputs, let_next_start
from polyport_backends.triton.lora_bank import (
    Adapted,
    bank_arguments,
    bounds_of,
    find_columns,
    fusion_objections,
    load_affine,
    read_entry,
)
from polyport_backends.triton.ragged import find_tile, tile_count
from polyport_backends.triton.rowwise import activate

_RANKS = tl.constexpr(16)
"""Taken at once. Loops run to each adapter's own rank."""


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    splits: int
    """Of the depth, so that a few tiles still fill the chip."""


@triton.jit
def _find_rows(ORDER: tl.tensor, STARTS: tl.tensor, slots: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """A tile's slot, its rows, which of them are real, and whether any is. Rows with no adapter are one more group."""
    group, start, count, first = find_tile(STARTS, slots + 1, tl.program_id(0), T.rows)
    places = first + tl.arange(0, T.rows)
    own = tl.load(ORDER + start + places, places < count, 0).to(tl.int64)
    return tl.where(group < slots, group, -1), own, places < count, first < count


@triton.jit(do_not_specialize=["slot_stride", "slots"], do_not_specialize_on_alignment=["TABLE", "ORDER", "STARTS"])
def _shrink(
    X: tl.tensor, SMALL: tl.tensor, POOL: tl.tensor, TABLE: tl.tensor, slot_stride: tl.tensor, ORDER: tl.tensor,
    STARTS: tl.tensor, slots: tl.tensor, L: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """x A', into [rows, parts, splits, max_rank]."""
    let_next_start(EARLY)
    part, split = tl.program_id(1), tl.program_id(2)
    slot, own, real, any_real = _find_rows(ORDER, STARTS, slots, T)
    A, _, rank, _ = read_entry(POOL, TABLE, slot_stride, slot, part)
    await_inputs(EARLY)
    for first in range(0, tl.where(any_real, rank, 0), _RANKS):
        ranks, sums = first + tl.arange(0, _RANKS)[None, :], tl.full((T.rows, _RANKS), 0, tl.float32)
        for start in range(split * T.columns, L.depth, T.splits * T.columns):
            depth = start + tl.arange(0, T.columns)
            x = tl.load(X + own[:, None] * L.depth + depth[None, :], real[:, None] & (depth < L.depth)[None, :], 0.0)
            a = tl.load(A + ranks * L.depth + depth[:, None], (ranks < rank) & (depth < L.depth)[:, None], 0.0)
            sums = tl.dot(x, a, sums, input_precision="ieee")
        at = ((own[:, None] * L.parts + part) * T.splits + split) * L.max_rank + ranks
        tl.store(SMALL + at, sums, real[:, None] & (ranks < rank))


@triton.jit
def _adapt(
    Y: tl.tensor, SMALL: tl.tensor, entry: tl.tuple, part: tl.tensor, width: tl.tensor, columns: tl.tensor,
    own: tl.tensor, real: tl.tensor, L: tl.constexpr, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of one part, where Y points to that part's first column."""
    _, B, rank, affine = entry
    inside = columns < width
    gain, shift = load_affine(B + columns, width, rank, affine, inside)
    y = tl.load(Y + own[:, None] * L.width + columns[None, :], real[:, None] & inside[None, :], 0.0).to(tl.float32)
    y += y * gain[None, :] + shift[None, :]
    for first in range(0, rank, _RANKS):
        ranks, small = first + tl.arange(0, _RANKS)[None, :], tl.full((T.rows, _RANKS), 0, tl.float32)
        for split in tl.static_range(tl.constexpr(T.splits)):
            at = ((own[:, None] * L.parts + part) * T.splits + split) * L.max_rank + ranks
            small += tl.load(SMALL + at, real[:, None] & (ranks < rank), 0.0)
        b_ranks = first + tl.arange(0, _RANKS)[:, None]
        b = tl.load(B + b_ranks * width + columns[None, :], (b_ranks < rank) & inside[None, :], 0.0)
        y = tl.dot(small.to(b.dtype), b, y, input_precision="ieee")
    return y


@triton.jit(do_not_specialize=["slot_stride", "slots"], do_not_specialize_on_alignment=["TABLE", "ORDER", "STARTS"])
def _expand(
    Y: tl.tensor, RESIDUAL: tl.tensor, OUT: tl.tensor, BOUNDS: tl.tensor, SMALL: tl.tensor, POOL: tl.tensor,
    TABLE: tl.tensor, slot_stride: tl.tensor, ORDER: tl.tensor, STARTS: tl.tensor, slots: tl.tensor,
    GATE: tl.constexpr, L: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    slot, own, real, any_real = _find_rows(ORDER, STARTS, slots, T)
    part, start, width, first = find_columns(BOUNDS, tl.program_id(1), T.columns, L)
    entry, columns = read_entry(POOL, TABLE, slot_stride, slot, part), first + tl.arange(0, T.columns)
    await_inputs(EARLY)
    if any_real & (first < width):
        y = _adapt(Y + start, SMALL, entry, part, width, columns, own, real, L, T)
        if GATE is not None:
            up = _adapt(
                Y + width, SMALL, read_entry(POOL, TABLE, slot_stride, slot, 1), 1, width, columns, own, real, L, T
            )
            y = activate(y, GATE) * up
        at = own[:, None] * (L.width if GATE is None else GATE.width) + start + columns[None, :]
        inside = real[:, None] & (columns < width)[None, :]
        if RESIDUAL is not None:
            y += tl.load(RESIDUAL + at, inside).to(tl.float32)
        tl.store(OUT + at, y, inside)


class SegmentedLowRank(TritonKernel):
    claims = (
        Claim(LowRank, "float32_output"),
        Claim(GatedActivation, "activation", optional=True),
        Claim(Add, optional=True),
    )

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        return fusion_objections(*ops[:2])

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.adapted, self.bounds = Adapted.of(ops[0]), bounds_of(ops[0], platform.device)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        (_, gate, add), (x, y), shape = self.ops, tensors[-2:], self.adapted
        rows, groups = x.shape[0], plan.adapters.of(x.shape[0])
        tiling = Tiling(16, 128, 8) if rows <= 1024 or x.dtype == torch.float32 else Tiling(64, 128, 1)
        slots = groups.starts.shape[0] - 2
        small = x.new_empty((rows, shape.parts, tiling.splits, shape.max_rank), dtype=torch.float32)
        shared = small, *bank_arguments(steps[0].bank), groups.order, groups.starts, slots
        tiles = tile_count(rows, slots + 1, tiling.rows)
        _shrink[tiles, shape.parts, tiling.splits](x, *shared, shape, tiling, **self.launch)
        out = tensors[0] if add else y.new_empty((rows, gate.width)) if gate else y
        across = shape.column_tiles(tiling.columns, gate)
        _expand[tiles, across](y, add and tensors[0], out, self.bounds, *shared, gate, shape, tiling, **self.launch)
        return (out,)
