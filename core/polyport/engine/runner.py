"""Launching a scheduled step on the device. The host waits for it only where drafts or masks depend on its tokens."""

from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np
from torch import Tensor, float32

from polyport.batch import Batch, RowKind
from polyport.engine.answer import Answer
from polyport.engine.capacity import SCORED_ROWS_AT_ONCE, Capacity
from polyport.engine.constraints import Constraints
from polyport.engine.draft_heads import Frontier, HeadDrafter
from polyport.engine.inputs import PROMPT_SEQUENCES, InputBuilder, StepInputs, StepShape
from polyport.engine.logprobs import PendingLogprobs, to_host
from polyport.engine.penalties import Draw, Penalties, adjusts_logits
from polyport.engine.replays import Replays
from polyport.engine.scheduler import Schedule
from polyport.engine.scrubbing import Scrubber
from polyport.engine.sharing import PrefixFinder
from polyport.layers.chain import Chain
from polyport.layers.model import Model
from polyport.lora.head import AdaptedHead
from polyport.lora.runtime import Lora
from polyport.lora.slots import AdapterSlots
from polyport.platform import Fence, Platform
from polyport.recording import Recording


@dataclass
class Launched:
    """A step's results. They may be read once the device has passed the fence."""

    answers: list[Answer]
    """The owner of each row that samples."""
    fence: Fence = field(init=False)
    tokens: Tensor | None = None
    accepted: dict[Answer, range] | None = None
    """If the host has waited: each answer's rows whose tokens stand."""
    logprobs: tuple[list[int], PendingLogprobs] | None = None
    """With the rows that they belong to."""
    prompt_logprobs: list[tuple[Answer, int, PendingLogprobs]] = field(default_factory=list)
    """Each with the position of its first token."""
    checksum: Tensor | None = None
    """Of the hidden states that sample, in a step with prompts. An overflow shows in it."""


