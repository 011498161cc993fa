"""Flash attention for any ragged batch, over pages or over dense keys.

A panel is 32 (token, head) pairs of one KV head, laid along the lanes. Keys and values are then the left operands, and
the softmax needs no sum across lanes. A task takes a few panels, which share the gathering of keys and values.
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
    PAGING_FIELDS,
    SCORING_FIELDS,
    Attending,
    AttentionKernel,
    page_start,
    shape_scores,
    sink_score,
    softmax_exp2,
)
from polyport_backends.cpu.kernel import stored_dtype
from polyport_backends.cpu.operands import MOST_WORDS, PITCH, as_operand, copy_to_operand, per_word
from polyport_backends.cpu.panels import PANEL
from polyport_backends.cpu.tiles import multiply, multiply_transposed
from polyport_backends.cpu.vectors import (
    INFINITY,
    LANES,
    LOG2_E,
    Address,
    Vector,
    ahead,
    at,
    bfloat16_pairs,
    bytes_of,
    exp2,
    if_less,
    int32s,
    int64s,
    load,
    load_until,
    maximum,
    prefetch,
    splat,
    store,
    store_until,
    transpose,
)
from polyport_platforms.cpu.native import inlined, prefetch_to_write

_KEYS, _MOST_PANELS = 96, 6
"""Taken at once."""
_TASKS_PER_THREAD = 8
# Where each buffer starts in a thread's scratch.
_ROWS = 0
_VALUES = _ROWS + _KEYS * PITCH
_SPARE = _VALUES + _KEYS * PITCH
_SCORES = _SPARE + PANEL * PITCH
_WEIGHTS = _SCORES + _KEYS * PANEL
_PANELS = _WEIGHTS + _KEYS * PANEL
# And in each panel's part of it.
_PEAKS, _TOTALS, _POSITIONS, _SLOPES, _QUERIES = range(0, 5 * PANEL, PANEL)
_SUMS = _QUERIES + MOST_WORDS * PANEL
_PANEL_FLOATS = _SUMS + MOST_WORDS * PANEL


@inlined
def _store_two(words: Address, pitch: int, key: int, first: Vector, second: Vector, like: Address) -> None:
    """The vectors of two neighbouring keys, in an operand whose depth is the keys."""
    if per_word(like) == 2:
        store(words, key // 2 * pitch, bfloat16_pairs(first, second))
    else:
        store(words, key * pitch, first)
        store(words, (key + 1) * pitch, second)


@inlined
def _gather(
    a: Attending, sequence: int, kv_head: int, base: int, first: int, count: int, scratch: Address, like: Address,
    stored: Address,
) -> None:  # fmt: skip
    """One tile of keys and values, from their pages into operands. `first` and the page size are even."""
    start, in_page = 0, a.page_size
    for key in range(0, count, 2):
        if in_page >= a.page_size:
            start = page_start(a, sequence, first + key) if a.pages else 0
            in_page = (base + first + key) % a.page_size
        k = at(a.k, stored, start + in_page * a.k_token + kv_head * a.k_head)
        v = at(a.v, stored, start + in_page * a.v_token + kv_head * a.v_head)
        partner = min(1, count - 1 - key)  # an odd last key is read twice, and weighted once
        copy_to_operand(k, a.dim, ahead(scratch, _ROWS + key * PITCH), like)
        copy_to_operand(ahead(k, partner * a.k_token), a.dim, ahead(scratch, _ROWS + (key + 1) * PITCH), like)
        for channel in range(0, a.dim, LANES):
            own, other = load_until(v, channel, a.dim), load_until(ahead(v, partner * a.v_token), channel, a.dim)
            _store_two(ahead(scratch, _VALUES + channel), PITCH, key, own, other, like)
        in_page += 2


@inlined
def _fetch(a: Attending, sequence: int, kv_head: int, base: int, first: int, stop: int, stored: Address) -> None:
    start, in_page = 0, a.page_size
    for key in range(first, stop):
        if in_page >= a.page_size:
            start, in_page = page_start(a, sequence, key) if a.pages else 0, (base + key) % a.page_size
        for channel in range(0, a.dim, 64 // bytes_of(stored)):
            prefetch(at(a.k, stored, start + in_page * a.k_token + kv_head * a.k_head), channel)
            prefetch(at(a.v, stored, start + in_page * a.v_token + kv_head * a.v_head), channel)
        in_page += 1


@inlined
def _reweigh(a: Attending, own: Address, first: int, count: int, inside: int, scratch: Address, like: Address) -> None:
    """Turn one vector of queries' products into weights, and scale down what was summed before.

    All these queries see the keys before `inside`.
    """
    scores, shaped = ahead(scratch, _SCORES), a.softcap or a.slopes or a.scale <= 0
    for key in range(0 if shaped else inside, count):
        score, distance = load(scores, key * PANEL), load(own, _POSITIONS) - (first + key)
        if shaped:
            score = shape_scores(a, score, distance, load(own, _SLOPES))
        store(scores, key * PANEL, if_less(a.left, distance, -INFINITY, if_less(distance, -a.right, -INFINITY, score)))
    if count % 2:
        store(scores, count * PANEL, -INFINITY)
    factor, even, odd = splat(1.0 if shaped else a.scale * LOG2_E), splat(-INFINITY), splat(-INFINITY)
    for key in range(0, count, 2):
        even, odd = maximum(even, load(scores, key * PANEL)), maximum(odd, load(scores, (key + 1) * PANEL))
    peak = maximum(load(own, _PEAKS), maximum(even, odd) * factor)
    kept = exp2(load(own, _PEAKS) - peak)
    total = load(own, _TOTALS) * kept
    for key in range(0, count, 2):
        even = softmax_exp2(load(scores, key * PANEL) * factor - peak, like)
        odd = softmax_exp2(load(scores, (key + 1) * PANEL) * factor - peak, like)
        total += even + odd
        _store_two(ahead(scratch, _WEIGHTS), PANEL, key, even, odd, like)
    store(own, _PEAKS, peak)
    store(own, _TOTALS, total)
    for index in range(_SUMS, _SUMS + a.dim * PANEL, PANEL):
        store(own, index, load(own, index) * kept)


@inlined
def _query(a: Attending, row: int, kv_head: int, pair: int, like: Address) -> Address:
    token, member = divmod(pair, a.group)
    return at(a.q, like, (row + token) * a.q_row + (kv_head * a.group + member) * a.q_head)


@inlined
def _output(a: Attending, row: int, kv_head: int, pair: int, like: Address) -> Address:
    token, member = divmod(pair, a.group)
    return at(a.out, like, (((row + token) * a.kv_heads + kv_head) * a.group + member) * a.dim)


@inlined
def _begin(
    a: Attending, row: int, kv_head: int, first: int, stop: int, position: int, own: Address, scratch: Address,
    like: Address,
) -> None:  # fmt: skip
    """A panel's queries and state. `row` and `position` are those of the sequence's first token in this step."""
    depth = a.dim + -a.dim % LANES
    for lane in range(PANEL):
        pair = min(first + lane, stop - 1)
        head = kv_head * a.group + pair % a.group
        copy_to_operand(_query(a, row, kv_head, pair, like), a.dim, ahead(scratch, lane * PITCH), like)
        own[_POSITIONS + lane] = position + pair // a.group
        own[_SLOPES + lane] = at(a.slopes, scratch, head)[0] if a.slopes else 0.0
        own[_PEAKS + lane] = sink_score(a, head, like) if a.sinks else LOWEST
        own[_TOTALS + lane] = 1.0 if a.sinks else 0.0
    for lane in range(0, PANEL, LANES):
        for word in range(0, depth // per_word(like), LANES):
            transpose(ahead(scratch, lane * PITCH + word), PITCH, ahead(own, _QUERIES + word * PANEL + lane), PANEL)
    for index in range(0, depth * PANEL, LANES):
        store(own, _SUMS + index, 0.0)


@inlined
def _end(
    a: Attending, row: int, kv_head: int, first: int, stop: int, own: Address, scratch: Address, like: Address
) -> None:
    for pair in range(first, min(first + PANEL, stop)):
        for channel in range(0, a.dim, 64 // bytes_of(like)):
            prefetch_to_write(_output(a, row, kv_head, pair, like), channel)
    for lane in range(0, PANEL, LANES):
        store(own, _TOTALS + lane, a.v_scale / load(own, _TOTALS + lane))
        for channel in range(0, a.dim, LANES):
            transpose(ahead(own, _SUMS + channel * PANEL + lane), PANEL, ahead(scratch, lane * PITCH + channel), PITCH)
    for lane in range(min(PANEL, stop - first)):
        out = _output(a, row, kv_head, first + lane, like)
        for channel in range(0, a.dim, LANES):
            store_until(out, channel, a.dim, load(scratch, lane * PITCH + channel) * own[_TOTALS + lane])


@inlined
def attend_tile(
    a: Attending, task: int, scratch: Address, like: Address, stored: Address, multiply: Any, multiply_transposed: Any
) -> None:
    work = int64s(a.work + task * 32)
    sequence, kv_head, first_pair, first_key = work[0], work[1], work[2], work[3]
    row, context = int32s(a.starts)[sequence], int32s(a.contexts)[sequence]
    rows = int32s(a.starts)[sequence + 1] - row
    stop_pair, position = min(first_pair + a.pieces * PANEL, rows * a.group), context - rows
    panels, depth = -(-(stop_pair - first_pair) // PANEL), a.dim + -a.dim % LANES
    start = max(position + first_pair // a.group - a.left, 0) // 2 * 2
    stop = min(position + (stop_pair - 1) // a.group + a.right + 1, context)

    for pair in range(first_pair, stop_pair):
        for channel in range(0, a.dim, 64 // bytes_of(like)):
            prefetch(_query(a, row, kv_head, pair, like), channel)
    _fetch(a, sequence, kv_head, first_key, start, min(start + _KEYS, stop), stored)
    for panel in range(panels):
        own = ahead(scratch, _PANELS + panel * _PANEL_FLOATS)
        _begin(a, row, kv_head, first_pair + panel * PANEL, stop_pair, position, own, scratch, like)

    for first in range(start, stop, _KEYS):
        _gather(a, sequence, kv_head, first_key, first, min(_KEYS, stop - first), scratch, like, stored)
        for panel in range(panels):
            upcoming = first + _KEYS + _KEYS * panel // panels
            _fetch(a, sequence, kv_head, first_key, upcoming, min(upcoming + _KEYS // panels, stop), stored)
            own = ahead(scratch, _PANELS + panel * _PANEL_FLOATS)
            earliest, latest = int(own[_POSITIONS]), int(own[_POSITIONS + PANEL - 1])
            count = min(_KEYS, stop - first, latest + a.right + 1 - first)
            if count <= 0 or first + count <= earliest - a.left:
                continue
            multiply(
                scratch, count, as_operand(ahead(own, _QUERIES), like), depth, ahead(scratch, _SCORES), False, like
            )
            inside = 0 if first < latest - a.left else max(earliest + a.right + 1 - first, 0)
            for lane in range(0, PANEL, LANES):
                _reweigh(a, ahead(own, lane), first, count, inside, ahead(scratch, lane), like)
            values, weights = ahead(scratch, _VALUES), as_operand(ahead(scratch, _WEIGHTS), like)
            multiply_transposed(
                values, a.dim, weights, count + count % 2, ahead(own, _SUMS), ahead(scratch, _SPARE), like
            )

    for panel in range(panels):
        own = ahead(scratch, _PANELS + panel * _PANEL_FLOATS)
        _end(a, row, kv_head, first_pair + panel * PANEL, stop_pair, own, scratch, like)


def _attend_tile(arguments: Address, task: int, scratch: Address, like: Address, stored: Address) -> None:
    attend_tile(arguments[0], task, scratch, like, stored, multiply, multiply_transposed)


class _FlashAttention(AttentionKernel):
    function: Any = _attend_tile
    recorded_by = frozenset()  # the count of tasks follows the lengths

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._task = self.task(type(self).function, Attending, stored_dtype(self.op))

    def plan(self, batch: Batch) -> tuple[Batch, Tensor, int]:
        """A row for each task: sequence, KV head, first pair, and the row of the sequence's first dense key.

        Later pairs see more keys, so they come first, and the last tasks to be taken are short.
        """
        op, contexts = self.op, batch.host_context_lens
        panels = min(max(batch.rows * op.heads // (PANEL * _TASKS_PER_THREAD * self.team.threads), 1), _MOST_PANELS)
        tiles = -(-batch.host_query_lens * (op.heads // op.kv_heads) // (panels * PANEL)) * (contexts > 0)
        counts = tiles * op.kv_heads
        sequence = np.repeat(np.arange(batch.sequences), counts)
        kv_head, tile = np.divmod(counts.cumsum()[sequence] - 1 - np.arange(len(sequence)), tiles[sequence])
        first_keys = (contexts.cumsum() - contexts) * isinstance(op, Attention)
        work = np.stack([sequence, kv_head, tile * panels * PANEL, first_keys[sequence]], 1)
        return batch, torch.from_numpy(work), panels

    def run(self, plan: tuple[Batch, Tensor, int], steps: Steps, *tensors: Tensor) -> Tensors:
        batch, work, panels = plan
        arguments, out = self.describe(batch, steps[0], tensors, work, panels)
        self.team.run(self._task.call(work.shape[0], arguments))
        return (out,)


class PromptAttention(_FlashAttention):
    claims = (Claim(PagedAttention, *SCORING_FIELDS, *PAGING_FIELDS),)


class DenseAttention(_FlashAttention):
    claims = (Claim(Attention, *SCORING_FIELDS),)
