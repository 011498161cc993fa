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
from polyport.engine.scheduler import Chunk, Schedule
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


class _Layout(NamedTuple):
    """A step's sequences and rows on the host, padding included."""

    kinds: tuple[RowKind, ...]
    seats: list[int]
    contexts: np.ndarray
    starts: np.ndarray
    row_seats: np.ndarray
    indices: np.ndarray
    """Of each row's token in its sequence."""
    slots: np.ndarray
    first_prompt: int
    """The sequence with which the prompts' part begins."""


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
        rows, decode_rows, extra = len(layout.slots), schedule.decode_rows, dict[str, np.ndarray]()
        token_ids, positions = np.zeros(rows, np.int64), self._positions(layout)
        unfetched, unseen = layout.first_prompt, []
        if self._capacity.drafts or self._capacity.stages > 1:  # then often only the host knows the last token
            token_ids[:decode_rows] = [token for each in decodes for token in (each.tokens[-1], *each.drafts)]
            unfetched, unseen = 0, [index for index, each in enumerate(decodes) if each.in_flight > 1]
        seats, sampled_after = layout.row_seats, layout.indices
        if layout.first_prompt < len(layout.kinds):
            first_rows = layout.starts[layout.first_prompt :].tolist()
            for (answer, start, stop, _), row in zip(chunks, first_rows, strict=False):
                token_ids[row : row + stop - start] = answer.tokens[start:stop]
                if answer.positions is not None:
                    own = answer.positions[:, start:stop]
                    positions[:, row : row + own.shape[1]] = own
            ends = [end - 1 for chunk, end in zip(chunks, first_rows[1:], strict=False) if chunk.samples]
            sampled = [*range(decode_rows), *ends]
            padding = min(shape.sequences, most_draws(self._capacity)) - len(sampled) if shape else 0
            outputs = np.array([*sampled, *[0] * padding, *scored_rows], np.int64)
            own = outputs[: len(sampled) + padding]
            seats, sampled_after = seats[own], sampled_after[own]
            seats[len(sampled) :] = self._padding_seat
            extra = self._selection(layout, outputs, shape, in_order=not (scored_rows or (shape and shape.decodes)))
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
            groups = SharedPrefixes.arrays(schedule.shared, layout.first_prompt)
            extra.update(zip(_SHARING_ARRAYS, groups, strict=True))
        inputs = self._send(layout, shape, token_ids, positions, seats, sampled_after, extra, unfetched)
        if len(unseen) == decode_rows > 0:
            self._fetch(inputs, decode_rows)
        elif unseen:
            places = [layout.starts[unseen], [layout.seats[index] for index in unseen]]
            own_rows, own_seats = self._platform.upload(np.array(places))
            inputs.batch.token_ids[own_rows] = self._last_tokens[own_seats]
        return inputs

    def build_draft(self, seats: Sequence[int], contexts: Sequence[int], shape: StepShape | None) -> StepInputs:
        """One row of a draft head for each, which guesses the token after next. The caller fills in the tokens."""
        layout = self._lay_out(RowKind.DECODE, list(seats), list(contexts), [1] * len(seats), (), shape)
        token_ids, positions = np.zeros(len(layout.slots), np.int64), self._positions(layout)
        return self._send(layout, shape, token_ids, positions, layout.row_seats, layout.indices + 1, {}, 0)

    def fetch_tokens(self, inputs: StepInputs, batch: Batch) -> None:
        """Before the model runs. A recording holds this and `keep_tokens`."""
        if inputs.unfetched:
            _call(batch, partial(self._fetch, inputs, inputs.unfetched))

    def keep_tokens(self, inputs: StepInputs, batch: Batch, tokens: Tensor) -> None:
        _call(batch, partial(self._last_tokens.index_copy_, 0, inputs.seats, tokens))

    def _fetch(self, inputs: StepInputs, rows: int) -> None:
        torch.gather(self._last_tokens, 0, inputs.sequence_seats[:rows], out=inputs.batch.token_ids[:rows])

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
        row_seats, context_lens = np.array(seats), np.array(contexts, np.int32)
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
        return _Layout(kinds, seats, context_lens, starts, row_seats, indices, slots, first_prompt)

    def _selection(
        self, layout: _Layout, outputs: np.ndarray, shape: StepShape | None, in_order: bool
    ) -> dict[str, np.ndarray]:
        """The rows that the model keeps, and which of those are the outputs."""
        if self._capacity.drafts_in_cache:  # a draft head needs every row's hidden state
            return {"picked": outputs}
        kept = layout.starts[1:].astype(np.int64) - 1 if shape else np.sort(outputs)  # each sequence's last
        return {"outputs": kept} if in_order else {"outputs": kept, "picked": kept.searchsorted(outputs)}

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
        sampling_seats: np.ndarray,
        sampled_after: np.ndarray,
        extra: dict[str, np.ndarray],
        unfetched: int,
    ) -> StepInputs:
        """The arrays that only some steps have come last, to move no other."""
        keys = self._keys[sampling_seats] + (sampled_after + 1) * _KEY_STRIDE
        starts, contexts, tokens, device_positions, slots, device_seats, *rest = self._staging.send(
            layout.starts, layout.contexts, token_ids, positions, layout.slots, np.array(layout.seats),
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
        table = self._pages.of(layout.seats, device_seats)
        batch = Batch(
            layout.kinds, layout.starts, layout.contexts, starts, contexts, table, tokens, device_positions, slots,
            **optional,
        )  # fmt: skip
        return StepInputs(shape, batch, sent.get("picked"), rest[0], rest[1], rest[2], device_seats, unfetched)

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


def _state_slots(schedule: Schedule[Answer], layout: _Layout) -> tuple[np.ndarray, np.ndarray]:
    sources, targets = np.full(len(layout.seats), -1, np.int32), np.full(len(layout.slots), -1, np.int32)
    real = np.flatnonzero(layout.contexts)
    sources[real] = [source for source, _ in schedule.moves]
    for (_, own), start in zip(schedule.moves, layout.starts[real].tolist(), strict=True):
        for row, slot in own.items():
            targets[start + row] = slot
    return sources, targets
