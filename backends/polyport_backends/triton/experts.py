"""Routing and the experts' products, with every count kept on the device. A pair is one row with one of its experts."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Add, Experts, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport.registry.rules import ALL_ROWS
from polyport_backends.triton.eight_bits import block_objections, decode, matrix_of, scale_block
from polyport_backends.triton.launch import TritonKernel, await_inputs, ceil_div, let_next_start, power_of_two
from polyport_backends.triton.rowwise import activate

_TAKEN = tl.constexpr(-(2**31))


@dataclass(frozen=True)
class Tiling:
    pairs: int
    columns: int
    """Of the output."""
    depth: int
    warps: int
    stages: int


@triton.jit
def _route(
    LOGITS: tl.tensor, CHOSEN: tl.tensor, SHARES: tl.tensor, COUNTS: tl.tensor, QUEUES: tl.tensor,
    OP: tl.constexpr, EXPERTS: tl.constexpr, PLACES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """With `COUNTS`, each pair also joins its expert's queue. Their order there does not affect any result."""
    let_next_start(EARLY)
    row, experts, places = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, PLACES)
    LOGITS += row.to(tl.int64) * (OP.experts + OP.shared)
    await_inputs(EARLY)
    logits = tl.load(LOGITS + experts, experts < OP.experts, -float("inf"))
    # Integers in the order of the floats, among which even NaN has a place.
    bits = logits.to(tl.int32, bitcast=True)
    ranks = tl.where(experts < OP.experts, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _TAKEN)
    chosen = tl.full((PLACES,), 0, tl.int32)
    for place in tl.static_range(tl.constexpr(OP.top_k)):
        best = tl.min(tl.where(ranks == tl.max(ranks), experts, EXPERTS))
        chosen, ranks = tl.where(places == place, best, chosen), tl.where(experts == best, _TAKEN, ranks)
    real, peak, pairs = places < OP.top_k, tl.max(logits), row * OP.top_k + places
    shares = tl.exp(tl.load(LOGITS + chosen, real, -float("inf")) - peak)
    tl.store(SHARES + pairs, shares / (tl.sum(shares) if OP.renormalise else tl.sum(tl.exp(logits - peak))), real)
    tl.store(CHOSEN + pairs, chosen, real)
    if COUNTS is not None:
        ahead = tl.atomic_add(COUNTS + chosen, 1, real, sem="relaxed")
        tl.store(QUEUES + chosen * tl.num_programs(0) + ahead, pairs, real)


