"""From a step's hidden states to its tokens: the head, whatever requests do to their logits, and the sampler."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from polyport.batch import Batch
from polyport.engine.answer import Answer
from polyport.engine.capacity import Capacity
from polyport.engine.constraints import Constraints
from polyport.engine.inputs import InputBuilder, StepInputs
from polyport.engine.logprobs import tabulate
from polyport.engine.penalties import Draw, Penalties, adjusts_logits
from polyport.engine.replays import Replays
from polyport.engine.schedule import Schedule
from polyport.engine.shapes import StepShape, most_draws
from polyport.engine.staging import Staging
from polyport.layers.chain import Chain
from polyport.layers.model import Model
from polyport.lora.head import AdaptedHead
from polyport.lora.runtime import Lora
from polyport.platform import Platform
from polyport.recording import Recording, holds_torch_calls

_MOST_RECORDINGS = 256
"""Of choices that are not plain. Like those past the limits below, any more are launched from Python."""
_MOST_BIASES, _MOST_RIVALS, _MOST_HISTORY = 2**16, 32, 2**22
_LEAST_BIASES, _LEAST_HISTORY = 64, 1024


class Outputs(NamedTuple):
    """The model's. The recording of a small step goes on to choose as if every request were plain."""

    hidden: Tensor
    logits: Tensor | None = None
    tokens: Tensor | None = None


class Extras(NamedTuple):
    """What a step's requests want besides a plain draw, in the sizes that a recording depends on."""

    masked: bool = False
    biases: int = 0
    penalised_rows: int = 0
    seen: int = 0
    counted: int = 0
    reported_rows: int = 0
    rivals: int = 0

    def rounded_up(self) -> "Extras | None":
        """To one of a few values, or None if it is too large to record."""
        rows, reported, rivals = (_rounded(each) for each in (self.penalised_rows, self.reported_rows, self.rivals))
        seen, counted = (_rounded(each, _LEAST_HISTORY) for each in (self.seen, self.counted))
        if self.biases > _MOST_BIASES or rivals > _MOST_RIVALS or rows * max(seen, counted) > _MOST_HISTORY:
            return None
        return Extras(self.masked, _rounded(self.biases, _LEAST_BIASES), rows, seen, counted, reported, rivals)


_PLAIN = Extras()
_Drawn = tuple[Tensor, Tensor | None]
"""The tokens, and any table of log-probabilities."""


class Choice(NamedTuple):
    """How one step chooses."""

    owners: list[Answer]
    """Of the rows that sample."""
    extras: Extras = _PLAIN
    sent: Sequence[Tensor] = ()
    """Places and values of biases, places and strengths of penalties, and the rows that report."""
    rivals: dict[int, int] | None = None
    """For each row that reports."""
    head: AdaptedHead | None = None
    recording: Recording[_Drawn] | None = None


