"""Flash attention for any ragged batch, over pages or over dense keys.

A task takes 32 (token, head) pairs of one KV head, and lays them along the lanes. Keys and values are then the left
operands, read row by row as they lie, and the softmax needs no sum across lanes.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Attention, PagedAttention, Tensors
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
    copy_to_operand,
    group_of,
    multiply,
    multiply_transposed,
)
from polyport_backends.cpu.vectors import (
    INFINITY,
    LANES,
    Address,
    Vector,
    ahead,
    at,
    bfloat16_pairs,
    exp2,
    if_less,
    int32s,
    int64s,
    load,
    load_until,
    maximum,
    splat,
    store,
    store_until,
    transpose,
)
from polyport_platforms.cpu.native import inlined

_KEYS = 96
# Where each buffer starts in a thread's scratch.
_ROWS = 0
_VALUES = _ROWS + _KEYS * PITCH
_QUERIES = _VALUES + _KEYS * PITCH
_SUMS = _QUERIES + MOST_WORDS * PANEL
_SCORES = _SUMS + MOST_WORDS * PANEL
_WEIGHTS = _SCORES + _KEYS * PANEL
_PEAKS, _TOTALS, _POSITIONS, _SLOPES = (_WEIGHTS + (_KEYS + index) * PANEL for index in range(4))


@inlined
def _store_two(words: Address, pitch: int, key: int, first: Vector, second: Vector, like: Address) -> None:
    """The vectors of two neighbouring keys, in an operand whose depth is the keys."""
    if group_of(as_operand(words, like)) == 2:
        store(words, key // 2 * pitch, bfloat16_pairs(first, second))
    else:
        store(words, key * pitch, first)
        store(words, (key + 1) * pitch, second)


@inlined
def _gather(
    a: Attending, sequence: int, kv_head: int, base: int, first: int, count: int, scratch: Address, like: Address
) -> None:
    """One tile of keys and values, from their pages into operands. `first` and the page size are even."""
    start, in_page = 0, a.page_size
    for key in range(0, count, 2):
        if in_page >= a.page_size:
            start = page_start(a, sequence, first + key) if a.pages else 0
            in_page = (base + first + key) % a.page_size
        k = at(a.k, like, start + in_page * a.k_token + kv_head * a.k_head)
        v = at(a.v, like, start + in_page * a.v_token + kv_head * a.v_head)
        partner = min(1, count - 1 - key)  # an odd last key is read twice, and weighted once
        copy_to_operand(k, a.dim, ahead(scratch, _ROWS + key * PITCH))
        copy_to_operand(ahead(k, partner * a.k_token), a.dim, ahead(scratch, _ROWS + (key + 1) * PITCH))
        for channel in range(0, a.dim, LANES):
            own, other = load_until(v, channel, a.dim), load_until(ahead(v, partner * a.v_token), channel, a.dim)
            _store_two(ahead(scratch, _VALUES + channel), PITCH, key, own, other, like)
        in_page += 2


@inlined
def _reweigh(a: Attending, lane: int, first: int, count: int, edge: bool, scratch: Address, like: Address) -> None:
    """Turn one vector of queries' products into weights, and scale down what was summed before."""
    old_peak = peak = load(scratch, _PEAKS + lane)
    distance, slopes = load(scratch, _POSITIONS + lane) - first, load(scratch, _SLOPES + lane)
    scores = ahead(scratch, _SCORES + lane)
    for key in range(count):
        score = shape_scores(a, load(scores, key * PANEL), distance, slopes)
        if edge:
            score = if_less(a.left, distance, -INFINITY, if_less(distance, -a.right, -INFINITY, score))
        store(scores, key * PANEL, score)
        peak = maximum(peak, score)
        distance -= 1
    if count % 2:
        store(scores, count * PANEL, -INFINITY)
    kept = exp2(old_peak - peak)
    total = load(scratch, _TOTALS + lane) * kept
    for key in range(0, count, 2):
        own, other = exp2(load(scores, key * PANEL) - peak), exp2(load(scores, (key + 1) * PANEL) - peak)
        total += own + other
        _store_two(ahead(scratch, _WEIGHTS + lane), PANEL, key, own, other, like)
    store(scratch, _PEAKS + lane, peak)
    store(scratch, _TOTALS + lane, total)
    for channel in range(a.dim):
        store(scratch, _SUMS + channel * PANEL + lane, load(scratch, _SUMS + channel * PANEL + lane) * kept)


