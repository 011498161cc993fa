"""Launching a scheduled step on the device, without waiting for it."""

from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from torch import Tensor

from polyport.batch import Batch
from polyport.engine.answer import Answer
from polyport.engine.capacity import SCORED_ROWS_AT_ONCE, Capacity
from polyport.engine.inputs import InputBuilder, StepInputs
from polyport.engine.logprobs import PendingLogprobs, to_host
from polyport.engine.penalties import Penalties, adjusts_logits
from polyport.engine.replays import Replays
from polyport.engine.scheduler import Schedule
from polyport.layers.chain import Chain
from polyport.layers.model import Model
from polyport.platform import Fence, Platform


@dataclass
class Launched:
    """A step's results. They may be read once the device has passed the fence."""

    answers: list[Answer]
    fence: Fence = field(init=False)
    tokens: Tensor | None = None
    logprobs: tuple[list[Answer], PendingLogprobs] | None = None
    prompt_logprobs: list[tuple[Answer, int, PendingLogprobs]] = field(default_factory=list)
    """Each with the position of its first token."""


class Runner:
    def __init__(self, model: Model, sample: Chain, platform: Platform, capacity: Capacity, replay: bool) -> None:
        self._model, self._sample, self._platform = model, sample, platform
        self._inputs = InputBuilder(platform, capacity.sequences, capacity.rows, capacity.max_len, capacity.page_size)
        self.replays = Replays(model, self._choose, self._inputs, platform, capacity, enabled=replay)
        self._penalties = Penalties(platform, capacity.sequences, capacity.max_len)
        self._is_plain = [True] * capacity.sequences
        """For each seat: its logits go straight to the sampler, and nobody reads them."""

    def launch(self, schedule: Schedule[Answer]) -> Launched:
        for answer in schedule.admitted:
            self._penalties.admit(answer)
            self._is_plain[answer.seat] = answer.params.logprobs is None and not adjusts_logits(answer.params)
        launched = Launched(schedule.sampling())
        count = len(launched.answers)
        plain = all(self._is_plain[answer.seat] for answer in launched.answers)
        tokens = None
        if shape := self.replays.shape_for(schedule):
            replay = self.replays.get(shape)
            inputs = self._inputs.build(schedule, shape)
            hidden = replay.model.replay(inputs.batch)
            tokens = replay.choice.replay(inputs.batch) if plain else None
        else:
            scored = _scored_spans(schedule)
            inputs = self._inputs.build(schedule, scored_rows=[row for _, _, rows in scored for row in rows])
            hidden = self._model(inputs.batch)
            self._score_prompts(launched, inputs.batch, hidden[count:], scored)
        if count:
            if tokens is None:
                own = hidden[: len(inputs.seats)]
                tokens = (
                    self._choose(inputs.batch, own, inputs) if plain else self._choose_adjusted(launched, own, inputs)
                )
            self._inputs.last_tokens.index_copy_(0, inputs.seats, tokens)
            launched.tokens = to_host(tokens)
        launched.fence = self._platform.fence()
        return launched

    def _choose(self, batch: Batch, hidden: Tensor, inputs: StepInputs) -> Tensor:
        return self._sample(batch, self._model.head(batch, hidden), inputs.settings, inputs.keys)

    def _choose_adjusted(self, launched: Launched, hidden: Tensor, inputs: StepInputs) -> Tensor:
        answers = launched.answers
        logits = self._model.head(inputs.batch, hidden)
        rivals = {row: each.params.logprobs for row, each in enumerate(answers) if each.params.logprobs is not None}
        with self._platform.between_kernels():
            if rivals:
                rows = self._platform.upload(np.array(list(rivals)))
                logprobs = logits.index_select(0, rows).log_softmax(1)
            self._penalties.apply(logits, answers)
            tokens = self._sample(inputs.batch, logits, inputs.settings, inputs.keys)
            self._penalties.remember(tokens, answers)
            if rivals:
                pending = PendingLogprobs(logprobs, tokens[rows], list(rivals.values()))
                launched.logprobs = [answers[row] for row in rivals], pending
        return tokens

    def _score_prompts(
        self, launched: Launched, batch: Batch, hidden: Tensor, scored: list[tuple[Answer, int, range]]
    ) -> None:
        for (answer, first, _), own in zip(scored, hidden.split([len(rows) for *_, rows in scored]), strict=True):
            tokens = self._platform.upload(np.array(answer.tokens[first : first + len(own)]))
            rivals = [answer.params.prompt_logprobs or 0] * len(own)
            pending = PendingLogprobs(self._model.head(batch, own).log_softmax(1), tokens, rivals)
            launched.prompt_logprobs.append((answer, first, pending))


def _scored_spans(schedule: Schedule[Answer]) -> list[tuple[Answer, int, range]]:
    """Blocks of rows whose next prompt token needs a log-probability, each with that token's first position."""
    spans = []
    first_rows = accumulate((chunk.stop - chunk.start for chunk in schedule.chunks), initial=len(schedule.decodes))
    for (answer, start, stop, _), row in zip(schedule.chunks, first_rows, strict=False):
        if answer.scores_prompt:
            rows = range(row, row + min(stop, len(answer.request.prompt_token_ids) - 1) - start)
            for at in range(0, len(rows), SCORED_ROWS_AT_ONCE):
                spans.append((answer, start + at + 1, rows[at : at + SCORED_ROWS_AT_ONCE]))
    return spans
