"""From a schedule to the tensors of a step. What lasts from step to step stays on the device, in one row per seat."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.engine.answer import Answer
from polyport.engine.scheduler import Schedule
from polyport.engine.staging import Staging
from polyport.platform import Platform

_KEY_STRIDE = np.int64(0x1E3779B97F4A7C15)
"""Added to an answer's key for each position, so that a draw does not depend on how the steps were cut."""
PROMPT_SEQUENCES = 9
"""In a replayed step of prompts: up to eight, and one sequence that takes up the rest of the rows."""
_GREEDY = (0, 0, 1, 0)
_LEAST = 1e-6
"""A temperature or top_p above 0 is raised to this, since float32 could lose a smaller one."""


class StepShape(NamedTuple):
    """What a step is padded to, so that it fits a recording. All of its sequences sample."""

    kind: RowKind
    rows: int
    sequences: int


class StepInputs(NamedTuple):
    batch: Batch
    seats: Tensor
    """These three have one row for each sequence that samples, padding included."""
    settings: Tensor
    keys: Tensor


class InputBuilder:
    def __init__(self, platform: Platform, seats: int, max_rows: int, max_len: int, page_size: int) -> None:
        self._platform, self._page_size = platform, page_size
        self._padding_seat = seats
        shape = (seats + 1, -(-max_len // page_size))
        self._host_pages = np.zeros(shape, np.int32)
        self._pages = torch.zeros(shape, dtype=torch.int32, device=platform.device)
        self._batch_pages = self._pages.new_zeros((max(seats, PROMPT_SEQUENCES), shape[1]))
        self._settings = np.full((seats + 1, 4), _GREEDY, np.float32)
        self._keys = np.zeros(seats + 1, np.int64)
        self.last_tokens = torch.zeros(seats + 1, dtype=torch.int64, device=platform.device)
        """A decode row takes its token from here, so the host need not have seen it."""
        self._staging = Staging(platform, 128 * (max_rows + seats) + 8192)

    def build(
        self, schedule: Schedule[Answer], shape: StepShape | None = None, scored_rows: Sequence[int] = ()
    ) -> StepInputs:
        """The outputs are the rows that sample, followed by `scored_rows`."""
        self._update_seats(schedule)
        decodes, chunks = schedule.decodes, schedule.chunks
        padding = shape.sequences - len(decodes) - len(chunks) if shape else 0
        seats = [each.seat for each in decodes] + [chunk.sequence.seat for chunk in chunks]
        seat_array = np.array(seats + [self._padding_seat] * padding)
        contexts = [each.computed for each in decodes] + [chunk.stop for chunk in chunks]
        context_lens = np.array(contexts + [0] * padding, np.int32)
        lengths = [1] * len(decodes) + [chunk.stop - chunk.start for chunk in chunks]
        real_rows = sum(lengths)
        if shape and padding:
            each = int(shape.kind is RowKind.DECODE)
            lengths += [shape.rows - real_rows - each * (padding - 1)] + [each] * (padding - 1)
        starts = np.array([0, *accumulate(lengths)], np.int32)

        positions = np.arange(starts[-1]) + (context_lens - starts[1:]).repeat(lengths)
        positions[real_rows:] = 0
        page, offset = np.divmod(positions, self._page_size)
        slots = self._host_pages[seat_array.repeat(lengths), page].astype(np.int64) * self._page_size + offset
        slots[real_rows:] = -1
        token_ids = np.zeros(len(slots), np.int64)
        for chunk, start in zip(chunks, starts[len(decodes) :].tolist(), strict=False):
            token_ids[start : start + chunk.stop - chunk.start] = chunk.sequence.tokens[chunk.start : chunk.stop]

        # Only the last chunk can be cut short by the step's budget.
        sampling = len(lengths) - sum(not chunk.samples for chunk in chunks)
        output_rows = np.concatenate([starts[1 : sampling + 1] - 1, np.array(scored_rows, np.int64)])
        sampling_seats = seat_array[:sampling]
        keys = self._keys[sampling_seats] + context_lens[:sampling] * _KEY_STRIDE
        if shape:
            kinds = (shape.kind,) * shape.sequences
        else:
            kinds = (RowKind.DECODE,) * len(decodes)
            kinds += tuple(RowKind.CONTINUED if chunk.start else RowKind.FRESH for chunk in chunks)

        sent = self._staging.send(
            starts, context_lens, token_ids, positions, slots, output_rows, seat_array,
            sampling_seats, self._settings[sampling_seats], keys,
        )  # fmt: skip
        query_starts, lens, tokens, device_positions, device_slots, outputs, device_seats, *for_sampling = sent
        if decodes:
            torch.index_select(self.last_tokens, 0, device_seats[: len(decodes)], out=tokens[: len(decodes)])
        used = max(-(-max(contexts, default=0) // self._page_size), 1)
        torch.index_select(self._pages[:, :used], 0, device_seats, out=self._batch_pages[: len(kinds), :used])
        batch = Batch(
            kinds=kinds,
            host_query_starts=starts,
            host_context_lens=context_lens,
            query_starts=query_starts,
            context_lens=lens,
            page_table=self._batch_pages[: len(kinds)],
            token_ids=tokens,
            positions=device_positions,
            slots=device_slots,
            output_rows=None if kinds[-1] == RowKind.DECODE else outputs,
        )
        return StepInputs(batch, *for_sampling)

    def _update_seats(self, schedule: Schedule[Answer]) -> None:
        """Only the new pages travel, so the host's work does not grow with the context."""
        width = self._host_pages.shape[1]
        changed = [each.seat * width + len(each.pages) - 1 for each in schedule.grown]
        pages = [each.pages[-1] for each in schedule.grown]
        for answer in schedule.admitted:
            changed += range(answer.seat * width, answer.seat * width + len(answer.pages))
            pages += answer.pages
            params = answer.params
            temperature, top_p = (each and max(each, _LEAST) for each in (params.temperature, params.top_p))
            self._settings[answer.seat] = temperature, max(params.top_k or 0, 0), top_p, params.min_p
            self._keys[answer.seat] = answer.key
        if changed:
            self._host_pages.flat[changed] = pages
            where, values = self._platform.upload(np.array([changed, pages]))
            self._pages.view(-1).index_copy_(0, where, values.int())