@inlined
def attend_tile(
    a: Attending, task: int, scratch: Address, like: Address, multiply: Any, multiply_transposed: Any
) -> None:
    work = int64s(a.work + task * 32)
    sequence, kv_head, first_pair, first_key = work[0], work[1], work[2], work[3]
    first_row, context = int32s(a.starts)[sequence], int32s(a.contexts)[sequence]
    rows = int32s(a.starts)[sequence + 1] - first_row
    pairs, depth = min(PANEL, rows * a.group - first_pair), a.dim + -a.dim % LANES

    for lane in range(PANEL):
        token, member = divmod(first_pair + min(lane, pairs - 1), a.group)
        head = kv_head * a.group + member
        copy_to_operand(
            at(a.q, like, (first_row + token) * a.q_row + head * a.q_head), a.dim, ahead(scratch, lane * PITCH)
        )
        scratch[_POSITIONS + lane] = context - rows + token
        scratch[_SLOPES + lane] = at(a.slopes, scratch, head)[0] if a.slopes else 0.0
        scratch[_PEAKS + lane] = sink_score(a, head, like) if a.sinks else LOWEST
        scratch[_TOTALS + lane] = 1.0 if a.sinks else 0.0
    for lane in range(0, PANEL, LANES):
        for word in range(0, depth // group_of(as_operand(scratch, like)), LANES):
            transpose(ahead(scratch, lane * PITCH + word), PITCH, ahead(scratch, _QUERIES + word * PANEL + lane), PANEL)
    for index in range(0, depth * PANEL, LANES):
        store(scratch, _SUMS + index, splat(0.0))

    earliest, latest = (context - rows + first_pair // a.group), context - rows + (first_pair + pairs - 1) // a.group
    stop = min(latest + a.right + 1, context)
    for first in range(max(earliest - a.left, 0) // 2 * 2, stop, _KEYS):
        count = min(_KEYS, stop - first)
        _gather(a, sequence, kv_head, first_key, first, count, scratch, like)
        multiply(
            scratch, count, as_operand(ahead(scratch, _QUERIES), like), depth, ahead(scratch, _SCORES), False, like
        )
        edge = first < latest - a.left or first + count - 1 > earliest + a.right
        for lane in range(0, PANEL, LANES):
            _reweigh(a, lane, first, count, edge, scratch, like)
        weights = as_operand(ahead(scratch, _WEIGHTS), like)
        multiply_transposed(ahead(scratch, _VALUES), a.dim, weights, count + count % 2, ahead(scratch, _SUMS), like)

    for lane in range(0, PANEL, LANES):
        for channel in range(0, depth, LANES):
            transpose(
                ahead(scratch, _SUMS + channel * PANEL + lane), PANEL, ahead(scratch, lane * PITCH + channel), PITCH
            )
    for lane in range(pairs):
        token, member = divmod(first_pair + lane, a.group)
        out = at(a.out, like, (((first_row + token) * a.kv_heads + kv_head) * a.group + member) * a.dim)
        share = 1 / scratch[_TOTALS + lane]
        for channel in range(0, a.dim, LANES):
            store_until(out, channel, a.dim, load(scratch, lane * PITCH + channel) * share)


def _attend_tile(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    attend_tile(arguments[0], task, scratch, like, multiply, multiply_transposed)


class _FlashAttention(AttentionKernel):
    function: Any = _attend_tile
    recorded_by = frozenset()  # the count of tasks follows the lengths

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._task = self.task(type(self).function, Attending)

    def plan(self, batch: Batch) -> tuple[Batch, Tensor]:
        """A row for each task: sequence, KV head, first pair, and the row of the sequence's first dense key."""
        [op], contexts = self.ops, batch.host_context_lens
        tiles = -(-batch.host_query_lens * (op.heads // op.kv_heads) // PANEL) * (contexts > 0)
        counts = tiles * op.kv_heads
        sequence = np.repeat(np.arange(batch.sequences), counts)
        kv_head, tile = np.divmod(np.arange(len(sequence)) - (counts.cumsum() - counts)[sequence], tiles[sequence])
        first_keys = (contexts.cumsum() - contexts) * isinstance(op, Attention)
        return batch, torch.from_numpy(np.stack([sequence, kv_head, tile * PANEL, first_keys[sequence]], 1))

    def run(self, plan: tuple[Batch, Tensor], steps: Steps, *tensors: Tensor) -> Tensors:
        batch, work = plan
        arguments, out = self.describe(batch, steps[0], tensors, work)
        self.team.run(self._task.call(work.shape[0], arguments))
        return (out,)


class PromptAttention(_FlashAttention):
    claims = (Claim(PagedAttention, *SCORING_FIELDS, "layout", "page_size"),)


class DenseAttention(_FlashAttention):
    claims = (Claim(Attention, *SCORING_FIELDS),)
