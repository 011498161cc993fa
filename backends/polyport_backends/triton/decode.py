"""Split-KV attention for decoding, with head norm, rope and the cache write fused in, and for verifying drafts.

Contexts are cut into pieces of about equal length, so that ragged batches and single long sequences both fill the
chip. Whichever piece of a head finishes last merges them all, which saves a launch.
A few tokens of a verifying sequence share a tile, and so its loads. Each such run then counts as a sequence here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import PagedAttention, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.triton.heads import Strides, cache_offset, load_heads, store_heads
from polyport_backends.triton.launch import await_inputs, ceil_div, let_next_start, power_of_two, weight_of
from polyport_backends.triton.ragged import find_tile, tile_count
from polyport_backends.triton.rotary import PREPARATION, RotatingKernel, head_factors, load_rotated, write_cache
from polyport_backends.triton.softmax import (
    LOWEST,
    SCORING_FIELDS,
    Scoring,
    absorb,
    absorb_sinks,
    reweigh,
    shape_scores,
)

_PIECE_FIELDS = tl.constexpr(8)
"""A piece is (sequence, start, stop, context, the sequence's first piece, its count of pieces), padded."""


@dataclass(frozen=True)
class Tiling:
    keys: int
    tokens: int
    queries: int
    """The tokens times the group of query heads, padded to what a matrix unit takes."""
    group: int
    """The same, padded only to a power of two."""
    merged_at_once: int
    warps: int
    stages: int


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=["STARTS", "CONTEXTS"])
def _list_runs(STARTS: tl.tensor, CONTEXTS: tl.tensor, sequences: tl.tensor, RUNS: tl.tensor, T: tl.constexpr) -> None:
    """Four lists: each run's context, sequence, first row and count of tokens."""
    run, runs = tl.program_id(0), tl.num_programs(0)
    sequence, first_row, rows, first = find_tile(STARTS, sequences, run, T.tokens)
    count, context = tl.minimum(rows - first, T.tokens), tl.load(CONTEXTS + sequence)
    tl.store(RUNS + run, tl.where((count > 0) & (context > 0), context - rows + first + count, 0))
    tl.store(RUNS + runs + run, sequence)
    tl.store(RUNS + 2 * runs + run, first_row + first)
    tl.store(RUNS + 3 * runs + run, count)


@triton.jit(do_not_specialize=["sequences", "spare"], do_not_specialize_on_alignment=["CONTEXTS"])
def _cut(
    CONTEXTS: tl.tensor, PIECES: tl.tensor, sequences: tl.tensor, spare: tl.tensor, LEFT: tl.constexpr, T: tl.constexpr
) -> None:
    """Describe one piece. There are at most `sequences + spare`, and an unused one has a count of 0."""
    piece, lanes = tl.program_id(0), tl.arange(0, 512)
    visible = tl.zeros((), tl.int64)
    for first in range(0, sequences, 512):
        visible += tl.sum(tl.minimum(tl.load(CONTEXTS + first + lanes, first + lanes < sequences, 0), LEFT + 1))
    most_tiles = tl.maximum(tl.cdiv(visible, spare * T.keys), 1).to(tl.int32)
    record = PIECES + piece * _PIECE_FIELDS + 0 * lanes
    earlier = 0
    for first in range(0, sequences, 512):
        contexts = tl.load(CONTEXTS + first + lanes, first + lanes < sequences, 0)
        tiles = tl.cdiv(tl.minimum(contexts, LEFT + 1), T.keys)
        counts = tl.cdiv(tiles, most_tiles)
        length = tl.cdiv(tiles, tl.maximum(counts, 1)) * T.keys
        firsts = earlier + tl.cumsum(counts, 0) - counts
        starts = tl.maximum(contexts - 1 - LEFT, 0) + (piece - firsts) * length
        owner = (firsts <= piece) & (piece < firsts + counts)
        tl.store(record, first + lanes, owner)
        tl.store(record + 1, starts, owner)
        tl.store(record + 2, tl.minimum(starts + length, contexts), owner)
        tl.store(record + 3, contexts, owner)
        tl.store(record + 4, firsts, owner)
        tl.store(record + 5, counts, owner)
        earlier += tl.sum(counts)
    tl.store(PIECES + piece * _PIECE_FIELDS + 5, 0, piece >= earlier)


