"""One step's ragged batch: the only per-step state that a model or a kernel sees."""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polyport.tracing import serial_number

if TYPE_CHECKING:
    from polyport.adapters import AdapterRows
    from polyport.recording import Recording
    from polyport.registry.kernel import Kernel, Steps
    from polyport.state import StateSlots


class RowKind(enum.Flag):
    """What a sequence's rows are. The scheduler records it: a one-token prompt is not a decode."""

    DECODE = enum.auto()
    CONTINUED = enum.auto()
    """Prompt rows that follow cached tokens."""
    FRESH = enum.auto()
    """Prompt rows that start their sequence."""
    VERIFY = enum.auto()
    """A sequence's latest token and its drafts, if it has any. No step mixes these with decode rows."""
    PROMPT = CONTINUED | FRESH
    ANY = DECODE | PROMPT | VERIFY

    __hash__ = object.__hash__  # an enum's own is written in Python, and a step hashes one for each sequence


MOST_VERIFY_ROWS = 32
"""Of one sequence."""
SHARING_STEP = 128


class SharedPrefixes(NamedTuple):
    """Groups of decoding sequences that begin with the same keys and values, which a kernel may then read once.

    It is only a hint: each sequence's page table is still whole. All are int32, with sizes that depend only on the
    count n of decoding sequences, padding included.
    """

    members: Tensor
    """[n]: the sequences of each group in turn, then anything."""
    starts: Tensor
    """[n // 2 + 1]: where each group begins among the members, then their count. Unused groups are empty."""
    lengths: Tensor
    """[n // 2]: each group's shared tokens, a multiple of `SHARING_STEP` that is less than any member's context."""

    @staticmethod
    def arrays(groups: Sequence[tuple[Sequence[int], int]], count: int) -> list[np.ndarray]:
        """From each group's members and shared tokens."""
        members, starts, lengths = (np.zeros(size, np.int32) for size in (count, count // 2 + 1, count // 2))
        for index, (own, length) in enumerate(groups):
            starts[index + 1 :], lengths[index] = starts[index] + len(own), length
            members[starts[index] : starts[index + 1]] = own
        return [members, starts, lengths]


@dataclass(frozen=True, eq=False)
class Batch:
    """Sequences laid end to end, one row per token. Decoding or verifying sequences come first.

    A padding sequence has a context of 0, and its rows have slot -1. Their output may be anything.
    """

    kinds: tuple[RowKind, ...]
    host_query_starts: np.ndarray
    host_context_lens: np.ndarray
    query_starts: Tensor
    """int32 [sequences + 1]: the first row of each sequence, then the row count."""
    context_lens: Tensor
    """int32 [sequences]: the tokens each sequence can see, this step's included."""
    page_table: Tensor
    """int32 [sequences, width]. Entries past a sequence's last page may name any page of the pool."""
    token_ids: Tensor
    """int64 [rows]."""
    positions: Tensor
    """int64 [rows], each token's index in its sequence; or [3, rows] for three-axis rope, which may be anything."""
    slots: Tensor
    """int64 [rows]: page * page_size + offset, where each row's K and V go. -1 is never written."""
    output_rows: Tensor | None = None
    """int64, ascending: the rows that need logits, or None for all of them."""
    host_output_rows: np.ndarray | None = None
    states: StateSlots = None  # type: ignore[assignment]  # only recurrent ops read it, and they always have one
    adapters: AdapterRows = None  # type: ignore[assignment]  # the same, for LoRA
    image_embeddings: tuple[Tensor, Tensor] | None = None
    """bool [rows, 1], set where a token stands for part of an image; and [rows, width], with those rows' values."""
    shared: SharedPrefixes | None = None
    """None if too little is shared to matter."""
    is_selection: bool = False
    """`select` made it."""
    recording: Recording[Any] | None = None
    """Set while the step is being recorded for replay."""
    _plans: dict[Kernel, Any] = field(default_factory=dict, init=False, repr=False)
    _shares: dict[tuple[int, int], Batch] = field(default_factory=dict, init=False, repr=False)
    serial: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "serial", serial_number(self))

    @classmethod
    def from_host(
        cls,
        kinds: Sequence[RowKind],
        query_lens: Sequence[int],
        context_lens: Sequence[int],
        page_table: np.ndarray,
        page_size: int,
        device: torch.device,
        positions: np.ndarray | None = None,
    ) -> Batch:
        """The plain way to make one, which waits on the device. The engine has its own."""
        starts, contexts = np.cumsum([0, *query_lens], dtype=np.int32), np.array(context_lens, np.int32)
        indices = np.arange(starts[-1]) + (contexts - starts[1:]).repeat(query_lens)
        pages = page_table[np.arange(len(kinds)).repeat(query_lens), indices.clip(0) // page_size].astype(np.int64)
        slots = np.where(indices < 0, -1, pages * page_size + indices % page_size)
        arrays = (
            starts,
            contexts,
            page_table,
            np.zeros_like(slots),
            indices.clip(0) if positions is None else positions,
            slots,
        )
        return cls(tuple(kinds), starts, contexts, *(torch.tensor(array, device=device) for array in arrays))  # type: ignore[arg-type]

    @property
    def rows(self) -> int:
        return len(self.slots)

    @property
    def sequences(self) -> int:
        return len(self.kinds)

    @cached_property
    def kind(self) -> RowKind:
        """All the kinds of row that are present."""
        return reduce(operator.or_, set(self.kinds))

    @cached_property
    def host_query_lens(self) -> np.ndarray:
        return np.diff(self.host_query_starts)

    def spans(self) -> list[tuple[slice, int]]:
        """Each sequence's rows and context length."""
        starts = self.host_query_starts.tolist()
        return list(zip(map(slice, starts, starts[1:]), self.host_context_lens.tolist(), strict=True))

    def plan(self, kernel: Kernel) -> Any:
        """The kernel's plan for this batch, made once and shared by all layers."""
        if kernel not in self._plans:
            self._plans[kernel] = kernel.plan(self)
        return self._plans[kernel]

    def run(self, kernel: Kernel, steps: Steps, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """Run the kernel for one layer, or add it to the recording."""
        if self.recording:
            return self.recording.add(kernel, steps, self, inputs)
        return kernel.run(self.plan(kernel), steps, *inputs)

    def outputs(self, hidden: Tensor) -> Tensor:
        """Drop the rows that need no logits."""
        return hidden if self.output_rows is None else hidden.index_select(0, self.output_rows)

    def with_images(self, embedded: Tensor) -> Tensor:
        return embedded if self.image_embeddings is None else torch.where(*self.image_embeddings, embedded)

    def select(self) -> Batch:
        """The batch of the rows that need logits, for layers whose keys and values are already in the cache.

        Each run of neighbouring rows becomes a sequence, whose context ends with it.
        """
        if self.output_rows is None:
            return self
        # It is the host's work. As a decorator, `disable` would import the compiler at every start.
        return torch.compiler.disable(Batch.select)(self) if torch.compiler.is_compiling() else self._selection

    @cached_property
    def _selection(self) -> Batch:
        rows, picked, ends = self.host_output_rows, self.output_rows, self.host_query_starts[1:]
        assert rows is not None and picked is not None
        if self.recording or np.array_equal(rows, ends - 1):  # the last row of each: a recording can follow this
            kinds, contexts = (RowKind.DECODE,) * len(rows), self.host_context_lens
            starts = np.arange(len(rows) + 1, dtype=np.int32)
            on_device = [torch.arange(len(starts), dtype=torch.int32, device=picked.device), self.context_lens]
            page_table = self.page_table
        else:
            owners = np.searchsorted(ends, rows, side="right")
            starts = np.flatnonzero([True, *((np.diff(rows) != 1) | (np.diff(owners) != 0)), True]).astype(np.int32)
            lasts, owners = rows[starts[1:] - 1], owners[starts[:-1]]
            contexts = (self.host_context_lens[owners] - (ends[owners] - 1 - lasts)).astype(np.int32)
            decodes = 0 if RowKind.VERIFY in self.kind else int(np.cumprod(np.diff(starts) == 1).sum())
            kinds = (RowKind.DECODE,) * decodes + tuple(
                RowKind.VERIFY if self.kinds[owner] is RowKind.VERIFY else RowKind.CONTINUED
                for owner in owners[decodes:]
            )
            *on_device, table_rows = (
                torch.from_numpy(each).to(picked.device, non_blocking=True) for each in (starts, contexts, owners)
            )
            page_table = self.page_table.index_select(0, table_rows)
        token_ids, positions, slots = (x.index_select(-1, picked) for x in (self.token_ids, self.positions, self.slots))
        return Batch(
            kinds, starts, contexts, on_device[0], on_device[1], page_table, token_ids, positions, slots,
            adapters=self.adapters and self.adapters.of(len(rows)), is_selection=True, recording=self.recording,
        )  # fmt: skip

    def for_own_rows(self, share: tuple[int, int] | None) -> Batch:
        """For ops on one rank's share of the rows. They see no sequences, so only the adapters differ."""
        if share is None or self.adapters is None:
            return self
        if share not in self._shares:
            self._shares[share] = replace(self, adapters=self.adapters.share(*share))
        return self._shares[share]

    def part(self, first: int, stop: int) -> Batch:
        """The batch of sequences `first` up to `stop`."""
        start, end = int(self.host_query_starts[first]), int(self.host_query_starts[stop])
        return Batch(
            kinds=self.kinds[first:stop],
            host_query_starts=self.host_query_starts[first : stop + 1] - start,
            host_context_lens=self.host_context_lens[first:stop],
            query_starts=self.query_starts[first : stop + 1] - start if start else self.query_starts[first : stop + 1],
            context_lens=self.context_lens[first:stop],
            page_table=self.page_table[first:stop],
            token_ids=self.token_ids[start:end],
            positions=self.positions[..., start:end],
            slots=self.slots[start:end],
            states=self.states and self.states.part(slice(first, stop), slice(start, end)),
            shared=self.shared if self.shared and (first, stop) == (0, len(self.shared.members)) else None,
            recording=self.recording,
        )
