"""Attention for a few tokens per sequence, straight from the pages. Contexts are split if there are cores to spare.

Keys lie along the lanes. The queries of one KV head, of all of a sequence's rows, are the left operand, so a draft
shares the reading and turning of the keys, and adds only its arithmetic.
"""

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
from polyport_backends.cpu.tiles import (
    MOST_WORDS,
    PANEL,
    PITCH,
    as_operand,
    as_words,
    copy_to_operand,
    group_of,
    multiply,
)
from polyport_backends.cpu.vectors import (
    INFINITY,
    LANES,
    Address,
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
    maximum,
    prefetch,
    splat,
    store,
    store_until,
    transpose,
)
from polyport_platforms.cpu.native import inlined

_STATE = 2 * LANES
"""After a head's sums come a vector of its running totals, and one that starts with its peak."""
_KEYS, _MOST_QUERIES = 64, 48
"""Taken at once."""
_BLOCK = _MOST_QUERIES * PANEL
"""Scores and sums are in blocks of [query, PANEL], as the multiplier leaves them."""
# Where each buffer starts in a thread's scratch.
_PANEL = 0
_QUERIES = _PANEL + MOST_WORDS * PANEL
_WEIGHTS = _QUERIES + _MOST_QUERIES * PITCH
_ROWS = _WEIGHTS + _MOST_QUERIES * PITCH
_SCORES = _ROWS + LANES * PITCH
_SUMS = _SCORES + _KEYS * _MOST_QUERIES
_TOTALS = _SUMS + MOST_WORDS * _MOST_QUERIES
_PEAKS, _POSITIONS, _SLOPES = (_TOTALS + (LANES + index) * _MOST_QUERIES for index in range(3))


@inlined
def _padded(dim: int) -> int:
    return dim + -dim % PANEL


@inlined
def _key_start(a: Attending, sequence: int, kv_head: int, key: int) -> int:
    return page_start(a, sequence, key) + key % a.page_size * a.k_token + kv_head * a.k_head


