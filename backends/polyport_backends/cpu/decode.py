"""Attention for a few tokens per sequence, straight from the pages. Contexts are split if there are cores to spare.

Keys lie along the lanes. The queries of one KV head, of all of a sequence's rows, are the left operand, so a draft
shares the reading of keys and values, and adds only its arithmetic. It is one call, which may also do the head norm,
the rope and the cache write: each piece writes the new keys that fall in it, and the last to finish merges them all.

A prefix that several sequences share is attended to in a call before that, with all their queries as one operand.
"""

import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import CacheWrite, HeadNorm, PagedAttention, Rope, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.cpu.heads import (
    LOWEST,
    PAGING_FIELDS,
    SCORING_FIELDS,
    Attending,
    AttentionKernel,
    page_start,
    shape_scores,
    sink_score,
    softmax_exp2,
)
from polyport_backends.cpu.kernel import address, stored_dtype
from polyport_backends.cpu.operands import MOST_WORDS, PITCH, as_operand, copy_to_operand, per_word
from polyport_backends.cpu.panels import PANEL
from polyport_backends.cpu.rotary import (
    ROPE_FIELDS,
    Preparation,
    PrepareHeads,
    fetch_key,
    padded_head,
    prepare_key,
    rotate,
)
from polyport_backends.cpu.tiles import dots, multiply, multiply_strided
from polyport_backends.cpu.vectors import (
    INFINITY,
    LANES,
    Address,
    ahead,
    at,
    bytes_of,
    exp2,
    if_less,
    int32s,
    int64s,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_until,
    maximum,
    prefetch,
    retyped,
    splat,
    store,
    store_until,
    transpose,
)
from polyport_platforms.cpu.native import fetch_add, inlined, outlined

_STATE = 2 * LANES
"""After a head's sums come a vector of its running totals, and one that starts with its peak."""
_KEYS, _MOST_QUERIES = 128, 48
"""Taken at once."""
_FEW_QUERIES = 4
"""For more, it pays to turn the keys into a panel."""
_SHORTEST_PIECE = 128
"""Merging costs as much as this many keys."""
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
_PEAKS, _POSITIONS, _SLOPES, _STARTS, _HEAD = (_TOTALS + (LANES + index) * _MOST_QUERIES for index in range(5))


class Decoding(NamedTuple):
    attending: Attending
    preparation: Preparation
    """All zeros if the heads are ready."""
    arrivals: int
    """int64 [sequence, KV head]: the pieces that have finished. The last sets it back to 0."""
    members: int
    group_starts: int
    shared_lengths: int
    shared_pieces: int
    """Of each shared prefix, or 0 if there is none. Their states come before those of a sequence's own pieces."""
    takes_shared: int


@inlined
def _padded(dim: int) -> int:
    return dim + -dim % PANEL


@inlined
def _key_start(a: Attending, sequence: int, kv_head: int, key: int) -> int:
    return page_start(a, sequence, key) + key % a.page_size * a.k_token + kv_head * a.k_head


