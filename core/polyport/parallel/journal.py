"""How a replica's ranks stay in step. Each has its own scheduler, and the followers repeat the leader's calls to it.

So a step's message holds only what is new: arrivals, the last tokens, and departures.
"""

from itertools import count
from typing import Any, cast

import torch

from polyport.engine.answer import Answer
from polyport.engine.capacity import Capacity
from polyport.engine.runner import Runner
from polyport.engine.schedule import Schedule
from polyport.engine.scheduler import Scheduler
from polyport.errors import EngineError
from polyport.lora.files import AdapterFiles
from polyport.lora.slots import AdapterSlots
from polyport.parallel.adapters import FollowingStore
from polyport.parallel.messages import Line
from polyport.parallel.wire import Packer, Unpacker, adapter_files
from polyport.platform import Platform


class JournalingScheduler(Scheduler[Answer]):
    def __init__(self, line: Line, capacity: Capacity, prefix_caching: bool, adapters: AdapterSlots | None) -> None:
        super().__init__(capacity, prefix_caching, adapters)
        self._line, self._packer, self._counter = line, Packer(), count()
        self._numbers: dict[Answer, int] = {}
        self._entries: list[tuple[Any, ...]] = []
        self._note("reset")

    def add(self, sequence: Answer) -> None:
        self._numbers[sequence] = number = next(self._counter)
        self._note("add", number, self._packer.pack(sequence))
        super().add(sequence)

    def remove(self, sequence: Answer) -> None:
        if sequence in self._numbers:  # not if it came before a reset
            self._note("remove", self._numbers.pop(sequence))
        super().remove(sequence)

    def settle(self, sequence: Answer, accepted: int) -> None:
        self._note("settle", self._numbers[sequence], accepted)
        super().settle(sequence, accepted)

    def accept(self, sequences: list[Answer], tokens: list[int]) -> None:
        self._note("accept", [self._numbers[each] for each in sequences], tokens)
        super().accept(sequences, tokens)

    def restart(self, sequence: Answer) -> None:
        self._note("restart", self._numbers[sequence])
        super().restart(sequence)

    def forget_prefixes(self) -> None:
        self._note("forget_prefixes")
        super().forget_prefixes()

    def release(self) -> None:
        self._note("release")
        super().release()

    def schedule(self, admissions: int | None = None) -> Schedule[Answer]:
        if not (self._running or self._waiting):
            return Schedule()
        running = self._running if self._capacity.drafts else ()
        drafts = [(self._numbers[each], each.drafts) for each in running if each.drafts and each in self._numbers]
        schedule = super().schedule()
        self._note("schedule", drafts, len(schedule.admitted) if schedule.awaits_adapter else -1)
        if schedule:
            self._send()
        return schedule

    def forget(self, files: AdapterFiles) -> None:
        """At once, since this replica may have no step for a long time."""
        self._note("forget", files)
        self._send()

    def _note(self, *call: Any) -> None:
        self._entries.append(call)

    def _send(self) -> None:
        self._line.send(self._entries)
        self._entries = []


class Follower:
    """An entry is the name of a public method, followed by its arguments."""

    def __init__(self, runner: Runner, platform: Platform, capacity: Capacity, prefix_caching: bool) -> None:
        self._runner, self._platform, self._capacity, self._prefix_caching = runner, platform, capacity, prefix_caching
        self._unpacker = Unpacker()

    def follow(self, line: Line) -> None:
        """Until the leader sends None."""
        with torch.inference_mode(), self._platform.active():
            while (entries := line.receive()) is not None:
                for name, *arguments in entries:
                    getattr(self, name)(*arguments)

    def reset(self) -> None:
        self._answers: dict[int, Answer] = {}
        self._drafting: list[Answer] = []
        self._scheduler: Scheduler[Answer] = Scheduler(self._capacity, self._prefix_caching, self._runner.reset())

    def add(self, number: int, packed: list[Any]) -> None:
        self._answers[number] = self._unpacker.unpack(*packed)
        self._scheduler.add(self._answers[number])

    def remove(self, number: int) -> None:
        self._scheduler.remove(self._answers.pop(number))

    def settle(self, number: int, accepted: int) -> None:
        self._scheduler.settle(self._answers[number], accepted)

    def accept(self, numbers: list[int], tokens: list[int]) -> None:
        self._scheduler.accept([self._answers[number] for number in numbers], tokens)

    def restart(self, number: int) -> None:
        self._scheduler.restart(self._answers[number])

    def forget(self, files: list[Any]) -> None:
        assert self._runner.lora
        cast(FollowingStore, self._runner.lora.store).forget(adapter_files(files))

    def forget_prefixes(self) -> None:
        self._scheduler.forget_prefixes()

    def release(self) -> None:
        self._scheduler.release()

    def schedule(self, drafts: list[tuple[int, list[int]]], admissions: int) -> None:
        for answer in self._drafting:
            answer.drafts = []
        self._drafting = [self._answers[number] for number, _ in drafts]
        for answer, (_, own) in zip(self._drafting, drafts, strict=True):
            answer.drafts = own
        schedule = self._scheduler.schedule(admissions)
        for _, reason in schedule.failed:
            raise EngineError(reason)
        if schedule:
            (self._runner.launch if self._runner.samples else self._runner.pass_on)(schedule)
