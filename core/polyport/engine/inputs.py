"""From a schedule to the tensors of a step. What lasts from step to step stays on the device, in one row per seat."""

from collections.abc import Callable, Sequence
from functools import partial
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
from polyport.engine.page_tables import PageTables
from polyport.engine.schedule import Chunk, Schedule
from polyport.engine.shapes import MOST_PROMPTS, StepShape, most_draws
from polyport.engine.staging import Staging
from polyport.layers.model import Model
from polyport.platform import Platform
from polyport.state import StateSlots

_KEY_STRIDE = np.int64(0x1E3779B97F4A7C15)
"""Added to an answer's key for each position, so that a draw does not depend on how the steps were cut."""
_ADAPTER_ARRAYS = ("adapter slots", "adapter order", "adapter starts")
_OUTPUT_ADAPTER_ARRAYS = tuple(f"output {name}" for name in _ADAPTER_ARRAYS)
_SHARING_ARRAYS = tuple(f"shared {name}" for name in SharedPrefixes._fields)
_GREEDY = (0, 0, 1, 0)
_LEAST = 1e-6
"""A temperature or top_p above 0 is raised to this, since float32 could lose a smaller one."""
_Arrays = dict[str, np.ndarray]


class StepInputs(NamedTuple):
    shape: StepShape | None
    batch: Batch
    output_rows: Tensor | None
    """Which of the model's hidden states are the outputs, unless they are all of them in order."""
    seats: Tensor
    """These three have one row for each row that samples. Any padding comes last."""
    settings: Tensor
    keys: Tensor
    sequence_seats: Tensor
    unfetched: int
    """The leading rows whose tokens `fetch_tokens` has yet to fill in."""

    def outputs(self, hidden: Tensor) -> Tensor:
        return hidden if self.output_rows is None else hidden.index_select(0, self.output_rows)

    def sampling(self, hidden: Tensor) -> Tensor:
        return self.outputs(hidden)[: len(self.seats)]


class _Draws(NamedTuple):
    """The rows that sample, padding included."""

    seats: np.ndarray
    indices: np.ndarray
    """Of the token before the one that each draws."""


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
    first_prompt: int
    """The sequence with which the prompts' part begins."""

    @property
    def prompt_starts(self) -> list[int]:
        return self.starts[self.first_prompt :].tolist()


