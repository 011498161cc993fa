"""The engine of a rank that others follow. Once a step has failed, the ranks are out of step for good."""

import gc
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from polyport.engine.answer import Answer
from polyport.engine.engine import Engine
from polyport.engine.scheduler import Scheduler
from polyport.errors import EngineError
from polyport.lora.files import AdapterFiles
from polyport.parallel.adapters import FollowingStore, LeadingStore
from polyport.parallel.interrupts import interrupts_deferred
from polyport.parallel.journal import JournalingScheduler
from polyport.parallel.launcher import Launcher
from polyport.parallel.world import World

_WATCH_SECONDS = 0.1


class Leader(Engine):
    def __init__(self, world: World, launcher: Launcher, step_seconds: float, *arguments: Any) -> None:
        self.world, self.launcher, self._step_seconds = world, launcher, step_seconds
        self.failure: str | None = None
        self.on_failure: Callable[[str], object] = lambda _: None
        self._step_began: float | None = None
        self._closed, self._failing = threading.Event(), threading.Lock()
        self._catching_up = False
        super().__init__(*arguments)
        store = self._runner.lora and self._runner.lora.store
        self._leading_store = store if isinstance(store, LeadingStore) else None
        if self._leading_store:
            self._leading_store.failure = lambda: self.failure
        self._watcher = threading.Thread(target=self._watch, name="polyport-watcher", daemon=True)
        self._watcher.start()

    def new_scheduler(self) -> Scheduler[Answer]:
        if self.world.layout.replica_size == 1:
            return super().new_scheduler()
        return JournalingScheduler(self.world.journal, self.capacity, self._prefix_caching, self._runner.reset())

    @interrupts_deferred()
    def add(self, answers: Iterable[Answer]) -> None:
        super().add(answers)

    @interrupts_deferred()
    def abort(self, answers: Iterable[Answer]) -> None:
        super().abort(answers)

    @interrupts_deferred()
    def catch_up(self) -> None:
        self._catching_up = True
        try:
            while self._scheduled:
                self.step()
        finally:
            self._catching_up = False

    def step(self) -> list[Answer]:
        with interrupts_deferred():
            try:
                self._step_began = time.monotonic()
                advanced = [] if self.failure else self.healthy_step()
            except Exception as error:
                time.sleep(2 * _WATCH_SECONDS)  # the watcher may know which worker it was
                self.fail(f"a step failed, and the workers cannot go on: {error}")
                self.reset()
                raise EngineError(self.failure) from error
            finally:
                self._step_began = None
        if self.failure:
            self.fail(self.failure)
            self.reset()
            raise EngineError(self.failure)
        return advanced

    def healthy_step(self) -> list[Answer]:
        while self._leading_store and self._leading_store.dropped:
            self.forget(self._leading_store.dropped.popleft())
        return super().step()

    def forget(self, files: AdapterFiles) -> None:
        """Rank 0 has let an adapter go, so every request for it has been removed by now."""
        if isinstance(store := self.adapter_store, FollowingStore):
            store.forget(files)
        if isinstance(self.scheduler, JournalingScheduler):
            self.scheduler.forget(files)

    def reset(self) -> None:
        """Earlier stages have begun the steps that are scheduled, so those must run."""
        while not self.failure and self._scheduled and not self._stepping:
            self.abort(list(self._unfinished))
            self.step()
        super().reset()

    def fail(self, cause: str) -> None:
        """Returns once the workers have ended, whichever thread ends them."""
        with self._failing:
            if self.failure is None:
                self.failure = cause
                self.launcher.close()
                self.world.abort()
                self.on_failure(cause)

    def close(self) -> None:
        if self._closed.is_set():
            return
        with suppress(EngineError):
            self.reset()
        self._closed.set()
        self._watcher.join()
        if not self.failure:
            with suppress(RuntimeError):
                self.dismiss()
        self.launcher.close(patience=0 if self.failure else 5)
        self._leading_store = None
        del self._runner, self.drafter  # recordings that hold collectives must go before their groups
        gc.collect()
        self.world.close()

    def dismiss(self) -> None:
        if self._runner.lora:
            self._runner.lora.store.close()
        self.world.journal.send(None)
        self.world.journal.flush()

    def overdue(self, now: float) -> str | None:
        store = self._leading_store
        if store and now - (store.waiting_since or now) > self._step_seconds:
            return "a rank that is loading an adapter"
        began = self._step_began
        if began is None or now - began <= self._step_seconds:
            return None
        first, others = self.world.layout.rank, self.world.layout.replica_size - 1
        return f"one of ranks {first + 1} to {first + others}" if others > 1 else f"rank {first + others}"

    def _schedule(self) -> bool:
        return not self._catching_up and super()._schedule()

    def _watch(self) -> None:
        while not self.failure and not self._closed.wait(_WATCH_SECONDS):
            if cause := self.launcher.failure():
                self.fail(cause)
            elif late := self.overdue(time.monotonic()):
                self.fail(f"{late} has not answered for {self._step_seconds:g} s, which is distributed_timeout_seconds")
