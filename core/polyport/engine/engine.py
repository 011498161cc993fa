"""The loop: launch the next step, then collect the one before it while the device works."""

import logging
from collections import deque
from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

import torch

from polyport.engine.answer import Answer
from polyport.engine.capacity import Capacity
from polyport.engine.drafts import Drafter
from polyport.engine.launched import Launched
from polyport.engine.runner import Runner
from polyport.engine.schedule import Schedule
from polyport.engine.scheduler import Scheduler
from polyport.errors import OutOfMemoryError
from polyport.lora.store import AdapterStore
from polyport.platform import Platform

logger = logging.getLogger(__name__)

_OVERFLOW = "the model's activations overflowed on this request. Try dtype bfloat16"


class Statistics(NamedTuple):
    running: int
    waiting: int
    pages: int
    used_pages: int
    """Held by running answers. Pages that only the prefix cache keeps count as free."""
    preemptions: int
    verified_drafts: int
    accepted_drafts: int


class Engine:
    def __init__(
        self, runner: Runner, drafter: Drafter | None, platform: Platform, capacity: Capacity, prefix_caching: bool
    ) -> None:
        self._runner, self._platform, self.capacity, self._prefix_caching = runner, platform, capacity, prefix_caching
        self.drafter = drafter
        self.verified_drafts = self.accepted_drafts = 0
        self._unfinished: set[Answer] = set()
        self._scheduled: deque[Schedule[Answer]] = deque()
        """In a pipeline, earlier stages are at work on these."""
        self._launched: deque[Launched] = deque()
        self._to_abort: list[Answer] = []
        self._advanced: list[Answer] = []
        self._stepping = self._has_overflowed = False
        self.reset()

    @property
    def is_idle(self) -> bool:
        return not (self._unfinished or self._scheduled or self._launched)

    @property
    def adapter_store(self) -> AdapterStore:
        assert self._runner.lora, "a request's adapter is checked against `enable_lora` first"
        return self._runner.lora.store

    def statistics(self) -> Statistics:
        scheduler, pages = self.scheduler, self.capacity.pages
        return Statistics(
            scheduler.running, len(self._unfinished) - scheduler.running, pages, pages - scheduler.pool.available,
            scheduler.preemptions, self.verified_drafts, self.accepted_drafts,
        )  # fmt: skip

    def add(self, answers: Iterable[Answer]) -> None:
        for answer in answers:
            self._unfinished.add(answer)
            self.scheduler.add(answer)

    def abort(self, answers: Iterable[Answer]) -> None:
        # The garbage collector can close an abandoned stream in the middle of a step, which must finish first.
        self._to_abort += answers
        while self._to_abort and not self._stepping:
            if self.holds(answer := self._to_abort.pop()):
                self._drop(answer)
                answer.finish("abort")

    def reset(self) -> None:
        """Abort everything, and forget the prefix cache."""
        self.scheduler = self.new_scheduler()
        self._scheduled.clear()
        self._launched.clear()
        self._stepping = False
        self.abort(list(self._unfinished))

    def new_scheduler(self) -> Scheduler[Answer]:
        return Scheduler(self.capacity, self._prefix_caching, self._runner.reset())

    def holds(self, answer: Answer) -> bool:
        return answer in self._unfinished

    def catch_up(self) -> None:
        """In a pipeline: run the steps that earlier stages have begun, and begin no others."""

    def close(self) -> None:
        self.reset()

    def step(self) -> list[Answer]:
        """Advance the unfinished answers, in place. Returns the owner of each token that was handed over."""
        advanced = self._advanced = []
        try:
            self._stepping = True
            with torch.inference_mode(), self._platform.active():
                self._advance()
            self._stepping = False
            self.abort(())
        except BaseException as error:
            # Ctrl-C can strike anywhere, and pages may be on offer that no step has written.
            self.reset()
            if isinstance(error, torch.OutOfMemoryError):
                raise OutOfMemoryError(
                    f"too little memory for a step: lower gpu_memory_utilization. {error}"
                ) from error
            raise
        return advanced

    def _advance(self) -> None:
        while len(self._scheduled) < self.capacity.stages and self._schedule():
            pass
        waits = not self._scheduled
        if self._scheduled:
            self._launched.append(self._runner.launch(self._scheduled.popleft()))
            if self.capacity.stages > 1:
                self.scheduler.release()
        # The newest step stays in flight, unless it is done, there was nothing to launch, or drafts depend on it.
        waits = waits or self._launched[-1].accepted is not None
        while self._launched and (waits or len(self._launched) > 1 or self._launched[0].fence.query()):
            waits |= self._collect(self._launched.popleft())

    def _schedule(self) -> bool:
        if schedule := self.scheduler.schedule():
            self._scheduled.append(schedule)
        for answer, reason in schedule.failed:
            self._fail(answer, reason)
        return bool(schedule)

    def _collect(self, step: Launched) -> bool:
        """Hand a step's results to its answers. Returns whether any now has drafts."""
        step.fence.synchronize()
        if overflowed := step.overflowed():
            self._contain_overflow(overflowed, step)
        for answer, first, pending in step.prompt_logprobs:
            known = answer.request.prompt_logprobs
            assert known is not None
            known += pending.read()[len(known) - first :]  # after a preemption, some come twice
        logprobs = dict(zip(step.logprobs[0], step.logprobs[1].read(), strict=True)) if step.logprobs else {}
        tokens = [] if step.tokens is None else step.tokens.tolist()
        for rows in [range(len(step.answers))] if step.accepted is None else self._settle(step.accepted):
            rows = [row for row in rows if step.answers[row] in self._unfinished and row not in step.void_rows]
            answers = [step.answers[row] for row in rows]
            self.scheduler.accept(answers, [tokens[row] for row in rows])
            self._advanced += answers
            for answer, row in zip(answers, rows, strict=True):
                if answer.take(tokens[row], logprobs.get(row)):
                    self._drop(answer)
        return self._propose_drafts(step)

    def _settle(self, accepted: dict[Answer, range]) -> list[list[int]]:
        """Returns each answer's first row, then each one's second, and so on, since any token may be its last."""
        for answer, rows in accepted.items():
            if answer in self._unfinished:
                answer.output.num_draft_tokens += len(answer.drafts)
                answer.output.num_accepted_tokens += len(rows) - 1
                self.verified_drafts += len(answer.drafts)
                self.accepted_drafts += len(rows) - 1
                self.scheduler.settle(answer, len(rows) - 1)
        return [[row for row in rows if row is not None] for rows in zip_longest(*accepted.values())]

    def _propose_drafts(self, step: Launched) -> bool:
        if self.drafter is None or any(later.accepted is not None for later in self._launched):
            return False
        going = [each for each in dict.fromkeys(step.answers) if each in self._unfinished and each.decoding]
        for answer in going:
            drafts = self.drafter.propose(answer)
            answer.drafts = [] if answer.grammar else drafts
        return any(answer.drafts for answer in going)

    def _contain_overflow(self, answers: list[Answer], step: Launched) -> None:
        """Within a step, NaN also spreads to a prompt's earlier rows, whose pages sound prompts may share.

        So each of these prompts may be only a victim, and gets one more try, without the prefix cache.
        """
        self.scheduler.forget_prefixes()
        for answer in filter(self._unfinished.__contains__, reversed(answers)):
            if self._prefix_caching and answer.reusable:
                for each in (step, *self._launched):
                    each.void(answer)
                self.scheduler.restart(answer)
                self._runner.constraints.rewind(answer)
            else:
                self._fail(answer, _OVERFLOW)
                if not self._has_overflowed:
                    logger.warning("Some answers ended in an error: %s", _OVERFLOW)
                self._has_overflowed = True

    def _fail(self, answer: Answer, reason: str) -> None:
        self._drop(answer)
        self._advanced.append(answer)
        answer.finish("error", reason)

    def _drop(self, answer: Answer) -> None:
        self._unfinished.remove(answer)
        self.scheduler.remove(answer)
