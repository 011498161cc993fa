"""Running trials in a second process, so that a kernel which crashes or hangs costs only its own verdict."""

import os
import pickle
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple, Self

import torch

from polyport.conformance.batches import Extent
from polyport.conformance.trial import trial
from polyport.errors import OptionError
from polyport.platform import Platform
from polyport.registry.kernel import Candidate
from polyport.subprocesses import describe_exit, start_python

_TIMEOUT_VARIABLE = "POLYPORT_PROBE_TIMEOUT"
_DEFAULT_TIMEOUT = 600
"""Seconds. Some libraries compile for minutes on first use."""


class Verdict(NamedTuple):
    failure: str | None
    lasting: bool = True
    """False if the cause may pass, as a lack of memory does."""


def judge(candidate: Candidate, platform: Platform, extents: Sequence[Extent]) -> Verdict:
    try:
        with torch.inference_mode(), platform.active():
            return Verdict(trial(candidate, platform, extents))
    except Exception as error:
        return Verdict(f"it raised {type(error).__name__}: {error}", lasting=False)


class Trials:
    """The process starts with the first trial, and is replaced after one that may have left the device broken."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._worker: tuple[subprocess.Popen[bytes], Connection, Connection] | None = None

    def run(self, candidate: Candidate, extents: Sequence[Extent]) -> Verdict:
        isolated = self._platform.isolates_probes and os.name == "posix"
        verdict = self._run_apart(candidate, extents) if isolated else None
        return verdict or judge(candidate, self._platform, extents)

    def _run_apart(self, candidate: Candidate, extents: Sequence[Extent]) -> Verdict | None:
        """None if another process cannot import the classes, as when a script or a function defines them."""
        platform, timeout = self._platform, _timeout()
        try:
            request = pickle.dumps((type(platform), platform.index, candidate, extents))
        except (pickle.PicklingError, AttributeError):
            return None
        process, requests, answers = self._worker = self._worker or _start()
        try:
            requests.send_bytes(request)
            if not answers.recv():  # the clock starts once its imports are done
                return None
            answered = answers.poll(timeout)
            verdict = answers.recv() if answered else Verdict(f"it hung for {timeout} s")
        except (EOFError, ConnectionError):
            answered, code = False, process.wait()
            verdict = Verdict(
                f"it crashed its process ({describe_exit(code)})", lasting=-code not in (signal.SIGKILL, signal.SIGTERM)
            )
        if not (answered and verdict.lasting):
            self.close()
        return verdict

    def close(self) -> None:
        if self._worker:
            (process, requests, answers), self._worker = self._worker, None
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
            process.wait()
            requests.close()
            answers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _timeout() -> int:
    text = os.environ.get(_TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT)
    if not text.isdecimal() or not int(text):
        raise OptionError(f"{_TIMEOUT_VARIABLE} must be a whole number of seconds, not {text!r}")
    return int(text)


def _start() -> tuple[subprocess.Popen[bytes], Connection, Connection]:
    (inward, requests), (answers, outward) = Pipe(duplex=False), Pipe(duplex=False)  # a duplex one is a socket
    with inward, outward:
        return start_python(__name__, "serve", inward.fileno(), outward.fileno()), requests, answers


def serve(inward: int, outward: int) -> None:
    requests, answers, platform = Connection(inward), Connection(outward), None
    with suppress(EOFError, ConnectionError):
        while True:
            request = requests.recv_bytes()
            try:
                kind, index, candidate, extents = pickle.loads(request)
                platform = platform or kind(index)
            except Exception:
                answers.send(False)
            else:
                answers.send(True)
                answers.send(judge(candidate, platform, extents))