@triton.jit
def _load_pages(
    KEYS: tl.tensor, VALUES: tl.tensor, PAGES: tl.tensor, key_at: tl.tensor, stop: tl.tensor, head: tl.tensor,
    H: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    at = cache_offset(tl.load(PAGES + key_at // H.page_size, key_at < stop, 0), key_at, head, H)
    return load_heads(KEYS + at, key_at < stop, H), load_heads(VALUES + at, key_at < stop, H)


@triton.jit
def _absorb_tile(
    state: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, key_at: tl.tensor, stop: tl.tensor,
    query_at: tl.tensor, SLOPES: tl.tensor, heads: tl.tensor, S: tl.constexpr, T: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    distance, visible = query_at - key_at[None, :], key_at[None, :] < stop
    if T.tokens > 1:
        visible &= (distance >= 0) & (distance <= S.left)
    scores = shape_scores(tl.dot(q, tl.trans(k), input_precision="ieee"), distance, SLOPES, heads, S)
    return absorb(state[0], state[1], state[2], tl.where(visible, scores, -float("inf")), v)


@triton.jit
def _members(SIZE: tl.constexpr, tokens: tl.tensor, kv_head: tl.tensor, H: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """For each query of a tile: its token and head, its place among a piece's results, and whether it is real."""
    index = tl.arange(0, SIZE)
    members = tl.minimum(index, tokens * H.group - 1)
    place = kv_head * (T.tokens * H.group) + members
    if T.tokens > 1:
        token, head = members // H.group, kv_head * H.group + members % H.group
    else:
        token, head = 0, place
    return token, head, place, index < tokens * H.group


@triton.jit
def _merge(
    PARTS: tl.tensor, LOG_TOTALS: tl.tensor, OUT: tl.tensor, first: tl.tensor, count: tl.tensor, kv_head: tl.tensor,
    tokens: tl.tensor, H: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    token, heads, place, real = _members(T.group, tokens, kv_head, H, T)
    peak, total = tl.full((T.group,), LOWEST, tl.float32), tl.full((T.group,), 0, tl.float32)
    sums = tl.full((T.group, H.tile_dim), 0, tl.float32)
    for start in range(0, count, T.merged_at_once):
        pieces = start + tl.arange(0, T.merged_at_once)[None, :]
        at = (first + tl.minimum(pieces, count - 1)) * (T.tokens * H.heads) + place[:, None]
        # Past this processor's own cache, which other processors' stores do not update.
        scores = tl.load(LOG_TOTALS + at, cache_modifier=".cg")
        parts = tl.load(PARTS + at[:, :, None] * H.tile_dim + tl.arange(0, H.tile_dim), cache_modifier=".cg")
        peak, total, sums, weights = reweigh(peak, total, sums, tl.where(pieces < count, scores, -float("inf")))
        sums += tl.sum(weights[:, :, None] * parts, 1)
    store_heads(OUT + (token * H.heads + heads) * H.dim, sums / total[:, None], real, H)


@triton.jit(do_not_specialize=["table_width", "runs"], do_not_specialize_on_alignment=["PAGES", "SLOTS"])
def _attend(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, OUT: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor,
    Q_GAIN: tl.tensor, K_GAIN: tl.tensor, SLOPES: tl.tensor, SINKS: tl.tensor,
    PAGES: tl.tensor, table_width: tl.tensor, SLOTS: tl.tensor, ANGLES: tl.tensor,
    PIECES: tl.tensor, PARTS: tl.tensor, LOG_TOTALS: tl.tensor, ARRIVALS: tl.tensor, RUNS: tl.tensor,
    runs: tl.tensor, STRIDES: tl.constexpr, H: tl.constexpr, R: tl.constexpr, S: tl.constexpr, T: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """With `SLOTS`, the newest token is not yet in the cache: the last piece takes it from `K` and `V`."""
    let_next_start(EARLY)
    piece, kv_head = tl.program_id(0) // H.kv_heads, tl.program_id(0) % H.kv_heads
    record = PIECES + piece * _PIECE_FIELDS
    run, start, stop = tl.load(record).to(tl.int64), tl.load(record + 1), tl.load(record + 2)
    context, first_piece, count = tl.load(record + 3), tl.load(record + 4), tl.load(record + 5)
    if count == 0:
        await_inputs(EARLY)
        return
    is_last, sequence, row, tokens = stop == context, run, run, 1
    if RUNS is not None:
        sequence, row = tl.load(RUNS + runs + run).to(tl.int64), tl.load(RUNS + 2 * runs + run).to(tl.int64)
        tokens = tl.load(RUNS + 3 * runs + run)
    if SLOTS is not None:
        stop = tl.minimum(stop, context - 1)
        slot = tl.load(SLOTS + row)
    else:
        await_inputs(EARLY)
    PAGES += sequence * table_width
    key_at = start + tl.arange(0, T.keys)
    k, v = _load_pages(KEYS, VALUES, PAGES, key_at, stop, kv_head, H)
    q_factors, k_factors = head_factors(Q_GAIN, ANGLES, row, H, R), head_factors(K_GAIN, ANGLES, row, H, R)
    await_inputs(EARLY)

    token, heads, place, real = _members(T.queries, tokens, kv_head, H, T)
    query_at = context - 1 if RUNS is None else (context - tokens + token)[:, None]
    q = load_rotated(Q + (row + token) * STRIDES.q_row + heads * STRIDES.q_head, real, q_factors, H, R)
    peak, total = tl.full((T.queries,), LOWEST, tl.float32), tl.full((T.queries,), 0, tl.float32)
    sums = tl.full((T.queries, H.tile_dim), 0, tl.float32)
    if SLOTS is not None:
        own = kv_head + tl.arange(0, 1)
        mine = tl.where(is_last, own, -1) >= 0
        new_k = load_rotated(K + row * STRIDES.k_row + own * STRIDES.k_head, mine, k_factors, H, R)
        new_v = load_heads(V + row * STRIDES.v_row + own * STRIDES.v_head, mine, H)
        write_cache(KEYS, VALUES, slot, own, mine, new_k, new_v, H)
        products = tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1)
        peak = tl.where(is_last, shape_scores(products, 0, None, heads, S), peak)
        total += is_last.to(tl.float32)
        sums += new_v.to(tl.float32)
    state = _absorb_tile((peak, total, sums), q, k, v, key_at, stop, query_at, SLOPES, heads, S, T)
    for first in range(start + T.keys, stop, T.keys):
        later_at = first + tl.arange(0, T.keys)
        later_k, later_v = _load_pages(KEYS, VALUES, PAGES, later_at, stop, kv_head, H)
        state = _absorb_tile(state, q, later_k, later_v, later_at, stop, query_at, SLOPES, heads, S, T)
    peak, total, sums = state
    if SINKS is not None:  # noqa: SIM102 (the outer test is settled when compiling)
        if is_last:
            peak, total, sums = absorb_sinks(peak, total, sums, SINKS, heads)

    OUT += row * (H.heads * H.dim)
    total = tl.maximum(total, 1e-30)  # an early token may see no key of this piece
    result = sums / total[:, None]
    if count == 1:
        store_heads(OUT + (token * H.heads + heads) * H.dim, result, real, H)
    else:
        at = piece * (T.tokens * H.heads) + place
        tl.store(PARTS + at[:, None] * H.tile_dim + tl.arange(0, H.tile_dim)[None, :], result, real[:, None])
        tl.store(LOG_TOTALS + at, peak + tl.log2(total), real)
        tl.debug_barrier()  # every thread's stores come before the one thread's atomic
        arrivals = ARRIVALS + run * H.kv_heads + kv_head
        if tl.atomic_add(arrivals, 1, sem="acq_rel") == count - 1:
            tl.store(arrivals, 0)
            _merge(PARTS, LOG_TOTALS, OUT, first_piece, count, kv_head, tokens, H, T)


class Plan(NamedTuple):
    tiling: Tiling
    programs: int
    arguments: tuple[Tensor | int | None, ...]


class DecodeAttention(RotatingKernel):
    claims = (*PREPARATION, Claim(PagedAttention, *SCORING_FIELDS, "layout", "page_size"))
    kinds = RowKind.DECODE
    tokens = 1
    """Of one sequence, in one tile."""

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.scoring, self.slopes = Scoring.of(ops[-1]), ops[-1].slopes(platform.device)

    def tiling(self, sequences: int) -> tuple[Tiling, int]:
        """And the pieces for each processor. Wide programs finish soonest, and narrow ones read fastest."""
        heads, platform = self.heads, self.platform
        load = sequences * heads.kv_heads / platform.parallelism
        head_bytes, group = heads.tile_dim * self.ops[-1].dtype.itemsize, power_of_two(self.tokens * heads.group)
        if self.tokens > 1:
            keys, warps, stages, depth = 64, 4, 3, 2
        elif not any(self.ops[:3]):  # beside prompt rows: one variant, which the probe has already compiled
            keys, warps, stages, depth = 64, 2, 3, 4
        elif load > 7.5 and head_bytes <= 256 and group <= 16:
            keys, warps, stages, depth = min(4096 // head_bytes, 64), 1, 3, 4
        elif load > 4:
            keys, warps, stages, depth = 64, 2, 3, 4
        else:
            keys, warps, stages, depth = (128, 4, 3, 2) if load > 1 else (64, 4, 2, 2)
        while keys > 16 and 6 * keys * head_bytes > platform.local_memory:
            keys //= 2
        merged_at_once = max(1024 * warps * min(self.tokens, 2) // (group * heads.tile_dim), 1)
        return Tiling(keys, self.tokens, max(group, 16), group, merged_at_once, warps, stages), depth

    def plan(self, batch: Batch) -> Plan:
        heads, device = self.heads, batch.slots.device
        tiling, depth = self.tiling(batch.sequences)
        spare = ceil_div(depth * self.platform.parallelism, heads.kv_heads)
        runs, contexts, count = None, batch.context_lens, batch.sequences
        if self.tokens > 1:
            count = tile_count(batch.rows, batch.sequences, self.tokens)
            runs = contexts = contexts.new_empty((4, count))
            _list_runs[(count,)](batch.query_starts, batch.context_lens, batch.sequences, runs, tiling)
        most = count + spare
        pieces = torch.empty((most, _PIECE_FIELDS.value), dtype=torch.int32, device=device)
        _cut[(most,)](contexts, pieces, count, spare, self.scoring.left + self.tokens - 1, tiling)
        angles = self.angles(batch)
        parts = torch.empty((most, self.tokens * heads.heads, heads.tile_dim), dtype=torch.float32, device=device)
        log_totals = parts.new_empty(parts.shape[:2])
        # Last: this ordinary launch ensures that the pieces and angles are complete before anything reads them early.
        arrivals = pieces.new_zeros((count, heads.kv_heads))
        table, slots = batch.page_table, batch.slots if self.ops[2] else None
        arguments = (table, table.stride(0), slots, angles, pieces, parts, log_totals, arrivals, runs, count)
        return Plan(tiling, most * heads.kv_heads, arguments)

    def run(self, plan: Plan, steps: Steps, *tensors: Tensor) -> Tensors:
        norm, attention, q = self.ops[0] and steps[0], steps[-1], tensors[0]
        out = q.new_empty((q.shape[0], self.heads.heads * self.heads.dim))
        _attend[(plan.programs,)](
            *tensors, out, attention.cache.keys, attention.cache.values,
            weight_of(norm, "q"), weight_of(norm, "k"), self.slopes, attention.tensor("sinks"), *plan.arguments,
            Strides.of(*tensors), self.heads, self.rotation, self.scoring, plan.tiling,
            num_warps=plan.tiling.warps, num_stages=plan.tiling.stages, **self.launch,
        )  # fmt: skip
        return (out,)


class VerifyAttention(DecodeAttention):
    claims = DecodeAttention.claims[-1:]  # type: ignore[assignment]
    kinds = RowKind.VERIFY

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        if not ops[0].causal:
            yield "takes only causal attention"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__((None, None, None, *ops), platform)
        self.tokens = max(16 // self.heads.group, 4 if self.heads.group <= 8 else 2)
