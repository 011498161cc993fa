"""Attention for one token per sequence, straight from the pages. Contexts are split if there are cores to spare."""

import math

import torch
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import PagedAttention, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.cpu.heads import (
    LOWEST,
    SCORING_FIELDS,
    Attending,
    AttentionKernel,
    page_start,
    shape_scores,
    sink_score,
)
from polyport_backends.cpu.vectors import (
    INFINITY,
    LANES,
    Address,
    Vector,
    ahead,
    at,
    exp2,
    if_less,
    int32s,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_until,
    prefetch,
    row_sums,
    splat,
    store,
    store_until,
)
from polyport_platforms.cpu.native import inlined

_STATE = 2 * LANES
"""After a head's sums come a vector of its running totals, and one that starts with its peak."""
_KEYS, _VALUES, _SQUARE, _WEIGHTS, _QUERIES = 0, 8192, 16384, 16384 + 256, 16384 + 512
"""Where each buffer starts in a thread's scratch."""


@inlined
def _padded(dim: int) -> int:
    return dim + -dim % (4 * LANES)


@inlined
def _absorb(a: Attending, head: int, q: Address, state: Address, distance: int, count: int, scratch: Address) -> None:
    """One head takes in up to 16 keys, already widened to float32. Four sums at a time keep the multipliers busy."""
    dim = _padded(a.dim)
    for key in range(0, LANES, 4):
        k = ahead(scratch, _KEYS + key * dim)
        first = second = third = fourth = splat(0.0)
        for channel in range(0, dim, LANES):
            own = load(q, channel)
            first += own * load(k, channel)
            second += own * load(k, dim + channel)
            third += own * load(k, 2 * dim + channel)
            fourth += own * load(k, 3 * dim + channel)
        _store_four(ahead(scratch, _SQUARE + key * LANES), first, second, third, fourth)
    slope = splat(at(a.slopes, scratch, head)[0] if a.slopes else 0.0)
    scores = shape_scores(a, row_sums(ahead(scratch, _SQUARE)), distance - lane_numbers(), slope)
    scores = if_less(lane_numbers(), count, scores, -INFINITY)
    peak = max(state[dim + LANES], lane_max(scores))
    weights, kept = exp2(scores - peak), exp2(splat(state[dim + LANES] - peak))
    store(scratch, _WEIGHTS, weights)
    store(state, dim, load(state, dim) * kept + weights)
    state[dim + LANES] = peak
    for channel in range(0, dim, 4 * LANES):
        first = second = third = fourth = splat(0.0)
        for key in range(LANES):
            v, weight = ahead(scratch, _VALUES + key * dim + channel), scratch[_WEIGHTS + key]
            first += weight * load(v, 0)
            second += weight * load(v, LANES)
            third += weight * load(v, 2 * LANES)
            fourth += weight * load(v, 3 * LANES)
        sums = ahead(state, channel)
        first, second = load(sums, 0) * kept + first, load(sums, LANES) * kept + second
        _store_four(sums, first, second, load(sums, 2 * LANES) * kept + third, load(sums, 3 * LANES) * kept + fourth)


@inlined
def _store_four(target: Address, first: Vector, second: Vector, third: Vector, fourth: Vector) -> None:
    store(target, 0, first)
    store(target, LANES, second)
    store(target, 2 * LANES, third)
    store(target, 3 * LANES, fourth)


@inlined
def _widen(source: Address, dim: int, target: Address, upcoming: int) -> None:
    """`upcoming` is how far off the same head of the next 16 keys lies: pages are too scattered to be foreseen."""
    for channel in range(0, dim, LANES):
        prefetch(source, upcoming + channel)
        store(target, channel, load_until(source, channel, dim))


