"""LoRA for a few rows, each of which gathers its own adapter's matrices. Loops run to each adapter's own rank."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Keep, LowRank, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.triton.eight_bits import block_objections
from polyport_backends.triton.launch import (
    TritonKernel,
    await_inputs,
    let_next_start,
    may_overwrite,
    power_of_two,
    prefetch,
    weight_of,
)
from polyport_backends.triton.lora_bank import (
    Adapted,
    bank_arguments,
    bounds_of,
    find_columns,
    fusion_objections,
    load_affine,
    read_entry,
)
from polyport_backends.triton.product_fusion import EPILOGUE, LINEAR, NORM
from polyport_backends.triton.product_skinny import SkinnyProduct
from polyport_backends.triton.product_vector import VectorProduct
from polyport_backends.triton.rowwise import activate

_ADAPTED = (Claim(Keep), LINEAR, Claim(LowRank, "float32_output"), *EPILOGUE)
_SHRINKING_PROGRAMS = tl.constexpr(16)


@dataclass(frozen=True)
class Tiling:
    ranks: int
    depth: int
    columns: int
    warps: int


@triton.jit
def _prefetch_span(FIRST: tl.tensor, count: tl.tensor, EARLY: tl.constexpr) -> None:
    if EARLY:
        for start in range(0, count, 256 * 64):
            prefetch(FIRST + tl.minimum(start + tl.arange(0, 256) * 64, count - 1), EARLY)


@triton.jit(do_not_specialize=["slot_stride"], do_not_specialize_on_alignment=["TABLE", "SLOTS"])
def _shrink_row(
    X: tl.tensor, GAIN: tl.tensor, SMALL: tl.tensor, POOL: tl.tensor, TABLE: tl.tensor, slot_stride: tl.tensor,
    SLOTS: tl.tensor, NORM: tl.constexpr, L: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """x A', into [parts, max_rank]."""
    let_next_start(EARLY)
    part = tl.program_id(1)
    A, _, rank, _ = read_entry(POOL, TABLE, slot_stride, tl.load(SLOTS), part)
    _prefetch_span(A + tl.program_id(0) * L.depth, tl.where(tl.program_id(0) < rank, 1, 0) * L.depth, EARLY)
    await_inputs(EARLY)
    for index in range(tl.program_id(0), rank, _SHRINKING_PROGRAMS):
        sums, squares = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.float32)
        for start in tl.static_range(0, tl.constexpr(L.depth), BLOCK):
            at = start + tl.arange(0, BLOCK)
            x = tl.load(X + at, at < L.depth, 0.0).to(tl.float32)
            if NORM is not None:
                squares += x * x
                x *= tl.load(GAIN + at, at < L.depth, 0.0).to(tl.float32) + NORM.offset
            sums += x * tl.load(A + index * L.depth + at, at < L.depth, 0.0).to(tl.float32)
        total = tl.sum(sums)
        if NORM is not None:
            total *= tl.rsqrt(tl.sum(squares) / L.depth + NORM.eps)
        tl.store(SMALL + part * L.max_rank + index, total)