class Chooser:
    def __init__(
        self, model: Model, sample: Chain, mask: Chain, lora: Lora | None, inputs: InputBuilder,
        replays: Replays[Outputs], platform: Platform, capacity: Capacity,
    ) -> None:  # fmt: skip
        self._model, self._sample, self._lora, self._inputs = model, sample, lora, inputs
        self._replays, self._platform, self._most_draws = replays, platform, most_draws(capacity)
        self._penalties = Penalties(platform, capacity.sequences, capacity.max_len)
        self.constraints = Constraints(mask, platform, self._most_draws)
        self._made: dict[tuple[StepShape, Extras], Recording[_Drawn]] = {}
        self._recordings_left = _MOST_RECORDINGS
        self._unusual: set[int] = set()
        """The seats whose last owners wanted more than a plain draw."""

    @cached_property
    def _staging(self) -> Staging:
        return Staging(self._platform, 12 * _MOST_BIASES + 2 * 68 * self._most_draws + 1024)

    def logits(self, batch: Batch, hidden: Tensor, owners: list[Answer]) -> Tensor:
        if head := self._own_head(owners):
            return head.logits(batch, hidden, [each.adapter_slot for each in owners])
        return self._model.head(batch, hidden)

    def choose_plainly(self, inputs: StepInputs, batch: Batch, hidden: Tensor) -> Outputs:
        logits = self._model.head(batch, inputs.sampling(hidden))
        return Outputs(hidden, logits, self._choose(Choice([]), Outputs(hidden, logits), inputs, batch)[0])

    def prepare(self, schedule: Schedule[Answer], owners: list[Answer], shape: StepShape | None) -> Choice:
        """Before the step's inputs are built, since it may record."""
        for answer in schedule.admitted:
            self._penalties.admit(answer)
            params = answer.params
            unusual = params.logprobs is not None or params.structured_outputs or adjusts_logits(params)
            (self._unusual.add if unusual or self._own_head([answer]) else self._unusual.discard)(answer.seat)
        if not self._unusual or not (draws := self._unusual_draws(schedule, owners)):
            return Choice(owners, recording=self.recording(shape) if shape and owners else None)
        head = self._own_head(owners)
        width = head.width if head else self._model.vocabulary
        biases, penalised = self._penalties.biases(draws, width), self._penalties.penalised(draws, width)
        rivals = {row: count for row, answer, _ in draws if (count := answer.params.logprobs) is not None}
        extras = Extras(
            any(each.answer.params.structured_outputs for each in draws), len(biases[0]), len(penalised.places),
            penalised.seen, penalised.counted, len(rivals), max(rivals.values(), default=0),
        )  # fmt: skip
        recording = None
        if shape and not head and (rounded := extras.rounded_up()) and self._may_record(shape, rounded):
            extras, recording = rounded, self.recording(shape, rounded)
        for answer in schedule.decodes if schedule.drafts else ():
            self._penalties.note_drafts(answer)
        sent: Sequence[Tensor] = ()
        if _has_arrays(extras):
            arrays = [
                *(_padded(each, extras.biases) for each in biases),
                *penalised.padded(extras.penalised_rows),
                _padded(np.array(list(rivals), np.int64), extras.reported_rows),
            ]
            sent = self._staging.send(*arrays) if recording else Staging.send_once(self._platform, arrays)
        return Choice(owners, extras, sent, rivals, head, recording)

    def recording(self, shape: StepShape, extras: Extras = _PLAIN) -> Recording[_Drawn] | None:
        """What follows the model's recording, or None if that has done it all."""
        outputs = self._replays.get(shape).output
        if outputs.tokens is not None and extras == _PLAIN:
            return None
        if (shape, extras) not in self._made:
            # It runs once on whatever the buffers hold, so whatever is used as an index must be in range.
            if outputs.tokens is not None:
                outputs.tokens.zero_()
            if extras.masked:
                self.constraints.clear_masks()
            sent = self._staging.send(*_blank_arrays(extras)) if _has_arrays(extras) else ()
            choose = partial(self._choose, Choice([], extras, sent), outputs)
            self._made[shape, extras] = self._replays.record(choose, shape)
            self._recordings_left -= extras != _PLAIN
        return self._made[shape, extras]

    def choose(self, choice: Choice, inputs: StepInputs, outputs: Outputs) -> _Drawn:
        if choice.extras.masked:
            with self._platform.between_kernels():
                self.constraints.send_masks(choice.owners)
        if choice.recording:
            return choice.recording.replay(inputs.batch)
        return self._choose(choice, outputs, inputs, inputs.batch)

    def _choose(self, choice: Choice, outputs: Outputs, inputs: StepInputs, batch: Batch) -> _Drawn:
        """Whatever the model's recording has left to do. Its own draw stands, unless the logits change."""
        owners, extras, sent, _, head, _ = choice
        hidden, logits, tokens = Outputs(outputs.hidden) if head else outputs
        if logits is None:
            logits = self.logits(batch, inputs.sampling(hidden), owners if head else [])
        adjusts = extras.biases or extras.penalised_rows or extras.masked
        if sent:
            bias_places, bias_values, places, strengths, reported = sent
            with self._platform.between_kernels():
                logits = logits.contiguous()
                raw = logits.index_select(0, reported) if extras.reported_rows else None
                if extras.biases:
                    logits.view(-1).index_add_(0, bias_places, bias_values)
                if extras.penalised_rows:
                    self._penalties.apply(logits, places, strengths, extras.seen, extras.counted)
        if extras.masked:
            with self._platform.between_kernels():
                logits = self.constraints.apply(batch, logits)
        if tokens is None or adjusts:
            if head:
                slots = [each.adapter_slot for each in owners]
                tokens = head.sample(batch, logits, inputs.settings, inputs.keys, slots)
            else:
                tokens = self._sample(batch, logits, inputs.settings, inputs.keys)
            self._inputs.keep_tokens(inputs, batch, tokens)
        if not sent:
            return tokens, None
        with self._platform.between_kernels():
            if extras.penalised_rows:
                self._penalties.remember(tokens, places)
            return tokens, None if raw is None else tabulate(raw, tokens[reported], extras.rivals)

    def _unusual_draws(self, schedule: Schedule[Answer], owners: list[Answer]) -> list[Draw]:
        if not schedule.drafts:
            return [Draw(row, each, each.computed) for row, each in enumerate(owners) if each.seat in self._unusual]
        lengths = (each.computed - ahead for each in dict.fromkeys(owners) for ahead in range(len(each.drafts), -1, -1))
        return [each for each in map(Draw, range(len(owners)), owners, lengths) if each.answer.seat in self._unusual]

    def _may_record(self, shape: StepShape, extras: Extras) -> bool:
        if extras == _PLAIN or (shape, extras) in self._made:
            return True
        return self._recordings_left > 0 and (holds_torch_calls(self._replays.recorder) or not _has_arrays(extras))

    def _own_head(self, answers: list[Answer]) -> AdaptedHead | None:
        if self._lora and any(each.adapter and each.adapter.changes_head for each in answers):
            return self._lora.head
        return None


def _has_arrays(extras: Extras) -> bool:
    return bool(extras.biases or extras.penalised_rows or extras.reported_rows)


def _blank_arrays(extras: Extras) -> list[np.ndarray]:
    rows, biases = extras.penalised_rows, extras.biases
    shapes = [(biases,), (biases,), (6, rows), (3, rows), (extras.reported_rows,)]
    dtypes = "int64", "float32", "int64", "float32", "int64"
    return [np.zeros(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _rounded(count: int, least: int = 1) -> int:
    """To a power of two, so that all smaller sizes together take no more memory than this one."""
    return count and max(1 << (count - 1).bit_length(), least)


def _padded(array: np.ndarray, size: int) -> np.ndarray:
    return array if len(array) == size else np.concatenate([array, np.zeros(size - len(array), array.dtype)])
