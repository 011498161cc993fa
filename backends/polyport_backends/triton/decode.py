"""Split-KV attention for decoding, with head norm, rope and the cache write fused in, and for verifying drafts.

Contexts are cut into pieces of about equal length, so that ragged batches and single long sequences both fill the
chip. A second kernel merges them.
A few tokens of a verifying sequence share a tile, and so its loads. Each such run then counts as a sequence here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from polyport_backends.triton.launch import await_inputs, ceil_div, let_next_start, power_of_two, weight_of
from polyport_backends.triton.pieces import Cutting, cut, members, merge, read_piece, store_part
from polyport_backends.triton.prefixes import PrefixPlan, SharedPrefixAttention
from polyport_backends.triton.ragged import find_tile, tile_count
from polyport_backends.triton.rotary import (
    NO_ROTATION,
    PREPARATION,
    PrepareHeads,
    RotatingKernel,
    as_stored,
    head_factors,
    load_pairs,
    rotate,
    write_cache,
)
from polyport_backends.triton.softmax import SCORING_FIELDS, Scoring, absorb, absorb_sinks, empty_state, shape_scores


@dataclass(frozen=True)
class Tiling:
    keys: int
    tokens: int
    queries: int
    """The tokens times the group of query heads, padded to a power of two."""
    warps: int
    stages: int
    holds_back: bool
    """The next kernel starts only after the wait. A wide layer's weights would otherwise delay this one's loads."""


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
    scores = shape_scores(tl.dot(q, tl.trans(widen(k, q.dtype)), input_precision="ieee"), distance, SLOPES, heads, S)
    return absorb(state[0], state[1], state[2], tl.where(visible, scores, -float("inf")), widen(v, q.dtype))


@triton.jit(do_not_specialize=["table_width", "runs"], do_not_specialize_on_alignment=["PAGES", "SLOTS"])
def _attend(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, OUT: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor,
    Q_GAIN: tl.tensor, K_GAIN: tl.tensor, SLOPES: tl.tensor, SINKS: tl.tensor, PARTS: tl.tensor, LOG_TOTALS: tl.tensor,
    PAGES: tl.tensor, table_width: tl.tensor, SLOTS: tl.tensor, ANGLES: tl.tensor, PIECES: tl.tensor,
    RUNS: tl.tensor, runs: tl.tensor, BESIDE: tl.constexpr,
    STRIDES: tl.constexpr, H: tl.constexpr, R: tl.constexpr, S: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """With `SLOTS`, the newest token is not yet in the cache: the last piece takes it from `K` and `V`.

    If it runs `BESIDE` the kernel for shared prefixes, that one has already waited for the inputs.
    """
    let_next_start(EARLY and not T.holds_back)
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
    if SLOTS is not None:
        stop = tl.minimum(stop, context - 1)
        slot = tl.load(SLOTS + row)
    elif not BESIDE:
        await_inputs(EARLY)
    PAGES += sequence * table_width
    key_at = start + tl.arange(0, T.keys)
    k, v = _load_pages(KEYS, VALUES, PAGES, key_at, stop, kv_head, H)
    q_factors, k_factors = head_factors(Q_GAIN, ANGLES, row, H, R), head_factors(K_GAIN, ANGLES, row, H, R)
    if SLOTS is not None:
        await_inputs(EARLY)

    let_next_start(EARLY and T.holds_back)
    # All loads come before any use, so that they wait together.
    token, heads, real = members(tokens, kv_head, H, T.queries)
    query_at = context - 1 if RUNS is None else (context - tokens + token)[:, None]
    q_pairs = load_pairs(Q + (row + token) * STRIDES.q_row + heads * STRIDES.q_head, real, H, R)
    if SLOTS is not None:
        own = kv_head + tl.arange(0, 1)
        mine = tl.where(is_last, own, -1) >= 0
        k_pairs = load_pairs(K + row * STRIDES.k_row + own * STRIDES.k_head, mine, H, R)
        new_v = load_heads(V + row * STRIDES.v_row + own * STRIDES.v_head, mine, H)
    q = for_keys(rotate(q_pairs, q_factors, H, R), SCALES)
    peak, total, sums = empty_state(T.queries, H)
    if SLOTS is not None:
        new_k = rotate(k_pairs, k_factors, H, R)
        if SCALES is not None:
            new_k, new_v = as_stored(new_k, new_v, KEYS, SCALES)
        write_cache(KEYS, VALUES, slot, own, mine, new_k, new_v, H)
        products = tl.sum(q.to(tl.float32) * widen(new_k, tl.float32), 1)
        peak = tl.where(is_last, shape_scores(products, 0, None, heads, S), peak)
        total += is_last.to(tl.float32)
        sums += widen(new_v, tl.float32)
    state = _absorb_tile((peak, total, sums), q, k, v, key_at, stop, query_at, SLOPES, heads, S, T)
    for first in range(start + T.keys, stop, T.keys):
        later_at = first + tl.arange(0, T.keys)
        later_k, later_v = _load_pages(KEYS, VALUES, PAGES, later_at, stop, kv_head, H)
        state = _absorb_tile(state, q, later_k, later_v, later_at, stop, query_at, SLOPES, heads, S, T)
    peak, total, sums = state
    if SINKS is not None:  # noqa: SIM102 (the outer test is settled when compiling)
        if is_last:
            peak, total, sums = absorb_sinks(peak, total, sums, SINKS, heads)

    total = tl.maximum(total, 1e-30)  # an early token may see no key of this piece
    result, place = of_values(sums, total, SCALES), token * H.heads + heads
    if BESIDE or count > 1:
        store_part(PARTS, LOG_TOTALS, piece * (T.tokens * H.heads) + place, real, (peak, total, result), H)
    else:
        store_heads(OUT + (row * H.heads + place) * H.dim, result, real, H)


class Plan(NamedTuple):
    tiling: Tiling
    programs: int
    results: Tensors
    arguments: tuple[Tensor | int | None, ...]
    spans: Tensor
    runs: Tensor | None
    prefixes: PrefixPlan | None
    preparation: Any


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
        if self.tokens > 1:
            keys, warps, stages, depth = 64, 4, 3, 2
        elif (shares or (load > 7.5 and self._prepare)) and head_bytes <= 256 and group <= 16:
            keys, warps, stages, depth = min(4096 // stored_bytes, 8192 // head_bytes, 64), 1, 3, 4
        elif shares or load > 4 or not self._prepare:  # beside prompt rows: one variant, which the probe compiled
            keys, warps, stages, depth = 64, 2, 3, 4
        elif 1 < load <= 2:
            keys, warps, stages, depth = 128, 4, 3, 1
        else:
            keys, warps, stages, depth = (32, 2, 2, 4) if 0.25 < load <= 1 and head_bytes <= 256 else (64, 4, 2, 2)
        while keys > 16 and 6 * keys * head_bytes > platform.local_memory:
            keys //= 2
        holds_back = (keys, warps, stages) == (64, 4, 2) and heads.heads * heads.dim >= 4096
        return Tiling(keys, self.tokens, group, warps, stages, holds_back), depth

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
        pieces.new_zeros(1)  # an ordinary launch, after which the pieces and angles are complete and may be read early
        fused = (None, None) if prefixes else (slots, angles)
        arguments = (table, table.stride(0), *fused, pieces, runs, len(contexts), bool(prefixes))
        return Plan(tiling, most * heads.kv_heads, results, arguments, spans, runs, prefixes, (batch.slots, angles))

    def run(self, plan: Plan, steps: Steps, *tensors: Tensor) -> Tensors:
        norm, attention, q, rotation = self.ops[0] and steps[0], steps[-1], tensors[0], self.rotation
        out = q.new_empty((q.shape[0], self.heads.heads * self.heads.dim))
        if plan.prefixes:
            if self._prepare:
                self._prepare.run(plan.preparation, steps[:3], *tensors)
            norm, rotation = None, NO_ROTATION
            self.prefixes.attend(plan.prefixes, attention, plan.results, *tensors)
        _attend[(plan.programs,)](
            *tensors, out, *cache_arguments(attention.cache, self.platform), weight_of(norm, "q"), weight_of(norm, "k"),
            self.slopes, attention.tensor("sinks"), *plan.results, *plan.arguments,
            Strides.of(*tensors), self.heads, rotation, self.scoring, plan.tiling,
            num_warps=plan.tiling.warps, num_stages=plan.tiling.stages, **self.launch,
        )  # fmt: skip
        shared = plan.prefixes.merging if plan.prefixes else None
        merge(plan.results, out, plan.spans, plan.runs, shared, self.heads, plan.tiling, self.launch)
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
