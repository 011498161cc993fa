"""From a schedule to the tensors of a step. What lasts from step to step stays on the device, in one row per seat."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polyport.adapters import AdapterRows
from polyport.batch import Batch, RowKind, SharedPrefixes
from polyport.engine.answer import Answer
from polyport.engine.capacity import Capacity
from polyport.engine.images import ImageRows
from polyport.engine.scheduler import Schedule
from polyport.engine.staging import Staging
from polyport.layers.model import Model
from polyport.platform import Platform
from polyport.state import StateSlots

_KEY_STRIDE = np.int64(0x1E3779B97F4A7C15)
"""Added to an answer's key for each position, so that a draw does not depend on how the steps were cut."""
PROMPT_SEQUENCES = 9
"""In a replayed step of prompts: up to eight, and one sequence that takes up the rest of the rows."""
_ADAPTER_ARRAYS = ("adapter slots", "adapter order", "adapter starts")
_OUTPUT_ADAPTER_ARRAYS = tuple(f"output {name}" for name in _ADAPTER_ARRAYS)
_SHARING_ARRAYS = tuple(f"shared {name}" for name in SharedPrefixes._fields)
_GREEDY = (0, 0, 1, 0)
_LEAST = 1e-6
"""A temperature or top_p above 0 is raised to this, since float32 could lose a smaller one."""


class StepShape(NamedTuple):
    """What a step is padded to, so that it fits a recording. All of its sequences sample."""

    kind: RowKind
    rows: int
    sequences: int
    adapted: bool = False
    shared: bool = False

    @property
    def basic(self) -> "StepShape":
        """Its arrays are in the same places, so what ignores adapters and sharing needs no other recording."""
        return self._replace(adapted=False, shared=False)


class StepInputs(NamedTuple):
    batch: Batch
    output_rows: Tensor | None
    """Which of the model's hidden states are the outputs, unless they are all of them in order."""
    seats: Tensor
    """These three have one row for each row that samples, padding included."""
    settings: Tensor
    keys: Tensor


class _Layout(NamedTuple):
    """A step's sequences and rows on the host, padding included."""

    kinds: tuple[RowKind, ...]
    seats: np.ndarray
    contexts: np.ndarray
    starts: np.ndarray
    row_seats: np.ndarray
    indices: np.ndarray
    """Of each row's token in its sequence."""
    slots: np.ndarray


