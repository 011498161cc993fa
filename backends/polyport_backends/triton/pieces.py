"""Cutting contexts into pieces of about equal length, and merging the pieces' attention by their log-sum-exp."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from polyport_backends.triton.heads import store_heads
from polyport_backends.triton.softmax import LOWEST, reweigh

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


@triton.jit(do_not_specialize=["sequences", "spare"], do_not_specialize_on_alignment=["CONTEXTS", "SKIPS"])
def _cut(
    CONTEXTS: tl.tensor, SKIPS: tl.tensor, PIECES: tl.tensor, SPANS: tl.tensor, sequences: tl.tensor, spare: tl.tensor,
    C: tl.constexpr,
) -> None:  # fmt: skip
    """Describe one piece."""
    piece, lanes = tl.program_id(0), tl.arange(0, 512)
    visible = tl.zeros((), tl.int64)
    for first in range(0, sequences, 512):
        skips, contexts = _visible(CONTEXTS, SKIPS, first + lanes, sequences, C)
        visible += tl.sum(contexts - skips)
    most_tiles = tl.maximum(tl.cdiv(visible, spare * C.keys), 1).to(tl.int32)
    record = PIECES + piece * _FIELDS + 0 * lanes
    earlier = 0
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
        tl.store(record + 4, firsts, owner)
        tl.store(record + 5, counts, owner)
        if SPANS is not None:
            noted = first + lanes < tl.where(piece == 0, sequences, 0)
            tl.store(SPANS + 2 * (first + lanes), firsts, noted)
            tl.store(SPANS + 2 * (first + lanes) + 1, counts, noted)
        earlier += tl.sum(counts)
    tl.store(PIECES + piece * _FIELDS + 5, 0, piece >= earlier)


def cut(
    contexts: Tensor, spare: int, cutting: Cutting, skips: Tensor | None = None, spans: Tensor | None = None
) -> Tensor:
    """A record for each piece, of which there are at most `spare` more than contexts. The unused ones come last.

    `skips` are leading keys to leave out, and `spans` takes each context's first piece and count of pieces.
    """
    pieces = contexts.new_empty((len(contexts) + spare, _FIELDS.value))
    _cut[(len(pieces),)](contexts, skips, pieces, spans, len(contexts), spare, cutting)
    return pieces


@triton.jit
def read_piece(PIECES: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Its sequence, start and stop; and that sequence's context, first piece and count of pieces, or 0 if unused."""
    at = PIECES + piece * _FIELDS
    return tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@triton.jit
def store_part(
    PARTS: tl.tensor, LOG_TOTALS: tl.tensor, at: tl.tensor, real: tl.tensor, state: tl.tuple, H: tl.constexpr
) -> None:
    peak, total, result = state
    tl.store(PARTS + at[:, None] * H.tile_dim + tl.arange(0, H.tile_dim)[None, :], result, real[:, None])
    tl.store(LOG_TOTALS + at, peak + tl.log2(total), real)


@triton.jit
def merge(
    PARTS: tl.tensor, LOG_TOTALS: tl.tensor, OUT: tl.tensor, real: tl.tensor, series: tl.tuple, other: tl.tuple,
    H: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """`OUT` has a pointer for each query. Each of the two series of parts is (each query's first, stride, count)."""
    peak, total = tl.full(real.shape, LOWEST, tl.float32), tl.full(real.shape, 0, tl.float32)
    sums, count = tl.full((real.shape[0], H.tile_dim), 0, tl.float32), series[2] + other[2]
    for start in range(0, count, AT_ONCE):
        parts = start + tl.arange(0, AT_ONCE)[None, :]
        index = tl.minimum(parts, count - 1)
        at = tl.where(
            index < series[2],
            series[0][:, None] + index * series[1],
            other[0][:, None] + (index - series[2]) * other[1],
        )
        # Past this processor's own cache, which other processors' stores do not update.
        scores = tl.load(LOG_TOTALS + at, cache_modifier=".cg")
        results = tl.load(PARTS + at[:, :, None] * H.tile_dim + tl.arange(0, H.tile_dim), cache_modifier=".cg")
        peak, total, sums, weights = reweigh(peak, total, sums, tl.where(parts < count, scores, -float("inf")))
        sums += tl.sum(weights[:, :, None] * results, 1)
    store_heads(OUT, sums / tl.maximum(total, 1e-30)[:, None], real, H)
