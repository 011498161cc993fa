"""Split-KV attention for decoding, with head norm, rope and the cache write fused in, and for verifying drafts.

Contexts are cut into pieces of about equal length, so that ragged batches and single long sequences both fill the
chip. A second kernel merges them.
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
from polyport_backends.triton.eight_bits import widen
from polyport_backends.triton.heads import (
    CACHE_FIELDS,
    Strides,
    cache_arguments,
    cache_offset,
    for_keys,
    load_heads,
    of_values,
    store_heads,
)
from polyport_backends.triton.launch import (
    await_inputs,
    ceil_div,
    let_next_start,
    opaque,
    power_of_two,
    settle,
    weight_of,
)
from polyport_backends.triton.merge import merge
from polyport_backends.triton.pieces import Cutting, cut, members, read_piece, store_part
from polyport_backends.triton.prefixes import PrefixPlan, SharedPrefixAttention
from polyport_backends.triton.ragged import find_tile, tile_count
from polyport_backends.triton.rotary import (
    NO_ROTATION,
    PREPARATION,
    PrepareHeads,
    RotatingKernel,
    head_factors,
    load_pairs,
    rotate,
)
from polyport_backends.triton.softmax import SCORING_FIELDS, Scoring, absorb, absorb_sinks, empty_state


@dataclass(frozen=True)
class Tiling:
    keys: int
    tokens: int
    queries: int
    """The tokens times the group of query heads, padded to a power of two."""
    warps: int
    stages: int
    merged: int
    """Pieces at a time."""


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
    products = tl.dot(q, tl.trans(widen(k, q.dtype)), input_precision="ieee")
    return absorb(state, products, widen(v, q.dtype), visible, distance, SLOPES, heads, S)


@triton.jit(do_not_specialize=["table_width", "runs"], do_not_specialize_on_alignment=["PAGES"])
def _attend(
    Q: tl.tensor, OUT: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor, Q_GAIN: tl.tensor,
    SLOPES: tl.tensor, SINKS: tl.tensor, PARTS: tl.tensor, LOG_TOTALS: tl.tensor, ANGLES: tl.tensor, RUNS: tl.tensor,
    runs: tl.tensor, PAGES: tl.tensor, table_width: tl.tensor, PIECES: tl.tensor, BESIDE: tl.constexpr,
    UNWRITTEN: tl.constexpr,
    STRIDES: tl.constexpr, H: tl.constexpr, R: tl.constexpr, S: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """If the newest token is `UNWRITTEN`, it is left to the merge, and the cache may be read before the wait.

    If it runs `BESIDE` the kernel for shared prefixes, that one has already waited for the inputs.
    """
    let_next_start(EARLY)
    piece, kv_head = tl.program_id(0) // H.kv_heads, tl.program_id(0) % H.kv_heads
    run, start, stop, context, count = read_piece(PIECES, piece)
    if count == 0:
        if tl.program_id(0) == tl.num_programs(0) - 1:  # always unused; it makes this kernel end after the one before
            await_inputs(EARLY)
        return
    is_last, sequence, row, tokens = stop == context, run, run, 1
    if RUNS is not None:
        sequence, row = tl.load(RUNS + runs + run).to(tl.int64), tl.load(RUNS + 2 * runs + run).to(tl.int64)
        tokens = tl.load(RUNS + 3 * runs + run)
    if UNWRITTEN:
        stop = tl.minimum(stop, context - 1)
    elif not BESIDE:
        await_inputs(EARLY)
    PAGES += sequence * table_width
    key_at = start + tl.arange(0, T.keys)
    token, heads, real = members(tokens, kv_head, H, T.queries)
    factors = head_factors(Q_GAIN, ANGLES, row + token, H, R)
    k, v = _load_pages(KEYS, VALUES, PAGES, key_at, stop, kv_head, H)
    k, v = opaque(k, EARLY), opaque(v, EARLY)
    if UNWRITTEN:
        await_inputs(EARLY)

    query_at = context - 1 if RUNS is None else (context - tokens + token)[:, None]
    q = rotate(load_pairs(Q + (row + token) * STRIDES.q_row + heads * STRIDES.q_head, real, H, R), factors, H, R)
    q = opaque(for_keys(q, SCALES), EARLY)
    state = _absorb_tile(empty_state(T.queries, H), q, k, v, key_at, stop, query_at, SLOPES, heads, S, T)
    if start + T.keys < stop:  # even an empty loop would first fill its pipeline
        for first in range(start + T.keys, stop, T.keys):
            later_at = first + tl.arange(0, T.keys)
            later_k, later_v = _load_pages(KEYS, VALUES, PAGES, later_at, stop, kv_head, H)
            state = _absorb_tile(state, q, later_k, later_v, later_at, stop, query_at, SLOPES, heads, S, T)
    peak, total, sums = state
    if SINKS is not None:  # noqa: SIM102 (the outer test is settled when compiling)
        if is_last:
            peak, total, sums = absorb_sinks(peak, total, sums, SINKS, heads)

    total = tl.maximum(total, 1e-30)  # a token may see no key of this piece
    result, place = of_values(sums, total, SCALES), token * H.heads + heads
    if BESIDE or UNWRITTEN or count > 1:
        store_part(PARTS, LOG_TOTALS, piece * (T.tokens * H.heads) + place, real, (peak, total, result), H)
    else:
        store_heads(OUT + (row * H.heads + place) * H.dim, result, real, H)


class Plan(NamedTuple):
    tiling: Tiling
    programs: int
    results: Tensors
    slots: Tensor | None
    angles: Tensor | None
    runs: tuple[Tensor | None, int]
    pieces: tuple[Tensor, int, Tensor]
    spans: Tensor
    prefixes: PrefixPlan | None


class DecodeAttention(RotatingKernel):
    claims = (*PREPARATION, Claim(PagedAttention, *SCORING_FIELDS, *CACHE_FIELDS))
    kinds = RowKind.DECODE
    reads_shared_once = True
    tokens = 1
    """Of one sequence, in one tile."""

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.scoring, self.slopes = Scoring.of(ops[-1]), ops[-1].slopes(platform.device)
        self.prefixes = SharedPrefixAttention(ops[-1:], platform)
        self._prepare = PrepareHeads(ops[:3], platform) if any(ops[:3]) else None

    def tiling(self, sequences: int, shares: bool) -> tuple[Tiling, int]:
        """And the pieces for each processor. Wide programs finish soonest, and narrow ones read fastest."""
        heads, platform = self.heads, self.platform
        load = sequences * heads.kv_heads / platform.parallelism
        head_bytes, group = heads.tile_dim * self.ops[-1].dtype.itemsize, power_of_two(self.tokens * heads.group)
        stored_bytes = heads.tile_dim if self.ops[-1].cache_dtype else head_bytes
        is_crowded = load > (1 if stored_bytes <= 128 else 14) and self._prepare
        if self.tokens > 1:
            keys, warps, stages, depth = 64, 4, 3, 2
        elif (shares or is_crowded) and head_bytes <= 256 and group <= 16:
            keys, warps, stages, depth = min(4096 // stored_bytes, 8192 // head_bytes, 64), 1, 3, 4 if shares else 8
        elif shares or not self._prepare:  # beside prompt rows: one variant, which the probe compiled
            keys, warps, stages, depth = 64, 2, 3, 4
        elif load <= 0.25:
            keys, warps, stages, depth = (128 if head_bytes <= 128 else 64), (2 if head_bytes <= 256 else 4), 2, 2
        elif 1.5 < load <= 5:
            keys, warps, stages, depth = 128, 4, 3, 1
        else:
            keys, warps, stages, depth = (64, 2, 3, 4) if head_bytes <= 256 or load > 5 else (64, 4, 2, 2)
        while keys > 16 and 6 * keys * head_bytes > platform.local_memory:
            keys //= 2
        most_merged = 8 if load <= 0.25 or shares or self.tokens > 1 or not self._prepare else 4
        merged = min(max(2048 * min(group, 4) // (group * heads.tile_dim), 1), most_merged)
        return Tiling(keys, self.tokens, group, warps, stages, merged), depth

    def plan(self, batch: Batch) -> Plan:
        heads, table, contexts = self.heads, batch.page_table, batch.context_lens
        shares = bool(batch.shared) and batch.sequences > 1 and self.tokens == 1 and not self.scoring.windowed
        tiling, depth = self.tiling(batch.sequences, shares)
        spare, runs = ceil_div(depth * self.platform.parallelism, heads.kv_heads), None
        if self.tokens > 1:
            runs = contexts.new_empty((4, tile_count(batch.rows, batch.sequences, self.tokens)))
            _list_runs[(runs.shape[1],)](batch.query_starts, contexts, batch.sequences, runs, tiling)
            contexts = runs[0]
        cutting, most = Cutting(tiling.keys, self.scoring.left + self.tokens - 1), len(contexts) + spare
        prefixes = self.prefixes.plan_after(batch, most) if shares else None
        pieces, spans = cut(contexts, spare, cutting, prefixes.skips if prefixes else None)
        parts = most + (prefixes.parts if prefixes else 0), self.tokens * heads.heads
        results = tuple(pieces.new_empty(size, dtype=torch.float32) for size in ((*parts, heads.tile_dim), parts))
        slots, angles = batch.slots if self.ops[2] else None, self.angles(batch)
        settle(pieces)
        paged, programs = (table, table.stride(0), pieces), most * heads.kv_heads
        return Plan(tiling, programs, results, slots, angles, (runs, len(contexts)), paged, spans, prefixes)

    def run(self, plan: Plan, steps: Steps, *tensors: Tensor) -> Tensors:
        norm, attention, q, rotation = self.ops[0] and steps[0], steps[-1], tensors[0], self.rotation
        out = q.new_empty((len(q), self.heads.heads * self.heads.dim))
        tiling, slots, angles = plan.tiling, plan.slots, plan.angles
        if plan.prefixes:
            if self._prepare:
                self._prepare.run((slots, angles), steps[:3], *tensors)
            norm, rotation, slots, angles = None, NO_ROTATION, None, None
            self.prefixes.attend(plan.prefixes, attention, plan.results, *tensors)
        cache, gains = cache_arguments(attention.cache, self.platform), (weight_of(norm, "q"), weight_of(norm, "k"))
        constants = Strides.of(*tensors), self.heads, rotation, self.scoring, tiling
        _attend[(plan.programs,)](
            q, out, *cache, gains[0], self.slopes, attention.tensor("sinks"), *plan.results, angles, *plan.runs,
            *plan.pieces, bool(plan.prefixes), slots is not None, *constants,
            num_warps=tiling.warps, num_stages=tiling.stages, **self.launch,
        )  # fmt: skip
        merge[(len(plan.spans) * self.heads.kv_heads,)](
            *tensors, out, *cache, *gains, *plan.results, slots, angles, *plan.runs, plan.spans,
            *(plan.prefixes.merging if plan.prefixes else (None,) * 3), *constants,
            num_warps=min(tiling.queries, 4), num_stages=1, **self.launch,
        )  # fmt: skip
        return (out,)


class VerifyAttention(DecodeAttention):
    claims = DecodeAttention.claims[-1:]  # type: ignore[assignment]
    kinds = RowKind.VERIFY
    reads_shared_once = False

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections((None, None, None, *ops), platform)
        if not ops[0].causal:
            yield "takes only causal attention"
        if ops[0].heads > 32 * ops[0].kv_heads:
            yield "takes at most 32 heads for each KV head, or two tokens would outgrow a tile"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__((None, None, None, *ops), platform)
        self.tokens = max(16 // self.heads.group, 4 if self.heads.group <= 8 else 2)