def _attend_piece(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    sequence, kv_head, piece = task // a.pieces // a.kv_heads, task // a.pieces % a.kv_heads, task % a.pieces
    context, dim = int32s(a.contexts)[sequence], _padded(a.dim)
    states = at(a.work, scratch, task * a.group * (dim + _STATE))
    for index in range(0, LANES * dim, LANES):
        store(scratch, _KEYS + index, 0.0)
        store(scratch, _VALUES + index, 0.0)
    for member in range(a.group):
        q = at(a.q, like, sequence * a.q_row + (kv_head * a.group + member) * a.q_head)
        for channel in range(0, dim, LANES):
            store(scratch, _QUERIES + member * dim + channel, load_until(q, channel, a.dim))
        for channel in range(0, dim + _STATE, LANES):
            store(states, member * (dim + _STATE) + channel, 0.0 if channel <= dim else LOWEST)

    oldest = max(context - 1 - a.left, 0)
    length = -(-(context - oldest) // (a.pieces * LANES)) * LANES
    first, stop = oldest + piece * length, min(oldest + (piece + 1) * length, context)
    while first < stop:
        count = min(LANES - first % LANES, stop - first)  # never across a page
        start = page_start(a, sequence, first) + first % a.page_size * a.k_token + kv_head * a.k_head
        following = min(first + count, stop - 1)
        upcoming = page_start(a, sequence, following) + following % a.page_size * a.k_token + kv_head * a.k_head - start
        for key in range(count):
            _widen(at(a.k, like, start + key * a.k_token), a.dim, ahead(scratch, _KEYS + key * dim), upcoming)
            _widen(at(a.v, like, start + key * a.k_token), a.dim, ahead(scratch, _VALUES + key * dim), upcoming)
        for member in range(a.group):
            q, state = ahead(scratch, _QUERIES + member * dim), ahead(states, member * (dim + _STATE))
            _absorb(a, kv_head * a.group + member, q, state, context - 1 - first, count, scratch)
        first += count


def _merge_pieces(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    """The heads of one KV head of one sequence."""
    a = arguments[0]
    dim = _padded(a.dim)
    stride = a.group * (dim + _STATE)
    for member in range(a.group):
        states = at(a.work, scratch, task * a.pieces * stride + member * (dim + _STATE))
        sink = sink_score(a, task % a.kv_heads * a.group + member, like) if a.sinks else -INFINITY
        peak = sink
        for piece in range(a.pieces):
            peak = max(peak, states[piece * stride + dim + LANES])
        total = math.exp2(sink - peak)
        for piece in range(a.pieces):
            scratch[piece] = math.exp2(states[piece * stride + dim + LANES] - peak)
            total += scratch[piece] * lane_sum(load(states, piece * stride + dim))
        for channel in range(0, a.dim, LANES):
            sums = splat(0.0)
            for piece in range(a.pieces):
                sums += scratch[piece] * load(states, piece * stride + channel)
            store_until(
                at(a.out, like, (task * a.group + member) * a.dim), channel, a.dim, sums * (1 / max(total, 1e-30))
            )


class DecodeAttention(AttentionKernel):
    claims = (Claim(PagedAttention, *SCORING_FIELDS, "layout", "page_size"),)
    kinds = RowKind.DECODE

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._attend, self._merge = self.task(_attend_piece, Attending), self.task(_merge_pieces, Attending)

    def plan(self, batch: Batch) -> tuple[Batch, Tensor]:
        [op], threads = self.ops, self.team.threads
        groups = batch.sequences * op.kv_heads
        pieces = 1 if groups >= 4 * threads else threads // math.gcd(groups, threads)
        state = op.head_dim + -op.head_dim % (4 * LANES) + _STATE
        return batch, self.team.empty((groups, pieces, op.heads // op.kv_heads, state), torch.float32)

    def run(self, plan: tuple[Batch, Tensor], steps: Steps, *tensors: Tensor) -> Tensors:
        batch, states = plan
        groups, pieces = states.shape[:2]
        arguments, out = self.describe(batch, steps[0], tensors, states, pieces)
        self.team.run(self._attend.call(groups * pieces, arguments), self._merge.call(groups, arguments))
        return (out,)