class InputBuilder:
    def __init__(self, model: Model, platform: Platform, capacity: Capacity) -> None:
        self._platform, self._capacity, self._axes = platform, capacity, model.position_axes
        seats = self._padding_seat = capacity.sequences
        most_sequences = most_draws(capacity) + MOST_PROMPTS
        self._pages = PageTables(platform, seats + 1, most_sequences, -(-capacity.max_len // capacity.page_size))
        self._settings = np.full((seats + 1, 4), _GREEDY, np.float32)
        self._keys = np.zeros(seats + 1, np.int64)
        self._adapter_slots = np.full(seats + 1, -1, np.int32)
        self._shifts = np.zeros(seats + 1, np.int64)
        """From a token's index to its position, once the prompt's images are past."""
        self._last_tokens = torch.zeros(seats + 1, dtype=torch.int64, device=platform.device)
        """A decode row takes its token from here, so the host need not have seen it."""
        self._images = model.tower and ImageRows(model.tower, platform, capacity.rows + seats, model.dtype)
        self._staging = Staging(platform, 160 * (capacity.rows + most_sequences + capacity.adapters) + 8192)

    def build(
        self, schedule: Schedule[Answer], shape: StepShape | None = None, scored_rows: Sequence[int] = ()
    ) -> StepInputs:
        """The outputs are the rows that sample, followed by `scored_rows`."""
        self._pages.update(schedule)
        self._admit(schedule.admitted)
        decodes, chunks = schedule.decodes, schedule.chunks
        layout = self._lay_out(
            RowKind.VERIFY if schedule.drafts else RowKind.DECODE,
            [each.seat for each in decodes],
            [each.computed for each in decodes],
            [1 + len(each.drafts) for each in decodes] if schedule.drafts else [1] * len(decodes),
            chunks,
            shape,
        )
        token_ids, positions = np.zeros(len(layout.slots), np.int64), self._positions(layout)
        draws, extra = _Draws(layout.row_seats, layout.indices), self._model_arrays(schedule, layout)
        if layout.first_prompt < len(layout.kinds):
            _fill_prompts(chunks, layout, token_ids, positions)
            draws, selection = self._select(schedule, shape, layout, scored_rows)
            extra = selection | extra
        extra |= self._row_groups(schedule, shape, layout, extra.get("outputs"))
        if not (self._capacity.drafts or self._capacity.stages > 1):
            return self._send(layout, shape, token_ids, positions, draws, extra, unfetched=layout.first_prompt)
        # With drafts or stages, often only the host knows the last token. So no recording fetches it.
        token_ids[: schedule.decode_rows] = [token for each in decodes for token in (each.tokens[-1], *each.drafts)]
        inputs = self._send(layout, shape, token_ids, positions, draws, extra, unfetched=0)
        self._fetch_unseen(schedule, layout, inputs)
        return inputs

    def build_draft(self, seats: Sequence[int], contexts: Sequence[int], shape: StepShape | None) -> StepInputs:
        """One row of a draft head for each, which guesses the token after next. The caller fills in the tokens."""
        layout = self._lay_out(RowKind.DECODE, list(seats), list(contexts), [1] * len(seats), (), shape)
        token_ids, positions = np.zeros(len(layout.slots), np.int64), self._positions(layout)
        draws = _Draws(layout.row_seats, layout.indices + 1)
        return self._send(layout, shape, token_ids, positions, draws, {}, unfetched=0)

    def fetch_tokens(self, inputs: StepInputs, batch: Batch) -> None:
        """Before the model runs. A recording holds this and `keep_tokens`."""
        if inputs.unfetched:
            _call(batch, partial(self._fetch, inputs, inputs.unfetched))

    def keep_tokens(self, inputs: StepInputs, batch: Batch, tokens: Tensor) -> None:
        _call(batch, partial(self._last_tokens.index_copy_, 0, inputs.seats, tokens))

    def _fetch(self, inputs: StepInputs, rows: int) -> None:
        torch.gather(self._last_tokens, 0, inputs.sequence_seats[:rows], out=inputs.batch.token_ids[:rows])

    def _fetch_unseen(self, schedule: Schedule[Answer], layout: _Layout, inputs: StepInputs) -> None:
        """The last tokens that the device has yet to hand over."""
        unseen = [index for index, each in enumerate(schedule.decodes) if each.in_flight > 1]
        if len(unseen) == schedule.decode_rows > 0:
            self._fetch(inputs, len(unseen))
        elif unseen:
            rows, seats = self._platform.upload(np.array([layout.starts[unseen], layout.seats[unseen]]))
            inputs.batch.token_ids[rows] = self._last_tokens[seats]

    def _lay_out(
        self,
        kind: RowKind,
        seats: list[int],
        contexts: list[int],
        lengths: list[int],
        chunks: Sequence[Chunk[Answer]],
        shape: StepShape | None,
    ) -> _Layout:
        """The lists describe the decodes, and grow."""

        def pad(sequences: int, first_lengths: list[int]) -> None:
            count = sequences - len(seats)
            seats.extend([self._padding_seat] * count)
            contexts.extend([0] * count)
            lengths.extend((first_lengths + [0] * count)[:count])

        if shape:
            pad(shape.decodes, [1] * (shape.decodes - sum(lengths)))
        first_prompt = len(seats)
        for answer, start, stop, _ in chunks:
            seats.append(answer.seat)
            contexts.append(stop)
            lengths.append(stop - start)
        if shape:
            kind = RowKind.VERIFY if shape.kind is RowKind.VERIFY else RowKind.DECODE
            prompts = (RowKind.CONTINUED,) * shape.prompts
            if prompts:
                pad(shape.sequences, [shape.rows - sum(lengths)])
        else:
            prompts = tuple(RowKind.CONTINUED if chunk.start else RowKind.FRESH for chunk in chunks)
        row_seats = sequence_seats = np.array(seats, np.int64)
        context_lens = np.array(contexts, np.int32)
        if kind is RowKind.DECODE and not prompts:
            starts, indices = np.arange(len(seats) + 1, dtype=np.int32), context_lens.astype(np.int64) - 1
        else:
            starts, row_seats = np.array([0, *accumulate(lengths)], np.int32), row_seats.repeat(lengths)
            indices = np.arange(starts[-1]) + (context_lens - starts[1:]).repeat(lengths)
        is_padding, page_size = indices < 0, self._capacity.page_size
        indices[is_padding] = 0
        page, offset = np.divmod(indices, page_size)
        slots = self._pages.host[row_seats, page].astype(np.int64) * page_size + offset
        slots[is_padding] = -1
        kinds = (kind,) * first_prompt + prompts
        return _Layout(kinds, sequence_seats, context_lens, starts, row_seats, indices, slots, first_prompt)

    def _select(
        self, schedule: Schedule[Answer], shape: StepShape | None, layout: _Layout, scored_rows: Sequence[int]
    ) -> tuple[_Draws, _Arrays]:
        """In a step with prompts, few rows need logits. The model keeps "outputs", and of those we take "picked"."""
        chunk_ends = zip(schedule.chunks, layout.prompt_starts[1:], strict=False)
        sampled = [*range(schedule.decode_rows), *(end - 1 for chunk, end in chunk_ends if chunk.samples)]
        count = min(shape.sequences, most_draws(self._capacity)) if shape else len(sampled)
        wanted = np.array([*sampled, *[0] * (count - len(sampled)), *scored_rows], np.int64)
        draws = _Draws(layout.row_seats[wanted[:count]], layout.indices[wanted[:count]])
        draws.seats[len(sampled) :] = self._padding_seat
        if self._capacity.drafts_in_cache:  # a draft head needs every row's hidden state
            return draws, {"picked": wanted}
        kept = layout.starts[1:].astype(np.int64) - 1 if shape else np.sort(wanted)  # a shape keeps each one's last
        if scored_rows or (shape and shape.decodes):  # then the kept rows are in another order
            return draws, {"outputs": kept, "picked": kept.searchsorted(wanted)}
        return draws, {"outputs": kept}

    def _model_arrays(self, schedule: Schedule[Answer], layout: _Layout) -> _Arrays:
        """For models with a tower, or with recurrent state."""
        arrays: _Arrays = {}
        if self._images and layout.first_prompt < len(layout.kinds):
            arrays["images"] = self._images.fill(schedule.chunks, layout.prompt_starts, len(layout.slots))
        if self._capacity.states:
            arrays["sources"], arrays["targets"] = _state_slots(schedule, layout)
        return arrays

    def _row_groups(
        self, schedule: Schedule[Answer], shape: StepShape | None, layout: _Layout, kept: np.ndarray | None
    ) -> _Arrays:
        """Which rows have which adapter, and which share a prefix."""
        arrays: _Arrays = {}
        if shape.adapted if shape else self._capacity.adapters and schedule.is_adapted:
            slots, count = self._adapter_slots[layout.row_seats], self._capacity.adapters
            arrays.update(zip(_ADAPTER_ARRAYS, AdapterRows.arrays(slots, count), strict=True))
            if kept is not None:
                arrays.update(zip(_OUTPUT_ADAPTER_ARRAYS, AdapterRows.arrays(slots[kept], count), strict=True))
        if shape.shared if shape else schedule.shared:
            groups = SharedPrefixes.arrays(schedule.shared, layout.first_prompt)
            arrays.update(zip(_SHARING_ARRAYS, groups, strict=True))
        return arrays

    def _positions(self, layout: _Layout) -> np.ndarray:
        if self._axes == 1:
            return layout.indices
        return np.tile(layout.indices + self._shifts[layout.row_seats], (self._axes, 1))

    def _send(
        self,
        layout: _Layout,
        shape: StepShape | None,
        token_ids: np.ndarray,
        positions: np.ndarray,
        draws: _Draws,
        extra: _Arrays,
        unfetched: int,
    ) -> StepInputs:
        """The arrays that only some steps have come last, to move no other."""
        draw_keys = self._keys[draws.seats] + (draws.indices + 1) * _KEY_STRIDE
        seats, starts, contexts, tokens, places, slots, draw_seats, settings, keys, *rest = self._staging.send(
            layout.seats, layout.starts, layout.contexts, token_ids, positions, layout.slots,
            draws.seats, self._settings.take(draws.seats, 0), draw_keys, *extra.values(),
        )  # fmt: skip
        sent = dict(zip(extra, rest, strict=True))
        batch = Batch(
            layout.kinds, layout.starts, layout.contexts, starts, contexts, self._pages.of(layout.seats, seats),
            tokens, places, slots, **self._optional_fields(extra, sent),
        )  # fmt: skip
        return StepInputs(shape, batch, sent.get("picked"), draw_seats, settings, keys, seats, unfetched)

    def _optional_fields(self, host: _Arrays, sent: dict[str, Tensor]) -> dict[str, Any]:
        """Of the batch."""
        fields: dict[str, Any] = {}
        if "outputs" in sent:
            fields |= {"output_rows": sent["outputs"], "host_output_rows": host["outputs"]}
        if "sources" in sent:
            fields["states"] = StateSlots(host["sources"], host["targets"], sent["sources"], sent["targets"])
        for names in (_OUTPUT_ADAPTER_ARRAYS, _ADAPTER_ARRAYS):
            if names[0] in sent:
                slots, order, starts = map(sent.__getitem__, names)
                fields["adapters"] = AdapterRows(host[names[0]], slots, order, starts, fields.get("adapters"))
        if _SHARING_ARRAYS[0] in sent:
            fields["shared"] = SharedPrefixes(*map(sent.__getitem__, _SHARING_ARRAYS))
        if self._images and "images" in sent:
            fields["image_embeddings"] = sent["images"], self._images.values[: len(sent["images"])]
        return fields

    def _admit(self, answers: list[Answer]) -> None:
        for answer in answers:
            params, positions = answer.params, answer.positions
            temperature, top_p = (each and max(each, _LEAST) for each in (params.temperature, params.top_p))
            self._settings[answer.seat] = temperature, max(params.top_k or 0, 0), top_p, params.min_p
            self._keys[answer.seat], self._adapter_slots[answer.seat] = answer.key, answer.adapter_slot
            self._shifts[answer.seat] = 0 if positions is None else positions.max() + 1 - positions.shape[1]


def _call(batch: Batch, function: Callable[[], object]) -> None:
    if batch.recording:
        batch.recording.add_call(function)
    else:
        function()


def _fill_prompts(chunks: list[Chunk[Answer]], layout: _Layout, token_ids: np.ndarray, positions: np.ndarray) -> None:
    for (answer, start, stop, _), row in zip(chunks, layout.prompt_starts, strict=False):
        token_ids[row : row + stop - start] = answer.tokens[start:stop]
        if answer.positions is not None:
            own = answer.positions[:, start:stop]
            positions[:, row : row + own.shape[1]] = own


def _state_slots(schedule: Schedule[Answer], layout: _Layout) -> tuple[np.ndarray, np.ndarray]:
    sources, targets = np.full(len(layout.seats), -1, np.int32), np.full(len(layout.slots), -1, np.int32)
    real = np.flatnonzero(layout.contexts)
    sources[real] = [source for source, _ in schedule.moves]
    for (_, own), start in zip(schedule.moves, layout.starts[real].tolist(), strict=True):
        for row, slot in own.items():
            targets[start + row] = slot
    return sources, targets
