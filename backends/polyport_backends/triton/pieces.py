"""Cutting contexts into pieces of about equal length, and merging the pieces' attention by their log-sum-exp."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from polyport.ops import Tensors
from polyport_backends.triton.heads import Heads, store_heads
from polyport_backends.triton.launch import await_inputs, let_next_start
from polyport_backends.triton.softmax import empty_state, reweigh

_FIELDS = tl.constexpr(8)


@dataclass(frozen=True)
class Cutting:
    keys: int
    """Pieces are whole tiles of this many."""
    left: int
    """The window."""


@triton.jit
def _visible(CONTEXTS: tl.tensor, SKIPS: tl.tensor, each: tl.tensor, sequences: tl.tensor, C: tl.constexpr) -> tl.tuple:
    contexts = tl.load(CONTEXTS + each, each < sequences, 0)
    skips = tl.maximum(contexts - 1 - C.left, 0) if SKIPS is None else tl.load(SKIPS + each, each < sequences, 0)
    return skips, contexts


@triton.jit(do_not_specialize=["sequences", "spare"], do_not_specialize_on_alignment=["CONTEXTS", "SKIPS", "SIZES"])
def _cut(
    CONTEXTS: tl.tensor, SKIPS: tl.tensor, SIZES: tl.tensor, PIECES: tl.tensor, SPANS: tl.tensor, sequences: tl.tensor,
    spare: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Describe one piece."""
    piece, lanes = tl.program_id(0), tl.arange(0, 512)
    visible = tl.zeros((), tl.int64)
    for first in range(0, sequences, 512):
        skips, contexts = _visible(CONTEXTS, SKIPS, first + lanes, sequences, C)
        visible += tl.sum(contexts - skips)
    most_tiles = tl.maximum(tl.cdiv(visible, spare * C.keys), 1).to(tl.int32)
    record = PIECES + piece * _FIELDS + 0 * lanes
    earlier, earlier_parts = 0, 0
    for first in range(0, sequences, 512):
        skips, contexts = _visible(CONTEXTS, SKIPS, first + lanes, sequences, C)
        tiles = tl.cdiv(contexts - skips, C.keys)
        counts = tl.cdiv(tiles, most_tiles)
        length = tl.cdiv(tiles, tl.maximum(counts, 1)) * C.keys
        firsts = earlier + tl.cumsum(counts, 0) - counts
        starts = skips + (piece - firsts) * length
        owner = (firsts <= piece) & (piece < firsts + counts)
        tl.store(record, first + lanes, owner)
        tl.store(record + 1, starts, owner)
        tl.store(record + 2, tl.minimum(starts + length, contexts), owner)
        tl.store(record + 3, contexts, owner)
        tl.store(record + 4, counts, owner)
        first_parts = firsts
        if SIZES is not None:
            sizes = tl.load(SIZES + first + lanes, first + lanes < sequences, 0)
            first_parts = earlier_parts + tl.cumsum(counts * sizes, 0) - counts * sizes
            tl.store(record + 5, first_parts + (piece - firsts) * sizes, owner)
            earlier_parts += tl.sum(counts * sizes)
        noted = first + lanes < tl.where(piece == 0, sequences, 0)
        tl.store(SPANS + 2 * (first + lanes), first_parts, noted)
        tl.store(SPANS + 2 * (first + lanes) + 1, counts, noted)
        earlier += tl.sum(counts)
    tl.store(PIECES + piece * _FIELDS + 4, 0, piece >= earlier)