class Runner:
    def __init__(
        self,
        model: Model,
        sample: Chain,
        mask: Chain,
        lora: Lora | None,
        platform: Platform,
        capacity: Capacity,
        replay: bool,
        samples: bool,
        scrubber: Scrubber,
    ) -> None:
        """Only the last stage of a pipeline `samples`."""
        self.samples, self._scrubber = samples, scrubber
        self._model, self._sample, self.lora, self._platform = model, sample, lora, platform
        self._inputs = inputs = InputBuilder(model, platform, capacity)
        kinds, heads = RowKind.ANY if replay else RowKind(0), model.draft_heads
        self.replays = Replays(model, model, inputs, platform, capacity, kinds, self._choose if samples else None)
        self.head_drafter = HeadDrafter(heads, sample, inputs, platform, capacity, replay) if heads else None
        self._prefixes = PrefixFinder(capacity.page_size, platform.least_shared_saving)
        self._penalties = Penalties(platform, capacity.sequences, capacity.max_len)
        self._constraints = Constraints(mask, platform, max(capacity.sequences, capacity.verify_rows, PROMPT_SEQUENCES))
        self._masked_choices: dict[StepShape, Recording] = {}
        self._is_plain = [True] * capacity.sequences
        """For each seat: nothing but a grammar changes its logits, and nobody reads them."""

    def record_all(self) -> None:
        for replays in (self.replays, *(self.head_drafter.replays if self.head_drafter else ())):
            replays.record_all()

    def reset(self) -> AdapterSlots | None:
        """Returns the slots for a new scheduler."""
        if self.lora:
            self.lora.slots.reset()
        return self.lora.slots if self.lora else None

    def pass_on(self, schedule: Schedule[Answer]) -> None:
        """Launch a step on a stage that does not sample."""
        self._scrubber.before(schedule)
        shape = self._shape_for(schedule)
        run = self.replays.get(shape).model.replay if shape else self._model
        run(self._inputs.build(schedule, shape).batch)

    def launch(self, schedule: Schedule[Answer]) -> Launched:
        self._scrubber.before(schedule)
        for answer in schedule.admitted:
            self._penalties.admit(answer)
            unusual = answer.params.logprobs is not None or adjusts_logits(answer.params) or self._own_head([answer])
            self._is_plain[answer.seat] = not unusual
        launched = Launched(schedule.sampling())
        count = len(launched.answers)
        plain = all(self._is_plain[answer.seat] for answer in launched.answers)
        masked = any(answer.params.structured_outputs for answer in launched.answers)
        tokens, waits = None, schedule.drafts or self.head_drafter
        if shape := self._shape_for(schedule):
            replay = self.replays.get(shape)
            if self.head_drafter:
                self.head_drafter.prepare(shape)
            inputs = self._inputs.build(schedule, shape)
            hidden = replay.model.replay(inputs.batch)
            if plain and replay.choice:
                tokens = (
                    self._replay_masked(shape, launched, hidden, inputs)
                    if masked
                    else replay.choice.replay(inputs.batch)
                )
        else:
            scored = _scored_spans(schedule)
            inputs = self._inputs.build(schedule, scored_rows=[row for _, _, rows in scored for row in rows])
            hidden = self._model(inputs.batch)
            if scored:
                self._score_prompts(launched, inputs.batch, _outputs(hidden, inputs)[count:], scored)
        if count:
            if tokens is None and plain and not masked:
                tokens = self._choose(inputs.batch, hidden, inputs)
            elif tokens is None:
                tokens = self._choose_adjusted(schedule, launched, hidden, inputs)
            if not waits:
                self._inputs.last_tokens.index_copy_(0, inputs.seats, tokens)
            launched.tokens = to_host(tokens)
            if schedule.chunks:
                with self._platform.between_kernels():
                    launched.checksum = to_host(_outputs(hidden, inputs)[:count].sum(dtype=float32))
        launched.fence = self._platform.fence()
        if waits:
            launched.fence.synchronize()
            drawn = [] if launched.tokens is None else launched.tokens.tolist()
            launched.accepted = accepted = _accepted_rows(schedule, drawn)
            if self.head_drafter:
                with self._platform.between_kernels():
                    self.head_drafter.follow(
                        inputs.batch, shape, hidden, *_outcome(schedule, inputs.batch, accepted, drawn)
                    )
                launched.fence = self._platform.fence()
        if masked and launched.tokens is not None:
            self._constraints.remember(launched.tokens, launched.fence)
        return launched

    def _shape_for(self, schedule: Schedule[Answer]) -> StepShape | None:
        if self.replays.reads_shared:
            schedule.shared = self._prefixes.find([] if schedule.drafts else schedule.decodes)
        return self.replays.shape_for(schedule)

    def _own_head(self, answers: list[Answer]) -> AdaptedHead | None:
        return (
            self.lora.head
            if self.lora and any(each.adapter and each.adapter.changes_head for each in answers)
            else None
        )

    def _logits(self, batch: Batch, hidden: Tensor, owners: list[Answer]) -> Tensor:
        if head := self._own_head(owners):
            return head.logits(batch, hidden, [each.adapter_slot for each in owners])
        return self._model.head(batch, hidden)

    def _choose(self, batch: Batch, hidden: Tensor, inputs: StepInputs, masked: bool = False) -> Tensor:
        logits = self._model.head(batch, _outputs(hidden, inputs)[: len(inputs.seats)])
        logits = self._constraints.apply(batch, logits) if masked else logits
        return self._sample(batch, logits, inputs.settings, inputs.keys)

    def _replay_masked(self, shape: StepShape, launched: Launched, hidden: Tensor, inputs: StepInputs) -> Tensor:
        """Each size is recorded when a grammar first needs it, after one plain run."""
        with self._platform.between_kernels():
            self._constraints.send_masks(launched.answers)
        if shape not in self._masked_choices:
            choose = partial(self._choose, hidden=hidden, inputs=inputs, masked=True)
            choose(inputs.batch)
            self._masked_choices[shape] = self.replays.record(choose, inputs.batch)
        return self._masked_choices[shape].replay(inputs.batch)

    def _choose_adjusted(
        self, schedule: Schedule[Answer], launched: Launched, hidden: Tensor, inputs: StepInputs
    ) -> Tensor:
        draws = [
            Draw(answer, answer.seat, answer.computed - ahead)
            for answer in dict.fromkeys(launched.answers)
            for ahead in range(len(answer.drafts), -1, -1)
        ]
        logits = self._logits(inputs.batch, _outputs(hidden, inputs)[: len(inputs.seats)], launched.answers)
        rivals = {row: n for row, each in enumerate(launched.answers) if (n := each.params.logprobs) is not None}
        with self._platform.between_kernels():
            if rivals:
                rows = self._platform.upload(np.array(list(rivals)))
                logprobs = logits.index_select(0, rows).log_softmax(1)
            for answer in schedule.decodes:
                self._penalties.note_drafts(answer)
            self._penalties.apply(logits, draws)
            if any(answer.params.structured_outputs for answer in launched.answers):
                self._constraints.send_masks(launched.answers)
                logits = self._constraints.apply(inputs.batch, logits)
            if head := self._own_head(launched.answers):
                slots = [each.adapter_slot for each in launched.answers]
                tokens = head.sample(inputs.batch, logits, inputs.settings, inputs.keys, slots)
            else:
                tokens = self._sample(inputs.batch, logits, inputs.settings, inputs.keys)
            self._penalties.remember(tokens, draws)
            if rivals:
                launched.logprobs = list(rivals), PendingLogprobs(logprobs, tokens[rows], list(rivals.values()))
        return tokens

    def _score_prompts(
        self, launched: Launched, batch: Batch, hidden: Tensor, scored: list[tuple[Answer, int, range]]
    ) -> None:
        for (answer, first, _), own in zip(scored, hidden.split([len(rows) for *_, rows in scored]), strict=True):
            tokens = self._platform.upload(np.array(answer.tokens[first : first + len(own)]))
            rivals = [answer.params.prompt_logprobs or 0] * len(own)
            pending = PendingLogprobs(self._logits(batch, own, [answer] * len(own)).log_softmax(1), tokens, rivals)
            launched.prompt_logprobs.append((answer, first, pending))


