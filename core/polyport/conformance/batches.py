"""Example batches, made awkward on purpose: shuffled pages, boundary lengths and padding rows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from polyport.adapters import AdapterRows
from polyport.batch import Batch, RowKind, SharedPrefixes
from polyport.state import StateSlots


class Extent(NamedTuple):
    """One sequence of an example batch."""

    kind: RowKind
    rows: int
    context: int
    shared: int = 0
    """Leading tokens that it has in common with all others of the same count."""


ADAPTER_SLOTS = 4
PADDING = Extent(RowKind.DECODE, 1, 0)
_MENU = (
    *(Extent(RowKind.DECODE, 1, context) for context in (333, 17, 16, 2, 129)),
    PADDING,
    *(Extent(RowKind.VERIFY, rows, context) for rows, context in ((4, 18), (1, 40), (7, 330), (2, 3), (19, 140))),
    Extent(RowKind.VERIFY, 1, 0),
    Extent(RowKind.CONTINUED, 12, 32),
    Extent(RowKind.CONTINUED, 1, 65),
    Extent(RowKind.CONTINUED, 37, 300),
    Extent(RowKind.FRESH, 5, 5),
    Extent(RowKind.FRESH, 1, 1),
    Extent(RowKind.FRESH, 150, 150),
)
SHARING = [
    *(Extent(RowKind.DECODE, 1, *sizes) for sizes in ((400, 384), (129, 128), (200, 0), (385, 384), (300, 128))),
    *(PADDING, Extent(RowKind.DECODE, 1, 600, 384)),
    *(Extent(RowKind.DECODE, 1, context, 128) for context in range(130, 136)),
]
"""Two groups of decoding sequences, and one that shares nothing. With many heads, the larger outgrows a tile."""
_RECORDED_PADDING = (Extent(RowKind.VERIFY, 0, 0), Extent(RowKind.CONTINUED, 3, 0), Extent(RowKind.CONTINUED, 0, 0))
"""Only a kernel that can be recorded meets these."""


def example_extents(kinds: RowKind, rows: range, padded_prompts: bool = False) -> list[Extent]:
    """Sequences of these kinds, whose row count together lies in `rows`."""
    kinds &= ~RowKind.VERIFY if RowKind.DECODE in kinds else kinds
    menu = [extent for extent in (*_MENU, *_RECORDED_PADDING * padded_prompts) if extent.kind in kinds]
    menu.sort(key=lambda extent: extent.kind in RowKind.PROMPT)
    chosen: list[Extent] = []
    for extent in menu:
        if sum(other.rows for other in chosen) + extent.rows < rows.stop:
            chosen.append(extent)
    short = rows.start - sum(extent.rows for extent in chosen)
    if short > 0 and chosen[-1].kind not in RowKind.PROMPT:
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
    for pages, count, end in zip(table, counts, accumulate(counts), strict=True):
        pages[:count] = pool[end - count : end]
    kinds, rows, contexts, shared = zip(*extents, strict=True)
    groups = [([at for at, own in enumerate(shared) if own == length], length) for length in sorted({*shared} - {0})]
    for members, length in groups:
        table[members, : length // page_size] = table[members[0], : length // page_size]
    positions = None
    if shift:
        firsts = (random.integers(max(shift - count, 1)) for count in rows)
        positions = (
            np.concatenate([first + np.arange(count) for first, count in zip(firsts, rows, strict=True)]) % shift
        )
        if axes > 1:
            positions = (positions - random.integers(0, 40, (axes, len(positions)))).clip(0)
    batch = Batch.from_host(kinds, rows, contexts, table, page_size, device, positions)
    slots = np.array([(3, 0, -1, 1, 3)[index % 5] if context else -1 for index, context in enumerate(contexts)])
    arrays = AdapterRows.arrays(slots.repeat(rows), ADAPTER_SLOTS)
    on_device = [torch.tensor(each, device=device) for each in arrays]
    adapters = AdapterRows(arrays[0], on_device[0], on_device[1], on_device[2])
    if groups:
        hints = SharedPrefixes.arrays(groups, len(extents))
        batch = replace(batch, shared=SharedPrefixes(*(torch.tensor(each, device=device) for each in hints)))
    return replace(batch, states=_example_states(extents, device), adapters=adapters), len(pool)


def _example_states(extents: Sequence[Extent], device: torch.device) -> StateSlots:
    """Most sequences overwrite their source. Every third one starts from a snapshot, which those share."""
    unused = iter(range(2, 2**31))
    sources, targets = [], []
    for index, (kind, rows, context, _) in enumerate(extents):
        own = [-1] * rows
        resumes, is_prompt = context > rows, kind in RowKind.PROMPT
        if context:
            snapshots = (
                [row for row in (0, 22) if rows > 30] if index % 2 else [row for row in (3, 9) if row < rows - 1]
            )
            for row in (*snapshots, rows - 1) if is_prompt else range(rows):
                own[row] = next(unused)
        sources.append(-1 if not resumes else 1 if index % 3 == 1 else own[-1 if is_prompt else 0])
        targets += own
    arrays = [np.array(each, np.int32) for each in (sources, targets)]
    return StateSlots(arrays[0], arrays[1], *(torch.tensor(each, device=device) for each in arrays))
