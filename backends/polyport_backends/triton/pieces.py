"""Cutting contexts into pieces of about equal length, and storing each piece's attention for the merge."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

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