def _scored_spans(schedule: Schedule[Answer]) -> list[tuple[Answer, int, range]]:
    """Blocks of rows whose next prompt token needs a log-probability, each with that token's first position."""
    spans, first_row = [], len(schedule.decodes) + schedule.drafts
    first_rows = accumulate((chunk.stop - chunk.start for chunk in schedule.chunks), initial=first_row)
    for (answer, start, stop, _), row in zip(schedule.chunks, first_rows, strict=False):
        if answer.scores_prompt:
            rows = range(row, row + min(stop, len(answer.request.prompt_token_ids) - 1) - start)
            for at in range(0, len(rows), SCORED_ROWS_AT_ONCE):
                spans.append((answer, start + at + 1, rows[at : at + SCORED_ROWS_AT_ONCE]))
    return spans


def _outputs(hidden: Tensor, inputs: StepInputs) -> Tensor:
    return hidden if inputs.output_rows is None else hidden.index_select(0, inputs.output_rows)


def _accepted_rows(schedule: Schedule[Answer], drawn: list[int]) -> dict[Answer, range]:
    """A row stands if every draft before it is the token that was drawn in its place."""
    accepted, row = {}, 0
    for answer in dict.fromkeys(schedule.sampling()):
        right = next((at for at, draft in enumerate(answer.drafts) if drawn[row + at] != draft), len(answer.drafts))
        accepted[answer] = range(row, row + right + 1)
        row += 1 + len(answer.drafts)
    return accepted


def _outcome(
    schedule: Schedule[Answer], batch: Batch, accepted: dict[Answer, range], drawn: list[int]
) -> tuple[np.ndarray, list[Frontier]]:
    """The token after each row of the batch, and where each answer that sampled now stands."""
    following, row = np.zeros(batch.rows, np.int64), len(schedule.decodes) + schedule.drafts
    following[:row] = drawn[:row]
    frontiers = [
        Frontier(each, accepted[each][-1], each.computed - len(each.drafts) + len(accepted[each]) - 1)
        for each in schedule.decodes
    ]
    for answer, start, stop, samples in schedule.chunks:
        tokens = answer.tokens[start + 1 : stop + 1] + ([drawn[accepted[answer][0]]] if samples else [])
        following[row : row + len(tokens)] = tokens
        row += len(tokens)
        if samples:
            frontiers.append(Frontier(answer, row - 1, stop))
    return following, frontiers