@inlined
def _locate(a: Attending, sequence: int, kv_head: int, first: int, stop: int, starts: Address, stored: Address) -> None:
    """Where each 16 of the next keys start, and after `stop` the last again.

    Pages are too scattered for the CPU to foresee. One touch of each lets it translate their addresses all at once.
    """
    start = 0
    for index in range(_KEYS // LANES):
        if first + index * LANES < stop:
            start = _key_start(a, sequence, kv_head, first + index * LANES)
            prefetch(at(a.k, stored, start), 0)
            prefetch(at(a.v, stored, start), 0)
        starts[index] = start


@inlined
def _fetch(heads: Address, stride: int, dim: int, first: int, stop: int) -> None:
    for token in range(first, stop):
        index = 0
        while index < dim:
            prefetch(heads, token * stride + index)
            index += 64 // bytes_of(heads)


@outlined
def _score(
    k: Address, stride: int, dim: int, key: int, last: bool, queries: int, v: Address, v_stride: int, scratch: Address,
    like: Address,
) -> None:  # fmt: skip
    """The products with 16 keys, as rows that fill whole vectors, while their values are fetched.

    Unwritten ones are masked later.
    """
    scores, panel = ahead(scratch, _SCORES + key // PANEL * _BLOCK), ahead(scratch, _PANEL)
    if queries <= _FEW_QUERIES:
        for query in range(queries):
            _fetch(
                v, v_stride, dim, query * _FEW_QUERIES, LANES if query + 1 == queries else (query + 1) * _FEW_QUERIES
            )
            q = as_operand(ahead(scratch, _QUERIES + query * PITCH), like)
            store(scores, query * PANEL + key % PANEL, dots(q, k, stride, dim))
        return
    _fetch(v, v_stride, dim, 0, LANES)
    for word in range(0, -(-dim // per_word(like)), LANES):
        target = ahead(panel, word * PANEL + key % PANEL)
        if per_word(like) == 2:
            transpose(ahead(retyped(k, scratch), word), stride // 2, target, PANEL)
        else:
            transpose(ahead(k, word), stride, target, PANEL)
    if key % PANEL or last:
        multiply(ahead(scratch, _QUERIES), queries, as_operand(panel, like), dim + dim % 2, scores, False, like)


@inlined
def _reweigh(a: Attending, query: int, first: int, count: int, scratch: Address, like: Address) -> None:
    """Turn one query's products into weights, and scale down what it has summed before."""
    weights, slope = ahead(scratch, _WEIGHTS + query * PITCH), splat(scratch[_SLOPES + query])
    old_peak = peaks = splat(scratch[_PEAKS + query])
    farthest = int(scratch[_POSITIONS + query]) - first
    distance, edge = farthest - lane_numbers(), count % LANES or farthest > a.left or count - 1 - farthest > a.right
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
        weight = softmax_exp2(load(weights, key) - peak, like)
        store(weights, key, weight)
        total += weight
    store(scratch, _TOTALS + query * LANES, total)
    for block in range(_padded(a.dim) // PANEL):
        sums = ahead(scratch, _SUMS + block * _BLOCK + query * PANEL)
        store(sums, 0, load(sums, 0) * kept)
        store(sums, LANES, load(sums, LANES) * kept)


@outlined
def _score_copy(
    k: Address, stride: int, dim: int, key: int, last: bool, queries: int, v: Address, scratch: Address, like: Address
) -> None:
    rows = ahead(scratch, _ROWS)
    for token in range(LANES):
        copy_to_operand(ahead(k, token * stride), dim, ahead(rows, token * PITCH), like)
    _score(as_operand(rows, like), PITCH * per_word(like), dim, key, last, queries, v, stride, scratch, like)


@outlined
def _padded_values(v: Address, stride: int, channels: int, scratch: Address) -> Address:
    rows = retyped(ahead(scratch, _ROWS), v)
    for index in range(0, LANES * PANEL, LANES):
        store(rows, index, load_until(ahead(v, index // PANEL * stride), index % PANEL, channels))
    return rows


@outlined
def _absorb(
    arguments: Address, queries: int, first: int, count: int, starts: Address, upcoming: Address, scratch: Address,
    like: Address, stored: Address,
) -> None:  # fmt: skip
    """The queries take in the keys from `first`, which is a multiple of 16, and the upcoming keys are fetched."""
    a = arguments[0].attending
    for key in range(0, count, LANES):
        k, v, last = at(a.k, stored, starts[key // LANES]), at(a.v, stored, starts[key // LANES]), key + LANES >= count
        if a.dim % (per_word(like) * LANES) or bytes_of(stored) == 1:
            _score_copy(k, a.k_token, a.dim, key, last, queries, v, scratch, like)
        else:
            _score(retyped(k, like), a.k_token, a.dim, key, last, queries, v, a.k_token, scratch, like)
    for query in range(queries):
        _reweigh(a, query, first, count, scratch, like)
    for key in range(0, count, LANES):
        for block in range(_padded(a.dim) // PANEL):
            v, stride = at(a.v, stored, starts[key // LANES] + block * PANEL), a.k_token
            if (block + 1) * PANEL > a.dim:
                v, stride = _padded_values(v, stride, a.dim - block * PANEL, scratch), PANEL
            weights, sums = ahead(scratch, _WEIGHTS + key), ahead(scratch, _SUMS + block * _BLOCK)
            k = at(a.k, stored, upcoming[key // LANES] + block * PANEL)
            multiply_strided(weights, queries, v, stride, min(LANES, count - key), sums, k)


@outlined
def _absorb_all(
    arguments: Address, sequence: int, kv_head: int, queries: int, first: int, stop: int, scratch: Address,
    like: Address, stored: Address,
) -> None:  # fmt: skip
    """In nearly equal runs, so that each fetches about as much as the next will read."""
    a, runs = arguments[0].attending, max(-(-(stop - first) // _KEYS), 1)
    starts, step = retyped(ahead(scratch, _STARTS), int64s(0)), max(-(-(stop - first) // (runs * LANES)), 1) * LANES
    upcoming = ahead(starts, _KEYS // LANES)
    _locate(a, sequence, kv_head, first, min(first + step, stop), starts, stored)
    for key in range(first, stop, step):
        if key + step < stop or sequence + 1 == a.sequences:
            _locate(a, sequence, kv_head, min(key + step, (stop - 1) & -LANES), stop, upcoming, stored)
        else:  # this thread will most likely take the next sequence
            _locate(a, sequence + 1, kv_head, 0, int32s(a.contexts)[sequence + 1], upcoming, stored)
        _absorb(arguments, queries, key, min(step, stop - key), starts, upcoming, scratch, like, stored)
        starts, upcoming = upcoming, starts


@inlined
def _state(d: Decoding, row: int, head: int, piece: int, floats: Address) -> Address:
    a = d.attending
    index = (row * (d.shared_pieces + a.pieces) + d.shared_pieces + piece) * a.kv_heads * a.group + head
    return at(a.work, floats, index * (_padded(a.dim) + _STATE))


@outlined
def _merge(arguments: Address, row: int, head: int, first: int, stop: int, scratch: Address, like: Address) -> None:
    a = arguments[0].attending
    dim = _padded(a.dim)
    peak = sink = sink_score(a, head, like) if a.sinks else -INFINITY
    for piece in range(first, stop):
        peak = max(peak, _state(arguments[0], row, head, piece, scratch)[dim + LANES])
    totals = exp2(splat(sink - peak)) * (1 / LANES) if a.sinks else splat(0.0)
    for piece in range(first, stop):
        state = _state(arguments[0], row, head, piece, scratch)
        share = splat(1.0) if state[dim + LANES] == peak else exp2(splat(state[dim + LANES] - peak))
        store(scratch, (piece - first) * LANES, share)
        totals += share * load(state, dim)
    out, scale = at(a.out, like, (row * a.kv_heads * a.group + head) * a.dim), a.v_scale / max(lane_sum(totals), 1e-30)
    for channel in range(0, a.dim, LANES):
        sums = splat(0.0)
        for piece in range(first, stop):
            sums += load(scratch, (piece - first) * LANES) * load(
                _state(arguments[0], row, head, piece, scratch), channel
            )
        store_until(out, channel, a.dim, sums * scale)


@outlined
def _write_key(arguments: Address, row: int, kv_head: int, scratch: Address, like: Address, stored: Address) -> None:
    p = arguments[0].preparation
    prepare_key(p, row, kv_head, padded_head(p.dim, ahead(scratch, _HEAD)), like, stored)


@outlined
def _begin(arguments: Address, query: int, row: int, head: int, position: int, scratch: Address, like: Address) -> None:
    a, p = arguments[0].attending, arguments[0].preparation
    q = at(a.q, like, row * a.q_row + head * a.q_head)
    if p.table or p.q_gain:  # other pieces read it too, so it cannot change in place
        rotate(p, q, p.q_gain, row, padded_head(a.dim, ahead(scratch, _HEAD)), retyped(ahead(scratch, _ROWS), like))
        q = retyped(ahead(scratch, _ROWS), like)
    copy_to_operand(q, a.dim, ahead(scratch, _QUERIES + query * PITCH), like)
    scratch[_PEAKS + query], scratch[_POSITIONS + query] = LOWEST, position
    scratch[_SLOPES + query] = at(a.slopes, scratch, head)[0] if a.slopes else 0.0
    store(scratch, _TOTALS + query * LANES, 0.0)
    for block in range(_padded(a.dim) // PANEL):
        store(scratch, _SUMS + block * _BLOCK + query * PANEL, 0.0)
        store(scratch, _SUMS + block * _BLOCK + query * PANEL + LANES, 0.0)


@outlined
def _end(arguments: Address, query: int, row: int, head: int, piece: int, scratch: Address) -> None:
    a = arguments[0].attending
    dim, state = _padded(a.dim), _state(arguments[0], row, head, piece, scratch)
    for channel in range(0, dim, LANES):
        store(state, channel, load(scratch, _SUMS + channel // PANEL * _BLOCK + query * PANEL + channel % PANEL))
    store(state, dim, load(scratch, _TOTALS + query * LANES))
    state[dim + LANES] = scratch[_PEAKS + query]


@outlined
def _fetch_first(
    arguments: Address, row: int, kv_head: int, sequence: int, first: int, stop: int, like: Address, stored: Address
) -> None:
    """Some keys, and one row's heads, which another core may have made."""
    a = arguments[0].attending
    _fetch(at(a.q, like, row * a.q_row + kv_head * a.group * a.q_head), a.q_head, a.dim, 0, a.group)
    if arguments[0].preparation.slots:
        fetch_key(arguments[0].preparation, row, kv_head, like, stored)
    for key in range(first, stop, LANES):
        _fetch(at(a.k, stored, _key_start(a, sequence, kv_head, key)), a.k_token, a.dim, 0, LANES)


@outlined
def _shared_length(arguments: Address, sequence: int) -> int:
    d = arguments[0]
    for group in range(d.attending.sequences // 2):
        for member in range(int32s(d.group_starts)[group], int32s(d.group_starts)[group + 1]):
            if int32s(d.members)[member] == sequence:
                return int32s(d.shared_lengths)[group]
    return 0


@outlined
def _attend_shared(arguments: Address, task: int, scratch: Address, like: Address, stored: Address) -> None:
    """There is a task for each member, but one in every few does the work of those that follow it."""
    d, a, group = arguments[0], arguments[0].attending, 0
    member, (kv_head, piece) = task % a.sequences, divmod(task // a.sequences, d.shared_pieces)
    starts, members, at_once = int32s(d.group_starts), ahead(int32s(d.members), member), _MOST_QUERIES // a.group
    while group < a.sequences // 2 and starts[group + 1] <= member:
        group += 1
    if group == a.sequences // 2 or (member - starts[group]) % at_once:
        return
    queries, pages = min(at_once, starts[group + 1] - member) * a.group, int32s(d.shared_lengths)[group] // LANES
    first, stop = pages * piece // d.shared_pieces * LANES, pages * (piece + 1) // d.shared_pieces * LANES
    for query in range(queries):
        sequence, head = members[query // a.group], kv_head * a.group + query % a.group
        _begin(
            arguments,
            query,
            np.int64(int32s(a.starts)[sequence]),
            head,
            int32s(a.contexts)[sequence] - 1,
            scratch,
            like,
        )
    _absorb_all(arguments, np.int64(members[0]), kv_head, queries, first, stop, scratch, like, stored)
    for query in range(queries):
        row, head = np.int64(int32s(a.starts)[members[query // a.group]]), kv_head * a.group + query % a.group
        _end(arguments, query, row, head, piece - d.shared_pieces, scratch)


def _attend_piece(arguments: Address, task: int, scratch: Address, like: Address, stored: Address) -> None:
    """Sequences vary fastest, so that every thread gets its share of the long ones and of the padding."""
    d, a = arguments[0], arguments[0].attending
    if d.takes_shared:
        _attend_shared(arguments, task, scratch, like, stored)
        return
    sequence, (kv_head, piece) = task % a.sequences, divmod(task // a.sequences, a.pieces)
    first_row, context = np.int64(int32s(a.starts)[sequence]), int32s(a.contexts)[sequence]
    rows, heads = int32s(a.starts)[sequence + 1] - first_row, range(kv_head * a.group, (kv_head + 1) * a.group)
    shared = _shared_length(arguments, sequence) if d.shared_pieces else 0
    oldest = max(context - rows - a.left, shared) & -LANES
    pieces = min(max((context - oldest) // _SHORTEST_PIECE, 1), a.pieces)
    if piece >= pieces or not rows:
        return
    length = -(-(context - oldest) // (pieces * LANES)) * LANES
    first, stop = oldest + piece * length, min(oldest + (piece + 1) * length, context)
    if first or not sequence or scratch[-1] != task:  # the task before did not foresee this one
        _fetch_first(arguments, first_row, kv_head, sequence, first, min(first + _KEYS, stop), like, stored)
    if sequence + 1 < a.sequences and int32s(a.starts)[sequence + 2] > first_row + rows:
        _fetch_first(arguments, first_row + rows, kv_head, sequence + 1, 0, 0, like, stored)
    scratch[-1] = task + 1
    for key in range(max(first, context - rows), stop if d.preparation.slots else 0):
        _write_key(arguments, first_row + rows - context + key, kv_head, scratch, like, stored)
    for first_query in range(0, rows * a.group, _MOST_QUERIES):
        queries = min(_MOST_QUERIES, rows * a.group - first_query)
        for query in range(queries):
            token, member = divmod(first_query + query, a.group)
            _begin(arguments, query, first_row + token, heads.start + member, context - rows + token, scratch, like)
        _absorb_all(arguments, sequence, kv_head, queries, first, stop, scratch, like, stored)
        for query in range(queries):
            token, member = divmod(first_query + query, a.group)
            _end(arguments, query, first_row + token, heads.start + member, piece, scratch)
    if pieces > 1:
        if fetch_add(int64s(d.arrivals), sequence * a.kv_heads + kv_head, 1) < pieces - 1:
            return
        int64s(d.arrivals)[sequence * a.kv_heads + kv_head] = 0
    for row in range(first_row, first_row + rows):
        for head in heads:
            _merge(arguments, row, head, -d.shared_pieces if shared else 0, pieces, scratch, like)


class _Plan(NamedTuple):
    batch: Batch
    states: Tensor
    arrivals: Tensor
    pieces: int
    shared_pieces: int


class DecodeAttention(AttentionKernel):
    claims: ClassVar[tuple[Claim, ...]] = (Claim(PagedAttention, *SCORING_FIELDS, *PAGING_FIELDS),)
    kinds = RowKind.DECODE | RowKind.VERIFY
    reads_shared_once = True

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._task = self.task(_attend_piece, Decoding, stored_dtype(self.op))
        self.reads_shared_once = self.op.window is None and self.op.heads <= _MOST_QUERIES // 2 * self.op.kv_heads

    def _pieces(self, groups: int) -> int:
        threads = self.team.threads
        return 1 if groups >= 4 * threads else threads // math.gcd(groups, threads)

    def plan(self, batch: Batch) -> _Plan:
        op, verifies = self.op, RowKind.VERIFY in batch.kind
        # All but one of a recorded verify step's sequences may be padding.
        pieces = self._pieces(op.kv_heads * (1 if verifies else batch.sequences))
        shares = self.reads_shared_once and batch.shared and len(batch.shared.members) == batch.sequences == batch.rows
        shared_pieces = self._pieces(op.kv_heads) if shares else 0
        shape = batch.rows, shared_pieces + pieces, op.heads, op.head_dim + -op.head_dim % PANEL + _STATE
        arrivals = torch.zeros(batch.sequences, op.kv_heads, dtype=torch.int64)
        return _Plan(batch, self.team.empty(shape, torch.float32), arrivals, pieces, shared_pieces)

    def preparation(self, batch: Batch, steps: Steps, tensors: Tensors) -> tuple[float, ...]:
        return (0,) * len(Preparation._fields)

    def run(self, plan: _Plan, steps: Steps, *tensors: Tensor) -> Tensors:
        batch, states, arrivals, pieces, shared_pieces = plan
        attending, out = self.describe(batch, steps[-1], tensors, states, pieces)
        addresses = map(address, (arrivals, *(batch.shared or [None] * 3)))
        arguments = (*attending, *self.preparation(batch, steps, tensors), *addresses, shared_pieces)
        calls = [(arrivals.numel() * shared_pieces, 1), (arrivals.numel() * pieces, 0)]
        self.team.run(*(self._task.call(tasks, (*arguments, takes_shared)) for tasks, takes_shared in calls if tasks))
        return (out,)


class DecodeLayer(DecodeAttention):
    claims = (
        Claim(HeadNorm, "offset", optional=True),
        Claim(Rope, *ROPE_FIELDS, optional=True),
        Claim(CacheWrite, *PAGING_FIELDS),
        *DecodeAttention.claims,
    )

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        if ops[1] and ops[1].only:
            yield "needs a rope that turns both queries and keys"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._heads = PrepareHeads(ops[:-1], platform)

    def preparation(self, batch: Batch, steps: Steps, tensors: Tensors) -> tuple[float, ...]:
        return self._heads.describe(batch.plan(self._heads), steps[:-1], tensors)
