"""The second half of decode attention: the pieces are merged by their log-sum-exp, and the newest token joins them.

That token is met here because this kernel uses no matrix unit, so all of its loads can wait together.
"""

import triton
import triton.language as tl

from polyport_backends.triton.eight_bits import widen
from polyport_backends.triton.heads import for_keys, load_heads, store_heads
from polyport_backends.triton.launch import await_inputs, issue_loads, let_next_start
from polyport_backends.triton.pieces import members
from polyport_backends.triton.rotary import as_stored, head_factors, load_pairs, rotate, write_cache
from polyport_backends.triton.softmax import empty_state, reweigh, shape_scores


@triton.jit
def _load_parts(
    PARTS: tl.tensor, LOG_TOTALS: tl.tensor, places: tl.tensor, start: tl.tensor, span: tl.tuple, H: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A run's own parts come first, and then those of its shared prefix."""
    first, own, count, first_shared, team_size = span
    index = start + tl.arange(0, T.merged)[None, :]
    parts = tl.where(index < own, first + index, first_shared + (index - own) * team_size)
    at = (parts * (T.tokens * H.heads) + places[:, None]).to(tl.int64)
    channels = tl.max_contiguous(tl.arange(0, H.tile_dim), (H.tile_dim + 31) // 32)  # a warp spans one head
    results = tl.load(PARTS + at[:, :, None] * H.tile_dim + channels, (index < count)[:, :, None], 0.0)
    return tl.load(LOG_TOTALS + at, index < count, -float("inf")), results


@triton.jit
def _absorb_parts(state: tl.tuple, parts: tl.tuple) -> tl.tuple:
    peak, total, sums, weights = reweigh(state[0], state[1], state[2], parts[0])
    return peak, total, sums + tl.sum(weights[:, :, None] * parts[1], 1)


@triton.jit(do_not_specialize=["runs", "first_shared"], do_not_specialize_on_alignment=["SLOTS"])
def merge(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, OUT: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor,
    Q_GAIN: tl.tensor, K_GAIN: tl.tensor, PARTS: tl.tensor, LOG_TOTALS: tl.tensor,
    SLOTS: tl.tensor, ANGLES: tl.tensor, RUNS: tl.tensor, runs: tl.tensor,
    SPANS: tl.tensor, TEAM_SPANS: tl.tensor, PLACES: tl.tensor, first_shared: tl.tensor,
    STRIDES: tl.constexpr, H: tl.constexpr, R: tl.constexpr, S: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """With `SLOTS`, the newest token is not yet in the cache. It comes from `K` and `V`, and is written there."""
    let_next_start(EARLY)
    run, kv_head = tl.program_id(0) // H.kv_heads, tl.program_id(0) % H.kv_heads
    first, count, row, tokens = tl.load(SPANS + 2 * run), tl.load(SPANS + 2 * run + 1), run.to(tl.int64), 1
    span = first, count, count, 0, 0
    if RUNS is not None:
        row, tokens = tl.load(RUNS + 2 * runs + run).to(tl.int64), tl.load(RUNS + 3 * runs + run)
    if PLACES is not None:
        TEAM_SPANS += 2 * tl.load(PLACES + runs + run)
        first_shared += tl.load(TEAM_SPANS) + tl.load(PLACES + 2 * runs + run)
        shared = tl.where(tl.load(PLACES + run) > 0, tl.load(TEAM_SPANS + 1), 0)
        span = first, count, count + shared, first_shared, tl.load(PLACES + 3 * runs + run)
    elif SLOTS is None:  # noqa: SIM102 (the outer test is settled when compiling)
        if count <= 1:  # that piece has stored the result
            if tl.program_id(0) == 0:
                await_inputs(EARLY)  # so that this kernel ends after the one before
            return
    token, heads, real = members(tokens, kv_head, H, T.queries)
    places, state = token * H.heads + heads, empty_state(T.queries, H)
    if SLOTS is not None:
        slot, rows = tl.load(SLOTS + row), row + token
        q_factors, k_factors = head_factors(Q_GAIN, ANGLES, rows, H, R), head_factors(K_GAIN, ANGLES, rows, H, R)
    await_inputs(EARLY)
    if SLOTS is not None:
        own = kv_head + 0 * heads  # a copy beside each query, so that no thread needs another's
        q_pairs = load_pairs(Q + row * STRIDES.q_row + heads * STRIDES.q_head, real, H, R)
        k_pairs = load_pairs(K + row * STRIDES.k_row + own * STRIDES.k_head, real, H, R)
        v = load_heads(V + row * STRIDES.v_row + own * STRIDES.v_head, real, H)
    parts = _load_parts(PARTS, LOG_TOTALS, places, 0, span, H, T)
    if SLOTS is not None:
        issue_loads(EARLY)
        q, k = for_keys(rotate(q_pairs, q_factors, H, R), SCALES), rotate(k_pairs, k_factors, H, R)
        if SCALES is not None:
            k, v = as_stored(k, v, KEYS, SCALES)
        write_cache(KEYS, VALUES, slot, own, tl.arange(0, T.queries) == 0, k, v, H)
        peak = shape_scores(tl.sum(q.to(tl.float32) * widen(k, tl.float32), 1), 0, None, heads, S)
        state = peak, state[1] + 1, widen(v, tl.float32) * (1.0 if SCALES is None else tl.load(SCALES + 1))
    state = _absorb_parts(state, parts)
    for start in range(T.merged, span[2], T.merged):
        state = _absorb_parts(state, _load_parts(PARTS, LOG_TOTALS, places, start, span, H, T))
    store_heads(OUT + (row * H.heads + places) * H.dim, state[2] / tl.maximum(state[1], 1e-30)[:, None], real, H)
