"""The loop: launch the next step, then collect the one before it while the device works."""

from collections import deque
from collections.abc import Iterable

import torch

from polyport.engine.answer import Answer
from polyport.engine.capacity import Capacity
from polyport.engine.runner import Launched, Runner
from polyport.engine.scheduler import Scheduler
from polyport.errors import OutOfMemoryError
from polyport.platform import Platform


class Engine:
    def __init__(self, runner: Runner, platform: Platform, capacity: Capacity, prefix_caching: bool) -> None:
        self._runner, self._platform, self.capacity, self._prefix_caching = runner, platform, capacity, prefix_caching
        self._unfinished: set[Answer] = set()
        self._launched: deque[Launched] = deque()
        self._to_abort: list[Answer] = []
        self._stepping = False
        self.reset()

    def add(self, answers: Iterable[Answer]) -> None:
        for answer in answers:
            self._unfinished.add(answer)
            self.scheduler.add(answer)

    def abort(self, answers: Iterable[Answer]) -> None:
        # The garbage collector can close an abandoned stream in the middle of a step, which must finish first.
        self._to_abort += answers
        while self._to_abort and not self._stepping:
            if (answer := self._to_abort.pop()) in self._unfinished:
                self._drop(answer)
                answer.finish("abort")

    def reset(self) -> None:
        """Abort everything, and forget the prefix cache."""
        size = self.capacity
        self.scheduler: Scheduler[Answer] = Scheduler(
            size.pages, size.page_size, size.sequences, size.rows, self._prefix_caching
        )
        self._launched.clear()
        self._stepping = False
        self.abort(list(self._unfinished))

    def step(self) -> None:
        """Advance the unfinished answers, in place."""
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

    def _advance(self) -> None:
        if schedule := self.scheduler.schedule():
            self._launched.append(self._runner.launch(schedule))
        # The newest step stays in flight, unless it is done or there was nothing to launch.
        while self._launched and (len(self._launched) > bool(schedule) or self._launched[0].fence.query()):
            self._collect(self._launched.popleft())

    def _collect(self, step: Launched) -> None:
        step.fence.synchronize()
        for answer, first, pending in step.prompt_logprobs:
            known = answer.request.prompt_logprobs
            assert known is not None
            known += pending.read()[len(known) - first :]  # after a preemption, some come twice
        if step.logprobs:
            answers, pending = step.logprobs
            for answer, logprobs in zip(answers, pending.read(), strict=True):
                if answer.output.logprobs is not None and answer in self._unfinished:
                    answer.output.logprobs.append(logprobs)
        tokens = [] if step.tokens is None else step.tokens.tolist()
        for answer, token in zip(step.answers, tokens, strict=False):
            if answer in self._unfinished:
                self.scheduler.accept(answer, token)
                if answer.take(token):
                    self._drop(answer)

    def _drop(self, answer: Answer) -> None:
        self._unfinished.remove(answer)
        self.scheduler.remove(answer)