class InputBuilder:
    def __init__(self, model: Model, platform: Platform, capacity: Capacity) -> None:
        self._platform, self._capacity, self._axes = platform, capacity, model.position_axes
        seats = self._padding_seat = capacity.sequences
        shape = (seats + 1, -(-capacity.max_len // capacity.page_size))
        self._host_pages = np.zeros(shape, np.int32)
        self._pages = torch.zeros(shape, dtype=torch.int32, device=platform.device)
        most_sequences = max(seats, PROMPT_SEQUENCES, capacity.verify_rows)
        self._batch_pages = self._pages.new_zeros((most_sequences, shape[1]))
        self._settings = np.full((seats + 1, 4), _GREEDY, np.float32)
        self._keys = np.zeros(seats + 1, np.int64)
        self._adapter_slots = np.full(seats + 1, -1, np.int32)
        self._shifts = np.zeros(seats + 1, np.int64)
        """From a token's index to its position, once the prompt's images are past."""
        self.last_tokens = torch.zeros(seats + 1, dtype=torch.int64, device=platform.device)
        """A decode row takes its token from here, so the host need not have seen it."""
        self._images = model.tower and ImageRows(model.tower, platform, capacity.rows, model.dtype)
        self._staging = Staging(platform, 160 * (capacity.rows + most_sequences + capacity.adapters) + 8192)

    def build(
        self, schedule: Schedule[Answer], shape: StepShape | None = None, scored_rows: Sequence[int] = ()
    ) -> StepInputs:
        """The outputs are the rows that sample, followed by `scored_rows`."""
        self._update_seats(schedule)
        decodes, chunks = schedule.decodes, schedule.chunks
        kinds = (RowKind.VERIFY if schedule.drafts else RowKind.DECODE,) * len(decodes)
        lengths = [1 + len(each.drafts) for each in decodes] if schedule.drafts else [1] * len(decodes)
        layout = self._lay_out(
            kinds + tuple(RowKind.CONTINUED if chunk.start else RowKind.FRESH for chunk in chunks),
            [each.seat for each in decodes] + [chunk.sequence.seat for chunk in chunks],
            [each.computed for each in decodes] + [chunk.stop for chunk in chunks],
            lengths + [chunk.stop - chunk.start for chunk in chunks],
            shape,
        )
        starts, rows, has_prompts = layout.starts, len(layout.slots), layout.kinds[-1] in RowKind.PROMPT
        first_rows = starts[len(decodes) :].tolist()
        token_ids, positions = np.zeros(rows, np.int64), self._positions(layout)
        unseen: Sequence[int] = range(len(decodes))
        if self._capacity.drafts or self._capacity.stages > 1:  # then often only the host knows the last token
            token_ids[: first_rows[0]] = [token for each in decodes for token in (each.tokens[-1], *each.drafts)]
            unseen = [index for index, each in enumerate(decodes) if each.in_flight > 1]
        for (answer, start, stop, _), row in zip(chunks, first_rows, strict=False):
            token_ids[row : row + stop - start] = answer.tokens[start:stop]
            if answer.positions is not None:
                own = answer.positions[:, start:stop]
                positions[:, row : row + own.shape[1]] = own

        sampled, extra = np.arange(first_rows[0] if has_prompts else rows), {}
        if has_prompts:
            # Only the last chunk can be cut short by the step's budget.
            ends = starts[len(decodes) + 1 : len(starts) - sum(not chunk.samples for chunk in chunks)]
            sampled = np.concatenate([sampled, ends - 1])
            outputs = np.concatenate([sampled, np.array(scored_rows, np.int64)])
            if self._capacity.drafts_in_cache:  # a draft head needs every row's hidden state
                extra["picked"] = outputs
            else:
                extra["outputs"] = np.sort(outputs)
                if scored_rows:
                    extra["picked"] = extra["outputs"].searchsorted(outputs)
            if self._images:
                extra["images"] = self._images.fill(chunks, first_rows, rows)
        if self._capacity.states:
            extra["sources"], extra["targets"] = _state_slots(schedule, layout)
        if shape.adapted if shape else self._capacity.adapters and schedule.is_adapted:
            slots = self._adapter_slots[layout.row_seats]
            extra.update(zip(_ADAPTER_ARRAYS, AdapterRows.arrays(slots, self._capacity.adapters), strict=True))
            if "outputs" in extra:
                arrays = AdapterRows.arrays(slots[extra["outputs"]], self._capacity.adapters)
                extra.update(zip(_OUTPUT_ADAPTER_ARRAYS, arrays, strict=True))
        if shape.shared if shape else schedule.shared:
            groups = SharedPrefixes.arrays(schedule.shared, layout.kinds.count(RowKind.DECODE))
            extra.update(zip(_SHARING_ARRAYS, groups, strict=True))
        # A padding prompt with no rows points at its neighbour's last, and must not take that seat.
        seats = layout.seats if shape and has_prompts else layout.row_seats[sampled]
        inputs, device_seats = self._send(layout, token_ids, positions, seats, layout.indices[sampled], extra)
        if unseen and len(unseen) == first_rows[0]:
            count = len(decodes)
            torch.index_select(self.last_tokens, 0, device_seats[:count], out=inputs.batch.token_ids[:count])
        elif unseen:
            own_rows, own_seats = self._platform.upload(np.stack([starts[unseen], layout.seats[unseen]]))
            inputs.batch.token_ids[own_rows] = self.last_tokens[own_seats]
        return inputs

    def build_draft(self, seats: Sequence[int], contexts: Sequence[int], shape: StepShape | None) -> StepInputs:
        """One row of a draft head for each, which guesses the token after next. The caller fills in the tokens."""
        layout = self._lay_out((RowKind.DECODE,) * len(seats), list(seats), list(contexts), [1] * len(seats), shape)
        token_ids = np.zeros(len(layout.slots), np.int64)
        return self._send(layout, token_ids, self._positions(layout), layout.seats, layout.indices + 1, {})[0]

    def _lay_out(
        self,
        kinds: tuple[RowKind, ...],
        seats: list[int],
        contexts: list[int],
        lengths: list[int],
        shape: StepShape | None,
    ) -> _Layout:
        real_rows = sum(lengths)
        if shape:
            kinds, padding, spare = (
                (shape.kind,) * shape.sequences,
                shape.sequences - len(seats),
                shape.rows - real_rows,
            )
            lengths += ([spare] if shape.kind in RowKind.PROMPT else [1] * spare) + [0] * padding
            seats, contexts, lengths = (
                seats + [self._padding_seat] * padding,
                contexts + [0] * padding,
                lengths[: len(kinds)],
            )
        seat_array, context_lens = np.array(seats), np.array(contexts, np.int32)
        starts = np.array([0, *accumulate(lengths)], np.int32)
        indices = np.arange(starts[-1]) + (context_lens - starts[1:]).repeat(lengths)
        indices[real_rows:] = 0
        row_seats, (page, offset) = seat_array.repeat(lengths), np.divmod(indices, self._capacity.page_size)
        slots = self._host_pages[row_seats, page].astype(np.int64) * self._capacity.page_size + offset
        slots[real_rows:] = -1
        return _Layout(kinds, seat_array, context_lens, starts, row_seats, indices, slots)

    def _positions(self, layout: _Layout) -> np.ndarray:
        if self._axes == 1:
            return layout.indices
        return np.tile(layout.indices + self._shifts[layout.row_seats], (self._axes, 1))

    def _send(
        self,
        layout: _Layout,
        token_ids: np.ndarray,
        positions: np.ndarray,
        sampling_seats: np.ndarray,
        sampled_after: np.ndarray,
        extra: dict[str, np.ndarray],
    ) -> tuple[StepInputs, Tensor]:
        """Also returns each sequence's seat. The arrays that only some steps have come last, to move no other."""
        keys = self._keys[sampling_seats] + (sampled_after + 1) * _KEY_STRIDE
        starts, contexts, tokens, device_positions, slots, device_seats, *rest = self._staging.send(
            layout.starts, layout.contexts, token_ids, positions, layout.slots, layout.seats,
            sampling_seats, self._settings[sampling_seats], keys, *extra.values(),
        )  # fmt: skip
        sent, optional = dict(zip(extra, rest[3:], strict=True)), dict[str, Any]()
        if "outputs" in sent:
            optional |= {"output_rows": sent["outputs"], "host_output_rows": extra["outputs"]}
        if "sources" in sent:
            optional["states"] = StateSlots(extra["sources"], extra["targets"], sent["sources"], sent["targets"])
        for names in (_OUTPUT_ADAPTER_ARRAYS, _ADAPTER_ARRAYS):
            if names[0] in sent:
                slots_sent, order, groups = map(sent.__getitem__, names)
                optional["adapters"] = AdapterRows(extra[names[0]], slots_sent, order, groups, optional.get("adapters"))
        if _SHARING_ARRAYS[0] in sent:
            optional["shared"] = SharedPrefixes(*map(sent.__getitem__, _SHARING_ARRAYS))
        if self._images and "images" in sent:
            optional["image_embeddings"] = sent["images"], self._images.values[: len(slots)]
        used, table = (
            max(-(-int(layout.contexts.max()) // self._capacity.page_size), 1),
            self._batch_pages[: len(contexts)],
        )
        torch.index_select(self._pages[:, :used], 0, device_seats, out=table[:, :used])
        batch = Batch(
            layout.kinds, layout.starts, layout.contexts, starts, contexts, table, tokens, device_positions, slots,
            **optional,
        )  # fmt: skip
        return StepInputs(batch, sent.get("picked"), *rest[:3]), device_seats

    def _update_seats(self, schedule: Schedule[Answer]) -> None:
        """Only the new pages travel, so the host's work does not grow with the context."""
        width = self._host_pages.shape[1]
        changed = {each.seat * width + index: each.pages[index] for each, index in schedule.grown}
        for answer in schedule.admitted:
            changed.update(enumerate(answer.pages, answer.seat * width))
            params, positions = answer.params, answer.positions
            temperature, top_p = (each and max(each, _LEAST) for each in (params.temperature, params.top_p))
            self._settings[answer.seat] = temperature, max(params.top_k or 0, 0), top_p, params.min_p
            self._keys[answer.seat], self._adapter_slots[answer.seat] = answer.key, answer.adapter_slot
            self._shifts[answer.seat] = 0 if positions is None else positions.max() + 1 - positions.shape[1]
        if changed:
            update = np.array([list(changed), list(changed.values())])
            self._host_pages.flat[update[0]] = update[1]
            where, values = self._platform.upload(update)
            self._pages.view(-1).index_copy_(0, where, values.int())


def _state_slots(schedule: Schedule[Answer], layout: _Layout) -> tuple[np.ndarray, np.ndarray]:
    sources, targets = np.full(len(layout.seats), -1, np.int32), np.full(len(layout.slots), -1, np.int32)
    sources[: len(schedule.moves)] = [source for source, _ in schedule.moves]
    for (_, own), start in zip(schedule.moves, layout.starts.tolist(), strict=False):
        for row, slot in own.items():
            targets[start + row] = slot
    return sources, targets