@inlined
def _fetch(a: Attending, heads: Address, step: int, steps: int) -> None:
    """One step's share of 16 tokens, in the order of memory. Pages are too scattered for the CPU to foresee."""
    for token in range(LANES * step // steps, LANES * (step + 1) // steps):
        for channel in range(0, a.dim, LANES * group_of(heads)):
            prefetch(heads, token * a.k_token + channel)


@inlined
def _turn_keys(a: Attending, k: Address, v: Address, panel: Address, scratch: Address) -> None:
    """16 keys of one page go into half of a panel, while their values are fetched. Unwritten ones are masked later."""
    group = group_of(as_operand(scratch, k))
    if a.dim % (group * LANES):
        for key in range(LANES):
            copy_to_operand(ahead(k, key * a.k_token), a.dim, ahead(scratch, _ROWS + key * PITCH))
    steps = -(-a.dim // (group * LANES))
    for step in range(steps):
        _fetch(a, v, step, steps)
        word = step * LANES
        if a.dim % (group * LANES):
            transpose(ahead(scratch, _ROWS + word), PITCH, ahead(panel, word * PANEL), PANEL)
        else:
            transpose(ahead(as_words(k), word), a.k_token // group, ahead(panel, word * PANEL), PANEL)


@inlined
def _reweigh(a: Attending, query: int, first: int, count: int, edge: bool, scratch: Address) -> None:
    """Turn one query's products into weights, and scale down what it has summed before."""
    weights, slope = ahead(scratch, _WEIGHTS + query * PITCH), splat(scratch[_SLOPES + query])
    old_peak = peaks = splat(scratch[_PEAKS + query])
    distance = scratch[_POSITIONS + query] - first - lane_numbers()
    for key in range(0, count, LANES):
        products = load(scratch, _SCORES + key // PANEL * _BLOCK + query * PANEL + key % PANEL)
        scores = shape_scores(a, products, distance, slope)
        if edge:
            scores = if_less(a.left, distance, -INFINITY, if_less(distance, -a.right, -INFINITY, scores))
            scores = if_less(lane_numbers(), count - key, scores, -INFINITY)
        store(weights, key, scores)
        peaks, distance = maximum(peaks, scores), distance - LANES
    peak = scratch[_PEAKS + query] = lane_max(peaks)
    kept = exp2(old_peak - peak)
    total = load(scratch, _TOTALS + query * LANES) * kept
    for key in range(0, count, LANES):
        weight = exp2(load(weights, key) - peak)
        store(weights, key, weight)
        total += weight
    store(scratch, _TOTALS + query * LANES, total)
    for block in range(_padded(a.dim) // PANEL):
        sums = ahead(scratch, _SUMS + block * _BLOCK + query * PANEL)
        store(sums, 0, load(sums, 0) * kept)
        store(sums, LANES, load(sums, LANES) * kept)


@inlined
def _absorb(
    a: Attending, sequence: int, kv_head: int, queries: int, first: int, stop: int, scratch: Address, like: Address
) -> None:
    """The queries take in the next keys from `first`, which is a multiple of 16."""
    count, panel = min(_KEYS, stop - first), ahead(scratch, _PANEL)
    # One touch of each upcoming page lets the CPU translate their addresses all at once.
    for key in range(first + _KEYS, min(first + 2 * _KEYS, stop), LANES):
        start = _key_start(a, sequence, kv_head, key)
        prefetch(at(a.k, like, start), 0)
        prefetch(at(a.v, like, start), 0)
    for key in range(0, count, LANES):
        start = _key_start(a, sequence, kv_head, first + key)
        _turn_keys(a, at(a.k, like, start), at(a.v, like, start), ahead(panel, key % PANEL), scratch)
        if key % PANEL or key + LANES >= count:
            scores, depth = ahead(scratch, _SCORES + key // PANEL * _BLOCK), a.dim + a.dim % 2
            multiply(ahead(scratch, _QUERIES), queries, as_operand(panel, like), depth, scores, False, like)
    earliest, latest = scratch[_POSITIONS], scratch[_POSITIONS + queries - 1]
    edge = count < _KEYS or first < latest - a.left or first + count - 1 > earliest + a.right
    for query in range(queries):
        _reweigh(a, query, first, count, edge, scratch)
    for channel in range(0, a.dim, PANEL):
        for key in range(0, count, LANES):
            v = at(a.v, like, _key_start(a, sequence, kv_head, first + key))
            upcoming = at(a.k, like, _key_start(a, sequence, kv_head, min(first + key + _KEYS, (stop - 1) & -LANES)))
            _fetch(a, upcoming, channel // PANEL, _padded(a.dim) // PANEL)
            for token in range(LANES):
                for lane in range(0, PANEL, LANES):
                    value = load_until(ahead(v, token * a.k_token), channel + lane, a.dim)
                    store(panel, (key + token) * PANEL + lane, value)
        sums = ahead(scratch, _SUMS + channel // PANEL * _BLOCK)
        multiply(ahead(scratch, _WEIGHTS), queries, panel, count, sums, True, scratch)


def _attend_piece(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    """Sequences vary fastest, so that every thread gets its share of the long ones and of the padding."""
    a = arguments[0]
    sequence, (kv_head, piece) = task % a.sequences, divmod(task // a.sequences, a.pieces)
    first_row, context, dim = int32s(a.starts)[sequence], int32s(a.contexts)[sequence], _padded(a.dim)
    rows = int32s(a.starts)[sequence + 1] - first_row
    oldest = max(context - rows - a.left, 0) & -LANES
    length = -(-(context - oldest) // (a.pieces * LANES)) * LANES
    first, stop = oldest + piece * length, min(oldest + (piece + 1) * length, context)
    for first_query in range(0, rows * a.group, _MOST_QUERIES):
        queries = min(_MOST_QUERIES, rows * a.group - first_query)
        for query in range(queries):
            token, member = divmod(first_query + query, a.group)
            head = kv_head * a.group + member
            q = at(a.q, like, (first_row + token) * a.q_row + head * a.q_head)
            copy_to_operand(q, a.dim, ahead(scratch, _QUERIES + query * PITCH))
            scratch[_PEAKS + query], scratch[_POSITIONS + query] = LOWEST, context - rows + token
            scratch[_SLOPES + query] = at(a.slopes, scratch, head)[0] if a.slopes else 0.0
            store(scratch, _TOTALS + query * LANES, 0.0)
            for channel in range(0, dim, LANES):
                store(scratch, _SUMS + channel // PANEL * _BLOCK + query * PANEL + channel % PANEL, 0.0)
        for key in range(first, stop, _KEYS):
            _absorb(a, sequence, kv_head, queries, key, stop, scratch, like)
        for query in range(queries):
            token, member = divmod(first_query + query, a.group)
            index = (((first_row + token) * a.kv_heads + kv_head) * a.pieces + piece) * a.group + member
            state = at(a.work, scratch, index * (dim + _STATE))
            for channel in range(0, dim, LANES):
                store(
                    state, channel, load(scratch, _SUMS + channel // PANEL * _BLOCK + query * PANEL + channel % PANEL)
                )
            store(state, dim, load(scratch, _TOTALS + query * LANES))
            state[dim + LANES] = scratch[_PEAKS + query]


def _merge_pieces(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    """The heads of one KV head of one row."""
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
    kinds = RowKind.DECODE | RowKind.VERIFY

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._attend, self._merge = self.task(_attend_piece, Attending), self.task(_merge_pieces, Attending)

    def plan(self, batch: Batch) -> tuple[Batch, Tensor]:
        [op], threads = self.ops, self.team.threads
        # All but one of a recorded verify step's sequences may be padding.
        groups = op.kv_heads * (1 if RowKind.VERIFY in batch.kind else batch.sequences)
        pieces = 1 if groups >= 4 * threads else threads // math.gcd(groups, threads)
        state = op.head_dim + -op.head_dim % PANEL + _STATE
        return batch, self.team.empty((batch.rows, op.kv_heads, pieces, op.heads // op.kv_heads, state), torch.float32)

    def run(self, plan: tuple[Batch, Tensor], steps: Steps, *tensors: Tensor) -> Tensors:
        batch, states = plan
        rows, kv_heads, pieces = states.shape[:3]
        arguments, out = self.describe(batch, steps[0], tensors, states, pieces)
        self.team.run(
            self._attend.call(kv_heads * pieces * batch.sequences, arguments),
            self._merge.call(rows * kv_heads, arguments),
        )
        return (out,)