@triton.jit
def _finish(
    y: tl.tensor, row: tl.tensor, columns: tl.tensor, SHARED: tl.tensor, LOGITS: tl.tensor, RESIDUAL: tl.tensor,
    Y: tl.tensor, OP: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = row * OP.width + columns, columns < OP.width
    if SHARED is not None:
        y += tl.sigmoid(tl.load(LOGITS + row * (OP.experts + 1) + OP.experts)) * tl.load(SHARED + at, inside)
    if RESIDUAL is not None:
        y += tl.load(RESIDUAL + at, inside)
    tl.store(Y + at, y, inside)


@triton.jit
def _widen_pair(
    X: tl.tensor, W: tl.tensor, SCALES: tl.tensor, CHOSEN: tl.tensor, H: tl.tensor,
    OP: tl.constexpr, BLOCK: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(EARLY)
    let_next_start(EARLY)  # only now, so that the next kernel may read the routes ahead of its turn
    pair, index = tl.program_id(1), tl.arange(0, 2 * T.columns)
    rows = tl.minimum(tl.program_id(0) * T.columns + index // 2, OP.inner - 1) + index % 2 * OP.inner
    rows = (tl.load(CHOSEN + pair).to(tl.int64) * (2 * OP.inner) + rows)[:, None]
    sums = tl.full((2 * T.columns, T.depth), 0, tl.float32)
    for start in tl.static_range(0, tl.constexpr(OP.width), tl.constexpr(T.depth)):
        depth = start + tl.arange(0, T.depth)[None, :]
        x = tl.load(X + pair // OP.top_k * OP.width + depth, depth < OP.width, 0.0)
        w = tl.load(W + rows * OP.width + depth, depth < OP.width, 0.0, eviction_policy="evict_first")
        sums += decode(w, SCALES, rows, start, OP.width, BLOCK) * x.to(tl.float32)
    gate, up = tl.split(tl.reshape(tl.sum(sums, 1), (T.columns, 2)))
    columns = tl.program_id(0) * T.columns + tl.arange(0, T.columns)
    tl.store(H + pair * OP.inner + columns, activate(gate, OP) * up, columns < OP.inner)


@triton.jit
def _narrow_row(
    H: tl.tensor, W: tl.tensor, SCALES: tl.tensor, CHOSEN: tl.tensor, SHARES: tl.tensor, SHARED: tl.tensor,
    LOGITS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor,
    OP: tl.constexpr, BLOCK: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """All of a row's experts at once: tiles are [pairs, columns, depth]."""
    let_next_start(EARLY)
    row, columns = tl.program_id(1), tl.program_id(0) * T.columns + tl.arange(0, T.columns)
    places, depth = tl.arange(0, T.pairs)[:, None, None], tl.arange(0, T.depth)[None, None, :]
    pairs, real = row * OP.top_k + places, places < OP.top_k
    rows = tl.load(CHOSEN + pairs, real, 0).to(tl.int64) * OP.width + tl.minimum(columns, OP.width - 1)[None, :, None]
    W, H, own = W + rows * OP.inner + depth, H + pairs * OP.inner + depth, tl.arange(0, T.pairs)[:, None]
    shares = tl.load(SHARES + row * OP.top_k + own, own < OP.top_k, 0.0)
    w = tl.load(W, real & (depth < OP.inner), 0.0, eviction_policy="evict_first")
    await_inputs(EARLY)
    sums = decode(w, SCALES, rows, 0, OP.inner, BLOCK) * tl.load(H, real & (depth < OP.inner), 0.0).to(tl.float32)
    for start in range(T.depth, OP.inner, T.depth):
        inside = real & (start + depth < OP.inner)
        w = tl.load(W + start, inside, 0.0, eviction_policy="evict_first")
        sums += decode(w, SCALES, rows, start, OP.inner, BLOCK) * tl.load(H + start, inside, 0.0).to(tl.float32)
    _finish(tl.sum(tl.sum(sums, 2) * shares, 0), row, columns, SHARED, LOGITS, RESIDUAL, Y, OP)


@triton.jit
def _multiply(
    y: tl.tensor, x: tl.tensor, W: tl.tensor, SCALES: tl.tensor, rows: tl.tensor, start: tl.tensor, inside: tl.tensor,
    DEPTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    w = tl.load(W + rows[:, None] * DEPTH + start + tl.arange(0, x.shape[1])[None, :], inside[None, :], 0.0)
    if SCALES is not None:
        w = decode(w, SCALES, rows[:, None], start, DEPTH, BLOCK).to(x.dtype)
    return tl.dot(x, tl.trans(w), y, input_precision="ieee")


@triton.jit(do_not_specialize=["rows"])
def _grouped_product(
    X: tl.tensor, W: tl.tensor, SCALES: tl.tensor, Y: tl.tensor, COUNTS: tl.tensor, QUEUES: tl.tensor, rows: tl.tensor,
    WIDENS: tl.constexpr, OP: tl.constexpr, BLOCK: tl.constexpr, EXPERTS: tl.constexpr, T: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one expert's queue by a tile of its weight: from rows to gated pairs, or from those to outputs."""
    let_next_start(EARLY)
    deep: tl.constexpr = OP.width if WIDENS else OP.inner
    wide: tl.constexpr = OP.inner if WIDENS else OP.width
    across: tl.constexpr = (wide + T.columns - 1) // T.columns
    tile, experts = tl.program_id(0) // across, tl.arange(0, EXPERTS)
    await_inputs(EARLY)
    tiles = tl.cdiv(tl.load(COUNTS + experts, experts < OP.experts, 0), T.pairs)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= OP.experts:
        return
    places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * T.pairs + tl.arange(0, T.pairs)
    count = tl.load(COUNTS + expert)
    pairs = tl.load(QUEUES + expert * rows + tl.minimum(places, count - 1)).to(tl.int64)
    columns, depth = tl.program_id(0) % across * T.columns + tl.arange(0, T.columns), tl.arange(0, T.depth)
    X += (pairs // OP.top_k if WIDENS else pairs)[:, None] * deep + depth[None, :]
    weight_rows = expert.to(tl.int64) * (2 * wide if WIDENS else wide) + tl.minimum(columns, wide - 1)
    y, up = tl.full((T.pairs, T.columns), 0, tl.float32), tl.full((T.pairs, T.columns), 0, tl.float32)
    for start in range(0, deep, T.depth):
        inside = start + depth < deep if deep % T.depth else depth < T.depth
        x = tl.load(X + start, inside[None, :], 0.0)
        y = _multiply(y, x, W, SCALES, weight_rows, start, inside, deep, BLOCK)
        if WIDENS:
            up = _multiply(up, x, W, SCALES, weight_rows + wide, start, inside, deep, BLOCK)
    if WIDENS:
        y = activate(y, OP) * up
    tl.store(Y + pairs[:, None] * wide + columns[None, :], y, (places < count)[:, None] & (columns < wide)[None, :])


@triton.jit
def _combine(
    OUTPUTS: tl.tensor, SHARES: tl.tensor, SHARED: tl.tensor, LOGITS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor,
    OP: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    y = tl.full((BLOCK,), 0, tl.float32)
    for place in tl.static_range(tl.constexpr(OP.top_k)):
        pair = row * OP.top_k + place
        y += tl.load(SHARES + pair) * tl.load(OUTPUTS + pair * OP.width + columns, columns < OP.width)
    _finish(y, row, columns, SHARED, LOGITS, RESIDUAL, Y, OP)


class _Experts(TritonKernel):
    claims = (Claim(Experts, "activation", "renormalise", "shared", "quantization"), Claim(Add, optional=True))

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        return block_objections(ops[0])

    def _routes(self, logits: Tensor, counts: Tensor | None = None, queues: Tensor | None = None) -> Tensors:
        op, rows = self.ops[0], logits.shape[0]
        shares = logits.new_empty((rows, op.top_k))
        chosen = torch.empty_like(shares, dtype=torch.int32)
        _route[(rows,)](
            logits, chosen, shares, counts, queues, op, power_of_two(op.experts), power_of_two(op.top_k),
            num_warps=1, **self.launch,
        )  # fmt: skip
        return chosen, shares

    def _ending(self, tensors: Tensors) -> tuple[Tensor | None, Tensor, Tensor | None, Tensor]:
        """What `_finish` takes."""
        (op, add), (x, logits) = self.ops, tensors[-2:]
        return (
            tensors[-3] if op.shared else None,
            logits,
            add and tensors[0],
            tensors[0] if add else torch.empty_like(x),
        )


class FewExperts(_Experts):
    """So few rows seldom share an expert, and each pair reads its own weights."""

    rows = range(1, 9)

    def tilings(self) -> tuple[Tiling, Tiling]:
        op = self.ops[0]
        places = power_of_two(op.top_k)
        return (
            Tiling(1, 2, min(power_of_two(op.width), 2048), warps=4, stages=1),
            Tiling(places, 2, min(power_of_two(op.inner), max(4096 // places, 16)), warps=4, stages=1),
        )

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        op, step, (x, logits), (first, second) = self.ops[0], steps[0], tensors[-2:], self.tilings()
        (chosen, shares), ending = self._routes(logits), self._ending(tensors)
        inner = x.new_empty((x.shape[0] * op.top_k, op.inner))
        _widen_pair[ceil_div(op.inner, first.columns), inner.shape[0]](
            x, *matrix_of(step, self.platform, "gate_up"), chosen, inner, op, scale_block(op), first,
            num_warps=first.warps, **self.launch,
        )  # fmt: skip
        _narrow_row[ceil_div(op.width, second.columns), x.shape[0]](
            inner, *matrix_of(step, self.platform, "down"), chosen, shares, *ending, op, scale_block(op), second,
            num_warps=second.warps, num_stages=second.stages, **self.launch,
        )  # fmt: skip
        return (ending[-1],)


class GroupedExperts(_Experts):
    rows = range(FewExperts.rows.stop, ALL_ROWS.stop)

    def tilings(self, rows: int) -> tuple[Tiling, Tiling]:
        op = self.ops[0]
        queue = rows * op.top_k / op.experts
        if op.dtype == torch.float32:
            return (Tiling(16, 32, 32, 4, 2),) * 2
        if self.platform.local_memory < 200 * 1024:
            return (Tiling(16 if queue <= 12 else 64, 64, 64, 4, 2),) * 2
        if queue <= 96:
            return (Tiling(16, 64, 128, 4, 3) if queue <= 12 else Tiling(64, 128, 64, 4, 3),) * 2
        return Tiling(128, 128, 64, 8, 4), Tiling(128, 256, 64, 8, 3)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        op, step, (x, logits) = self.ops[0], steps[0], tensors[-2:]
        rows, pairs = x.shape[0], x.shape[0] * op.top_k
        counts = x.new_zeros(op.experts, dtype=torch.int32)
        queues = counts.new_empty((op.experts, rows))
        (_, shares), ending = self._routes(logits, counts, queues), self._ending(tensors)
        for name, width, tiling in zip(("gate_up", "down"), (op.inner, op.width), self.tilings(rows), strict=True):
            source, x = x, x.new_empty((pairs, width))
            tiles = min(pairs // tiling.pairs + op.experts, pairs)
            _grouped_product[(tiles * ceil_div(width, tiling.columns),)](
                source, *matrix_of(step, self.platform, name), x, counts, queues, rows, name == "gate_up", op,
                scale_block(op), power_of_two(op.experts), tiling,
                num_warps=tiling.warps, num_stages=tiling.stages, **self.launch,
            )  # fmt: skip
        _combine[rows, ceil_div(op.width, 1024)](x, shares, *ending, op, 1024, **self.launch)
        return (ending[-1],)
