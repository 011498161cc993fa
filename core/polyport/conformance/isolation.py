"""Running trials in other processes, so that a kernel which crashes or hangs costs only its own verdict."""

import math
import os
import pickle
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, Self

import torch

from polyport.conformance.batches import Extent
from polyport.conformance.trial import trial
from polyport.errors import OptionError
from polyport.platform import Platform
from polyport.registry.kernel import Candidate
from polyport.subprocesses import describe_exit, start_python

_DEFAULT_TIMEOUT = 600
"""Seconds. Some libraries compile for minutes on first use."""
_MOST_WORKERS = 8
_WORKER_BYTES = 4 * 2**30
"""Of the device's memory: a context, and the weights of a large op."""


class Verdict(NamedTuple):
    failure: str | None
    lasting: bool = True
    """False if the cause may pass, as a lack of memory does."""


class Job(NamedTuple):
    candidate: Candidate
    extents: Sequence[Extent]
    task: Callable[[Candidate, Platform, Sequence[Extent]], str | None] = trial


def judge(job: Job, platform: Platform) -> Verdict:
    try:
        with torch.inference_mode(), platform.active():
            return Verdict(job.task(job.candidate, platform, job.extents))
    except Exception as error:
        return Verdict(f"it raised {type(error).__name__}: {error}", lasting=False)


class _Worker:
    """A process with one job at a time, so that whatever happens to it is that job's doing."""

    def __init__(self) -> None:
        self._timeout = _whole_number("POLYPORT_PROBE_TIMEOUT") or _DEFAULT_TIMEOUT
        (inward, self._requests), (self.answers, outward) = Pipe(duplex=False), Pipe(duplex=False)  # not sockets
        with inward, outward:
            self._process = start_python(__name__, "serve", inward.fileno(), outward.fileno())
        self.deadline, self.is_sound = math.inf, True
        self.verdict: Verdict | None = None

    def begin(self, request: bytes) -> None:
        self.deadline, self.verdict = math.inf, None
        with suppress(ConnectionError):  # `has_finished` finds out why
            self._requests.send_bytes(request)

    def has_finished(self) -> bool:
        """With no verdict, if the process cannot import the job's classes."""
        try:
            while self.answers.poll():
                if (answer := self.answers.recv()) is not True:
                    self.verdict, self.is_sound = answer, answer is None or answer.lasting
                    return True
                self.deadline = time.monotonic() + self._timeout  # the clock starts once its imports are done
            if time.monotonic() < self.deadline:
                return False
            self.verdict = Verdict(f"it hung for {self._timeout} s")
        except (EOFError, ConnectionError):
            code = self._process.wait()
            self.verdict = Verdict(
                f"it crashed its process ({describe_exit(code)})", lasting=-code not in (signal.SIGKILL, signal.SIGTERM)
            )
        self.is_sound = False
        return True

    def kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it started

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._requests.close()
        self.answers.close()


class Trials:
    """Processes start when they are needed, and one is replaced after a job that may have left its device broken."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._isolates = platform.isolates_probes and os.name == "posix"
        self._workers: list[_Worker] = []

    def run(self, job: Job) -> Verdict:
        """Here, if another process cannot import the classes, as when a script or a function defines them."""
        verdicts = dict(self.run_apart([job], 1)) if self._isolates else {}
        return verdicts.get(0) or judge(job, self._platform)

    def affordable_workers(self) -> int:
        if not self._isolates:
            return 0
        return _whole_number("POLYPORT_PROBE_WORKERS") or min(
            _MOST_WORKERS, torch.get_num_threads() - 1, self._platform.spare_memory(1.0) // _WORKER_BYTES
        )

    def run_apart(self, jobs: Sequence[Job], at_once: int) -> Iterator[tuple[int, Verdict]]:
        """Yield each job's index and verdict as it finishes. Those that cannot run apart are left out."""
        platform, waiting, busy = self._platform, deque[tuple[int, bytes]](), dict[_Worker, int]()
        for index, job in enumerate(jobs):
            with suppress(pickle.PicklingError, AttributeError):
                waiting.append((index, pickle.dumps((type(platform), platform.index, job))))
        while waiting or busy:
            while waiting and len(busy) < at_once:
                if len(busy) == len(self._workers):
                    self._workers.append(_Worker())
                worker = next(each for each in self._workers if each not in busy)
                busy[worker], request = waiting.popleft()
                worker.begin(request)
            seconds = min(each.deadline for each in busy) - time.monotonic()
            wait([each.answers for each in busy], None if seconds == math.inf else max(seconds, 0))
            for worker in [each for each in busy if each.has_finished()]:
                index = busy.pop(worker)
                if not worker.is_sound:
                    self._workers.remove(worker)
                    worker.close()
                if worker.verdict:
                    yield index, worker.verdict

    def close(self) -> None:
        for worker in self._workers:  # all first, since a process takes a while to give its device back
            worker.kill()
        while self._workers:
            self._workers.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _whole_number(variable: str) -> int | None:
    text = os.environ.get(variable)
    if text and not (text.isdecimal() and int(text)):
        raise OptionError(f"{variable} must be a whole number above 0, not {text!r}")
    return int(text) if text else None


def serve(inward: int, outward: int) -> None:
    requests, answers, platform = Connection(inward), Connection(outward), None
    with suppress(EOFError, ConnectionError):
        while True:
            request = requests.recv_bytes()
            try:
                kind, index, job = pickle.loads(request)
                platform = platform or kind(index)
            except Exception:
                answers.send(None)
            else:
                answers.send(True)
                answers.send(judge(job, platform))