@triton.jit
def _low_rank(
    X: tl.tensor, entry: tl.tuple, width: tl.tensor, columns: tl.tensor, L: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """One row's term and gain for some columns of a part."""
    A, B, rank, affine = entry
    gain, term = load_affine(B + columns, width, rank, affine, columns < width)
    for first in range(0, rank, T.ranks):
        ranks = first + tl.arange(0, T.ranks)[:, None]
        inside = (ranks < rank) & (columns < width)[None, :]
        b = tl.load(B + ranks * width + columns[None, :], inside, 0.0, eviction_policy="evict_first")
        sums = tl.full((T.ranks, T.depth), 0, tl.float32)
        for start in tl.static_range(0, tl.constexpr(L.depth), tl.constexpr(T.depth)):
            at = start + tl.arange(0, T.depth)[None, :]
            a = tl.load(A + ranks * L.depth + at, (ranks < rank) & (at < L.depth), 0.0)
            sums += a.to(tl.float32) * tl.load(X + at, at < L.depth, 0.0).to(tl.float32)
        term += tl.sum(b.to(tl.float32) * tl.sum(sums, 1)[:, None], 0)
    return term, gain


@triton.jit(do_not_specialize=["slot_stride"], do_not_specialize_on_alignment=["TABLE", "SLOTS"])
def _adapt_rows(
    X: tl.tensor, Y: tl.tensor, RESIDUAL: tl.tensor, OUT: tl.tensor, POOL: tl.tensor, TABLE: tl.tensor,
    slot_stride: tl.tensor, SLOTS: tl.tensor, BOUNDS: tl.tensor,
    GATE: tl.constexpr, L: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The product that writes y starts this only once x is ready, so all but the last lines run beside it."""
    let_next_start(EARLY)
    row = tl.program_id(1)
    part, start, width, first = find_columns(BOUNDS, tl.program_id(0), T.columns, L)
    if first >= width:
        await_inputs(EARLY)
        return
    slot, columns = tl.load(SLOTS + row), first + tl.arange(0, T.columns)
    entry, inside = read_entry(POOL, TABLE, slot_stride, slot, part), columns < width
    if GATE is not None:
        up = read_entry(POOL, TABLE, slot_stride, slot, 1)
    term, gain = _low_rank(X + row * L.depth, entry, width, columns, L, T)
    if GATE is not None:
        up_term, up_gain = _low_rank(X + row * L.depth, up, width, columns, L, T)
    at = row * (L.width if GATE is None else GATE.width) + start + columns
    if RESIDUAL is not None:
        residual = tl.load(RESIDUAL + at, inside)
    await_inputs(EARLY)
    Y += row * L.width + start + columns
    y = tl.load(Y, inside).to(tl.float32) * (1 + gain) + term
    if GATE is not None:
        y = activate(y, GATE) * (tl.load(Y + width, inside).to(tl.float32) * (1 + up_gain) + up_term)
    if RESIDUAL is not None:
        y += residual.to(tl.float32)
    tl.store(OUT + at, y, inside)


class AdaptedVectorProduct(VectorProduct):
    """One small kernel applies A, and each program of the product applies B to its own few columns."""

    claims = (NORM, *_ADAPTED)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.adapted, self.bounds = Adapted.of(ops[-3]), bounds_of(ops[-3], platform.device)
        self.product = replace(self.product, tile_rows=8)  # over which finding B is spread

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        x, shape, places = tensors[-1], self.adapted, (*bank_arguments(steps[-3].bank), plan.adapters.of(1).slots)
        small = x.new_empty((shape.parts, shape.max_rank), dtype=torch.float32)
        _shrink_row[_SHRINKING_PROGRAMS.value, shape.parts](
            x, weight_of(steps[0]), small, *places, self.ops[0], shape, min(power_of_two(shape.depth), 2048),
            num_warps=8, **self.launch,
        )  # fmt: skip
        return self.multiply(steps, tensors, (small, *places, self.bounds, shape))


class AdaptedSkinnyProduct(TritonKernel):
    """The adapters' kernel reads their matrices while the product reads the weight, and then finishes its work."""

    claims = _ADAPTED
    rows = SkinnyProduct.rows

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from block_objections(ops[1])
        yield from fusion_objections(*ops[2:4])

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        _, linear, low_rank, _, _ = ops
        self.base = SkinnyProduct((linear, None, None), platform, holds_back=True)
        self.adapted, self.bounds = Adapted.of(low_rank), bounds_of(low_rank, platform.device)
        columns = min(power_of_two(max(low_rank.parts)), 4096 if max(low_rank.parts) > 8192 else 2048)
        self.tiling = Tiling(4, min(power_of_two(low_rank.in_features), 2048), columns, warps=8)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        (gate, add), x, shape, tiling = self.ops[-2:], tensors[-1], self.adapted, self.tiling
        [y], rows = self.base.run(plan, (steps[1], None, None), x), x.shape[0]
        out = tensors[0] if add and may_overwrite(tensors[0], x) else y.new_empty((rows, gate.width)) if gate else y
        _adapt_rows[shape.column_tiles(tiling.columns, gate), rows](
            x, y, add and tensors[0], out, *bank_arguments(steps[2].bank), plan.adapters.of(rows).slots, self.bounds,
            gate, shape, tiling, num_warps=tiling.warps, **self.launch,
        )  # fmt: skip
        return (out,)
