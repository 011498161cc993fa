"""Launching a scheduled step on the device. The host waits for it only where drafts or masks depend on its tokens."""

from itertools import accumulate

import numpy as np
from torch import Tensor, float16, float32

from polyport.batch import Batch, RowKind
from polyport.engine.answer import Answer
from polyport.engine.capacity import SCORED_ROWS_AT_ONCE, Capacity
from polyport.engine.choosing import Chooser, Outputs
from polyport.engine.draft_heads import Frontier, HeadDrafter
from polyport.engine.inputs import InputBuilder, StepInputs
from polyport.engine.launched import Launched
from polyport.engine.logprobs import PendingLogprobs, tabulate, to_host
from polyport.engine.replays import Replays
from polyport.engine.schedule import Schedule
from polyport.engine.scrubbing import Scrubber
from polyport.engine.shapes import StepShape
from polyport.engine.sharing import PrefixFinder
from polyport.layers.chain import Chain
from polyport.layers.model import Model
from polyport.lora.runtime import Lora
from polyport.lora.slots import AdapterSlots
from polyport.platform import Platform
from polyport.recording import holds_torch_calls

_MOST_ROWS_IN_ONE_GRAPH = 32
"""Such a recording keeps its logits for good. A longer step hardly notices a second launch."""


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
        self._model, self.lora, self._platform = model, lora, platform
        self._inputs = inputs = InputBuilder(model, platform, capacity)
        kinds, heads = RowKind.ANY if replay else RowKind(0), model.draft_heads
        self.replays = Replays(self._forward, model, inputs, platform, capacity, kinds)
        self.head_drafter = HeadDrafter(heads, sample, inputs, platform, capacity, replay) if heads else None
        self._chooser = Chooser(model, sample, mask, lora, inputs, self.replays, platform, capacity)
        self.constraints = self._chooser.constraints
        self._prefixes = PrefixFinder(capacity.page_size, platform.least_shared_saving)

    def record_all(self) -> None:
        self.replays.record_all(self._chooser.recording if self.samples else None)
        for replays in self.head_drafter.replays if self.head_drafter else ():
            replays.record_all()

    def reset(self) -> AdapterSlots | None:
        """Returns the slots for a new scheduler."""
        if self.lora:
            self.lora.slots.reset()
        return self.lora.slots if self.lora else None

    def pass_on(self, schedule: Schedule[Answer]) -> None:
        """Launch a step on a stage that does not sample."""
        self._scrubber.before(schedule)
        self._run_step(schedule, self._shape_for(schedule), [])

    def launch(self, schedule: Schedule[Answer]) -> Launched:
        """Queue the model and the choice of tokens. Whatever may record comes before the inputs are built."""
        self._scrubber.before(schedule)
        launched, shape = Launched(schedule.sampling()), self._shape_for(schedule)
        choice, count = self._chooser.prepare(schedule, launched.answers, shape), len(launched.answers)
        if self.head_drafter:
            self.head_drafter.prepare(shape)
        scored = _scored_spans(schedule) if schedule.chunks and not shape else []
        inputs, outputs = self._run_step(schedule, shape, [row for _, _, rows in scored for row in rows])
        if scored:
            self._score_prompts(launched, inputs.batch, inputs.outputs(outputs.hidden)[count:], scored)
        if count:
            tokens, table = self._chooser.choose(choice, inputs, outputs)
            launched.tokens = to_host(tokens)
            if choice.rivals and table is not None:
                launched.logprobs = list(choice.rivals), PendingLogprobs(table, list(choice.rivals.values()))
            # Only float16 overflows so readily that each decode step is worth a check.
            if count > (unchecked := 0 if self._model.dtype == float16 else schedule.decode_rows):
                with self._platform.between_kernels():
                    ends = inputs.outputs(outputs.hidden)[unchecked:count]
                    launched.checksums = to_host(ends.sum(1, dtype=float32))
        launched.fence = self._platform.fence()
        if schedule.drafts or self.head_drafter:
            self._verify_and_draft(schedule, launched, inputs, outputs.hidden)
        if choice.extras.masked and launched.tokens is not None:
            self.constraints.remember(launched.tokens, launched.fence)
        return launched

    def _run_step(
        self, schedule: Schedule[Answer], shape: StepShape | None, scored_rows: list[int]
    ) -> tuple[StepInputs, Outputs]:
        recording = self.replays.get(shape) if shape else None
        inputs = self._inputs.build(schedule, shape, scored_rows)
        return inputs, recording.replay(inputs.batch) if recording else self._forward(inputs, inputs.batch)

    def _forward(self, inputs: StepInputs, batch: Batch) -> Outputs:
        """What a recording holds."""
        self._inputs.fetch_tokens(inputs, batch)
        hidden, shape = self._model(batch), inputs.shape
        is_small = shape and shape.sequences <= _MOST_ROWS_IN_ONE_GRAPH and not (shape.prompts and shape.is_rare)
        if is_small and self.samples and holds_torch_calls(self.replays.recorder):
            return self._chooser.choose_plainly(inputs, batch, hidden)
        return Outputs(hidden)

    def _shape_for(self, schedule: Schedule[Answer]) -> StepShape | None:
        if self.replays.reads_shared:
            schedule.shared = self._prefixes.find([] if schedule.drafts else schedule.decodes)
        return self.replays.shape_for(schedule)

    def _verify_and_draft(
        self, schedule: Schedule[Answer], launched: Launched, inputs: StepInputs, hidden: Tensor
    ) -> None:
        launched.fence.synchronize()
        drawn = [] if launched.tokens is None else launched.tokens.tolist()
        launched.accepted = _accepted_rows(schedule, drawn)
        if self.head_drafter:
            following, frontiers = _outcome(schedule, inputs.batch, launched.accepted, drawn)
            with self._platform.between_kernels():
                self.head_drafter.follow(inputs.batch, inputs.shape, hidden, following, frontiers)
            launched.fence = self._platform.fence()

    def _score_prompts(
        self, launched: Launched, batch: Batch, hidden: Tensor, scored: list[tuple[Answer, int, range]]
    ) -> None:
        for (answer, first, _), own in zip(scored, hidden.split([len(rows) for *_, rows in scored]), strict=True):
            tokens = self._platform.upload(np.array(answer.tokens[first : first + len(own)]))
            logits, rivals = self._chooser.logits(batch, own, [answer] * len(own)), answer.params.prompt_logprobs or 0
            pending = PendingLogprobs(tabulate(logits, tokens, rivals), [rivals] * len(own))
            launched.prompt_logprobs.append((answer, first, pending))


def _scored_spans(schedule: Schedule[Answer]) -> list[tuple[Answer, int, range]]:
    """Blocks of rows whose next prompt token needs a log-probability, each with that token's first position."""
    spans, first_row = [], schedule.decode_rows
    first_rows = accumulate((chunk.stop - chunk.start for chunk in schedule.chunks), initial=first_row)
    for (answer, start, stop, _), row in zip(schedule.chunks, first_rows, strict=False):
        if answer.scores_prompt:
            rows = range(row, row + min(stop, len(answer.request.prompt_token_ids) - 1) - start)
            for at in range(0, len(rows), SCORED_ROWS_AT_ONCE):
                spans.append((answer, start + at + 1, rows[at : at + SCORED_ROWS_AT_ONCE]))
    return spans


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
    following, row = np.zeros(batch.rows, np.int64), schedule.decode_rows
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