def cut(
    contexts: Tensor, spare: int, cutting: Cutting, skips: Tensor | None = None, sizes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A record for each piece, and each context's first part and count of pieces. `skips` are keys to leave out.

    A piece's result is one part, or as many as its context has in `sizes`.
    There are `spare` more records than contexts. The unused ones come last, and there is always one.
    """
    pieces, spans = contexts.new_empty((len(contexts) + spare, _FIELDS.value)), contexts.new_empty((len(contexts), 2))
    _cut[(len(pieces),)](contexts, skips, sizes, pieces, spans, len(contexts), spare, cutting)
    return pieces, spans


@triton.jit
def read_piece(PIECES: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Its sequence, start and stop; and that sequence's context and count of pieces, or 0 if unused."""
    at = PIECES + piece * _FIELDS
    return tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@triton.jit
def first_part_of(PIECES: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """Of a piece that was cut with `sizes`."""
    return tl.load(PIECES + piece * _FIELDS + 5)


@triton.jit
def store_part(
    PARTS: tl.tensor, LOG_TOTALS: tl.tensor, at: tl.tensor, real: tl.tensor, state: tl.tuple, H: tl.constexpr
) -> None:
    peak, total, result = state
    tl.store(PARTS + at.to(tl.int64)[:, None] * H.tile_dim + tl.arange(0, H.tile_dim)[None, :], result, real[:, None])
    tl.store(LOG_TOTALS + at, peak + tl.log2(total), real)


@triton.jit
def members(tokens: tl.tensor, kv_head: tl.tensor, H: tl.constexpr, QUERIES: tl.constexpr) -> tl.tuple:
    """For each query of a tile: its token, its head, and whether it is real."""
    index = tl.arange(0, QUERIES)
    clamped = tl.minimum(index, tokens * H.group - 1)
    return clamped // H.group, kv_head * H.group + clamped % H.group, index < tokens * H.group


@triton.jit(do_not_specialize=["runs", "first_shared"])
def _merge(
    PARTS: tl.tensor, LOG_TOTALS: tl.tensor, OUT: tl.tensor, SPANS: tl.tensor, RUNS: tl.tensor, runs: tl.tensor,
    TEAM_SPANS: tl.tensor, PLACES: tl.tensor, first_shared: tl.tensor,
    H: tl.constexpr, T: tl.constexpr, AT_ONCE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A run's own parts, and then those of its shared prefix."""
    let_next_start(EARLY)
    run, stride = tl.program_id(0) // H.kv_heads, T.tokens * H.heads
    first, count, row, tokens = tl.load(SPANS + 2 * run), tl.load(SPANS + 2 * run + 1), run, 1
    if RUNS is not None:
        row, tokens = tl.load(RUNS + 2 * runs + run), tl.load(RUNS + 3 * runs + run)
    if PLACES is not None:
        TEAM_SPANS += 2 * tl.load(PLACES + runs + run)
        first_shared += tl.load(TEAM_SPANS) + tl.load(PLACES + 2 * runs + run)
        team_size = tl.load(PLACES + 3 * runs + run)
        own, count = count, count + tl.where(tl.load(PLACES + run) > 0, tl.load(TEAM_SPANS + 1), 0)
    elif count <= 1:  # that piece has stored the result
        if tl.program_id(0) == 0:
            await_inputs(EARLY)  # so that this kernel ends after the one before
        return
    token, heads, real = members(tokens, tl.program_id(0) % H.kv_heads, H, T.queries)
    place = token * H.heads + heads
    peak, total, sums = empty_state(T.queries, H)
    await_inputs(EARLY)
    for start in range(0, count, AT_ONCE):
        index = start + tl.arange(0, AT_ONCE)[None, :]
        parts = first + index
        if PLACES is not None:
            parts = tl.where(index < own, parts, first_shared + (index - own) * team_size)
        at = (parts * stride + place[:, None]).to(tl.int64)
        scores = tl.load(LOG_TOTALS + at, index < count, -float("inf"))
        results = tl.load(
            PARTS + at[:, :, None] * H.tile_dim + tl.arange(0, H.tile_dim), (index < count)[:, :, None], 0.0
        )
        peak, total, sums, weights = reweigh(peak, total, sums, scores)
        sums += tl.sum(weights[:, :, None] * results, 1)
    store_heads(OUT + (row.to(tl.int64) * H.heads + place) * H.dim, sums / tl.maximum(total, 1e-30)[:, None], real, H)


def merge(
    results: Tensors, out: Tensor, spans: Tensor, runs: Tensor | None, shared: tuple[Any, ...] | None,
    heads: Heads, tiling: Any, launch: dict[str, Any],
) -> None:  # fmt: skip
    """A kernel of its own is quicker than leaving it to the last piece, whose fence waits for all loads in flight."""
    warps = 4 if tiling.warps > 1 else 2
    at_once = max(1024 * warps * min(tiling.tokens, 2) // (tiling.queries * heads.tile_dim), 1)
    _merge[(len(spans) * heads.kv_heads,)](
        *results, out, spans, runs, len(spans), *(shared or (None,) * 3), heads, tiling, at_once,
        num_warps=warps, num_stages=1, **launch,
    )  # fmt: skip
