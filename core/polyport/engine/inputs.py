"""From a schedule to the tensors of a step. What lasts from step to step stays on the device, in one row per seat."""

from collections.abc import Sequence
from itertools import chain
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
_GREEDY = (0, 0, 1, 0)
_COLDEST = 1e-6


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
        self._batch_pages = torch.empty_like(self._pages)
        self._settings = np.full((seats + 1, 4), _GREEDY, np.float32)
        self._keys = np.zeros(seats + 1, np.int64)
        self.last_tokens = torch.zeros(seats + 1, dtype=torch.int64, device=platform.device)
        """A decode row takes its token from here, so the host need not have seen it."""
        self._staging = Staging(platform, 128 * (max_rows + seats) + 4096)

    def build(self, schedule: Schedule[Answer], padding: int = 0, scored_rows: Sequence[int] = ()) -> StepInputs:
        """`padding` adds decode rows. The outputs are the rows that sample, followed by `scored_rows`."""
        self._update_seats(schedule)
        decodes, chunks = len(schedule.decodes) + padding, schedule.chunks
        seats = [each.seat for each in schedule.decodes] + [self._padding_seat] * padding
        seats += [chunk.sequence.seat for chunk in chunks]
        contexts = [each.computed for each in schedule.decodes] + [0] * padding + [chunk.stop for chunk in chunks]
        seat_array, context_lens = np.array(seats), np.array(contexts, np.int32)
        starts = np.arange(len(seats) + 1, dtype=np.int32)
        positions, row_seats, sampling = context_lens.astype(np.int64) - 1, seat_array, slice(None)
        token_ids, output_rows = np.zeros(decodes, np.int64), np.zeros(0, np.int64)
        kinds = (RowKind.DECODE,) * decodes
        if chunks:
            lengths = np.array([1] * decodes + [chunk.stop - chunk.start for chunk in chunks])
            starts[1:] = lengths.cumsum()
            positions = np.arange(starts[-1]) + (context_lens - starts[1:]).repeat(lengths)
            row_seats = seat_array.repeat(lengths)
            prompts = chain.from_iterable(chunk.sequence.tokens[chunk.start : chunk.stop] for chunk in chunks)
            token_ids = np.concatenate([token_ids, np.fromiter(prompts, np.int64)])
            sampling = np.flatnonzero([True] * decodes + [chunk.samples for chunk in chunks])  # type: ignore[assignment]
            output_rows = np.concatenate([starts[1:][sampling] - 1, np.array(scored_rows, np.int64)])
            kinds += tuple(RowKind.CONTINUED if chunk.start else RowKind.FRESH for chunk in chunks)
        page, offset = np.divmod(positions, self._page_size)
        slots = self._host_pages[row_seats, page].astype(np.int64) * self._page_size + offset
        slots[decodes - padding : decodes], positions[decodes - padding : decodes] = -1, 0
        sampling_seats = seat_array[sampling]
        keys = self._keys[sampling_seats] + context_lens[sampling] * _KEY_STRIDE

        sent = self._staging.send(
            starts, context_lens, token_ids, positions, slots, output_rows, seat_array,
            sampling_seats, self._settings[sampling_seats], keys,
        )  # fmt: skip
        query_starts, lens, tokens, device_positions, device_slots, outputs, device_seats, *for_sampling = sent
        torch.index_select(self.last_tokens, 0, device_seats[:decodes], out=tokens[:decodes])
        batch = Batch(
            kinds=kinds,
            host_query_starts=starts,
            host_context_lens=context_lens,
            query_starts=query_starts,
            context_lens=lens,
            page_table=torch.index_select(self._pages, 0, device_seats, out=self._batch_pages[: len(seats)]),
            token_ids=tokens,
            positions=device_positions,
            slots=device_slots,
            output_rows=outputs if chunks else None,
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
            temperature = params.temperature and max(params.temperature, _COLDEST)
            self._settings[answer.seat] = temperature, max(params.top_k or 0, 0), params.top_p, params.min_p
            self._keys[answer.seat] = answer.key
        if changed:
            self._host_pages.flat[changed] = pages
            where, values = self._platform.upload(np.array([changed, pages]))
            self._pages.view(-1).index_copy_(0, where, values.int())
