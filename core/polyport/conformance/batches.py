"""Example batches, made awkward on purpose: shuffled pages, boundary lengths and padding rows."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from polyport.batch import Batch, RowKind


class Extent(NamedTuple):
    """One sequence of an example batch."""

    kind: RowKind
    rows: int
    context: int


PADDING = Extent(RowKind.DECODE, 1, 0)
_MENU = (
    *(Extent(RowKind.DECODE, 1, context) for context in (333, 17, 16, 2, 129)),
    PADDING,
    Extent(RowKind.CONTINUED, 12, 32),
    Extent(RowKind.CONTINUED, 1, 65),
    Extent(RowKind.CONTINUED, 37, 300),
    Extent(RowKind.FRESH, 5, 5),
    Extent(RowKind.FRESH, 1, 1),
    Extent(RowKind.FRESH, 150, 150),
)
_PROMPT_PADDING = (Extent(RowKind.CONTINUED, 3, 0), Extent(RowKind.CONTINUED, 0, 0))
"""Only a kernel that can be recorded meets these."""


def example_extents(kinds: RowKind, rows: range, padded_prompts: bool = False) -> list[Extent]:
    """Sequences of these kinds, whose row count together lies in `rows`."""
    menu = [extent for extent in (*_MENU, *_PROMPT_PADDING * padded_prompts) if extent.kind in kinds]
    chosen: list[Extent] = []
    for extent in menu:
        if sum(other.rows for other in chosen) + extent.rows < rows.stop:
            chosen.append(extent)
    short = rows.start - sum(extent.rows for extent in chosen)
    if short > 0 and chosen[-1].kind == RowKind.DECODE:
        chosen += [menu[1]] * short
    elif short > 0:
        at = max(index for index, extent in enumerate(chosen) if extent.context)
        chosen[at] = Extent(chosen[at].kind, chosen[at].rows + short, chosen[at].context + short)
    return chosen


def example_batch(
    extents: Sequence[Extent], page_size: int, device: torch.device, axes: int = 1, shift: int = 0
) -> tuple[Batch, int]:
    """The batch, and how many pages its pool needs. Some pages belong to no sequence.

    With `shift`, positions move by up to that much: large ones show imprecise angles.
    """
    random = np.random.default_rng(0)
    counts = [-(-extent.context // page_size) for extent in extents]
    pool = random.permutation(sum(counts) + 3)
    table = np.full((len(extents), max(counts) + 2), pool[-1], np.int32)
    slots, positions = [], []
    for pages, extent, count, end in zip(table, extents, counts, accumulate(counts), strict=True):
        pages[:count] = pool[end - count : end]
        at = np.arange(extent.context - extent.rows, extent.context)
        slots.append(np.where(at < 0, -1, pages[at // page_size] * page_size + at % page_size))
        moved = at.clip(0) + random.integers(max(shift - extent.context, 1))
        positions.append(moved % shift if shift else moved)
    position = np.concatenate(positions)
    if axes > 1:
        position = (position - random.integers(0, 40, (axes, len(position)))).clip(0)
    starts = np.array([0, *accumulate(extent.rows for extent in extents)], np.int32)
    contexts = np.array([extent.context for extent in extents], np.int32)
    batch = Batch(
        kinds=tuple(extent.kind for extent in extents),
        host_query_starts=starts,
        host_context_lens=contexts,
        query_starts=torch.tensor(starts, device=device),
        context_lens=torch.tensor(contexts, device=device),
        page_table=torch.tensor(table, device=device),
        token_ids=torch.zeros(int(starts[-1]), dtype=torch.int64, device=device),
        positions=torch.tensor(position, device=device),
        slots=torch.tensor(np.concatenate(slots), dtype=torch.int64, device=device),
    )
    return batch, len(pool)
