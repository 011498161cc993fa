"""LoRA on rows that are grouped by adapter. Four ranks or four rows go at a time, and share their loads."""

from typing import NamedTuple

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import LowRank, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.cpu.kernel import NativeKernel
from polyport_backends.cpu.vectors import (
    LANES,
    Address,
    Vector,
    ahead,
    at,
    int32s,
    int64s,
    lane_sum,
    load_until,
    prefetch,
    splat,
    store_until,
)
from polyport_platforms.cpu.native import inlined

_ROWS = 16
"""Of one task."""
_COLUMNS = 1024
_SHARES = 2
"""Tasks among which a part's ranks are dealt."""


class Adapting(NamedTuple):
    x: int
    y: int
    small: int
    pool: int
    table: int
    slot_stride: int
    order: int
    starts: int
    slots: int
    spans: int
    """For each span of columns: its part, that part's first column and width, and its own first within the part."""
    span_count: int
    parts: int
    max_rank: int
    depth: int
    width: int
    float32_output: int


@inlined
def _find_rows(a: Adapting, tile: int, part: int) -> tuple[Address, int, Address]:
    """A tile's rows, their count, and their adapter's entry for a part."""
    starts = int32s(a.starts)
    for slot in range(a.slots):
        count = starts[slot + 1] - starts[slot] - tile * _ROWS
        if count > 0:
            rows = ahead(int32s(a.order), starts[slot] + tile * _ROWS)
            return rows, min(count, _ROWS), ahead(int64s(a.table), slot * a.slot_stride + part * 4)
        tile -= -(-(starts[slot + 1] - starts[slot]) // _ROWS)
    return int32s(a.order), 0, int64s(a.table)


@inlined
def _four_dots(
    one: Address, w: Address, x: Address, y: Address, z: Address, depth: int
) -> tuple[float, float, float, float]:
    first = second = third = fourth = splat(0.0)
    for column in range(0, depth, LANES):
        shared = load_until(one, column, depth)
        first += shared * load_until(w, column, depth)
        second += shared * load_until(x, column, depth)
        third += shared * load_until(y, column, depth)
        fourth += shared * load_until(z, column, depth)
    return lane_sum(first), lane_sum(second), lane_sum(third), lane_sum(fourth)


def _shrink(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    part = task // _SHARES % a.parts
    rows, count, entry = _find_rows(a, task // _SHARES // a.parts, part)
    rank = entry[2] if count else 0
    share = -(-rank // (4 * _SHARES)) * 4
    for first in range(task % _SHARES * share, min((task % _SHARES + 1) * share, rank), 4):
        w, last = at(a.pool, like, entry[0] + first * a.depth), min(rank - first, 4) - 1
        others = ahead(w, min(1, last) * a.depth), ahead(w, min(2, last) * a.depth), ahead(w, last * a.depth)
        for index in range(count):
            sums = _four_dots(at(a.x, like, rows[index] * a.depth), w, others[0], others[1], others[2], a.depth)
            for each in range(last + 1):
                at(a.small, scratch, (rows[index] * a.parts + part) * a.max_rank + first)[each] = sums[each]


@inlined
def _add(
    a: Adapting, row: int, start: int, column: int, width: int, gain: Vector, x: Vector, scratch: Address, like: Address
) -> None:
    if a.float32_output:
        logits = at(a.y, scratch, row * a.width + start)
        store_until(logits, column, width, load_until(logits, column, width) * gain + x)
    else:
        y = at(a.y, like, row * a.width + start)
        store_until(y, column, width, load_until(y, column, width) * gain + x)


def _expand(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    span = ahead(int64s(a.spans), task % a.span_count * 4)
    part, start, width, first = span[0], span[1], span[2], span[3]
    rows, count, entry = _find_rows(a, task // a.span_count, part)
    if not count or not (entry[2] or entry[3]):
        return
    b, rank = at(a.pool, like, entry[1]), entry[2]
    for index in range(0, count, 4):
        last = min(count - index, 4) - 1
        own = rows[index], rows[index + min(1, last)], rows[index + min(2, last)], rows[index + last]
        w, x = (
            at(a.small, scratch, (own[0] * a.parts + part) * a.max_rank),
            at(a.small, scratch, (own[1] * a.parts + part) * a.max_rank),
        )
        y, z = (
            at(a.small, scratch, (own[2] * a.parts + part) * a.max_rank),
            at(a.small, scratch, (own[3] * a.parts + part) * a.max_rank),
        )
        for column in range(first, min(first + _COLUMNS, width), LANES):
            gain, shift = splat(1.0), splat(0.0)
            if entry[3]:
                gain += load_until(ahead(b, rank * width), column, width)
                shift = load_until(ahead(b, (rank + 1) * width), column, width)
            one = two = three = four = shift
            for each in range(rank):
                prefetch(b, each * width + column + 4 * LANES)
                values = load_until(ahead(b, each * width), column, width)
                one += values * w[each]
                if last:
                    two += values * x[each]
                    three += values * y[each]
                    four += values * z[each]
            sums = one, two, three, four
            for each in range(last + 1):
                _add(a, own[each], start, column, width, gain, sums[each], scratch, like)


class Adapt(NativeKernel):
    claims = (Claim(LowRank, "float32_output"),)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        [op] = ops
        self._shrink, self._expand = self.task(_shrink, Adapting), self.task(_expand, Adapting)
        parts = enumerate(zip(op.bounds, op.parts, strict=False))
        self._spans = torch.tensor(
            [(part, *size, first) for part, size in parts for first in range(0, size[1], _COLUMNS)]
        )

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [op], bank, (x, y) = self.ops, steps[0].bank, tensors
        rows, parts, slots, spans = x.shape[0], len(op.parts), bank.table.shape[0], self._spans.shape[0]
        groups, small = plan.adapters.of(rows), self.team.empty((rows, parts, op.max_rank), torch.float32)
        arguments = Adapting(
            x.data_ptr(), y.data_ptr(), small.data_ptr(), bank.pool.data_ptr(), bank.table.data_ptr(),
            bank.table.stride(0), groups.order.data_ptr(), groups.starts.data_ptr(), slots, self._spans.data_ptr(),
            spans, parts, op.max_rank, op.in_features, op.out_features, op.float32_output,
        )  # fmt: skip
        tiles = min(rows // _ROWS + slots, rows)
        self.team.run(
            self._shrink.call(tiles * parts * _SHARES, arguments), self._expand.call(tiles * spans, arguments)
        )
        return (y,)
