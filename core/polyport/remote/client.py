"""Starting the engine's process, and talking to it from an event loop."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from itertools import count
from typing import Any

from polyport.errors import EngineError, PolyportError
from polyport.remote.channel import Channel, Failed, Progress, Ready
from polyport.remote.job import Job
from polyport.subprocesses import describe_exit, start_python

_SECONDS_TO_EXIT = 10


class EngineClient:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        (inward, orders), (reports, outward) = os.pipe(), os.pipe()
        self._orders, self._reports = Channel(orders, "w"), Channel(reports, "r")
        with FileIO(inward), FileIO(outward, "w"):
            self.process = start_python("polyport.remote.process", "main", inward, outward)
        self._last_words = "the engine's process has died"
        self._is_backed_up = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._jobs: dict[int, Job] = {}
        self._numbers = count()
        self.generated_tokens = 0
        self.failure: EngineError | None = None
        self.on_failure: Callable[[], object] = lambda: None
        self._orders.queue((model, options))
        self._orders.drain()

    def wait_until_ready(self) -> Ready:
        messages: list[Any] = []
        try:
            while not messages:
                messages = self._reports.receive()
        except EOFError:
            raise EngineError(f"the engine's process ended while it started ({self.close()})") from None
        if isinstance(ready := messages[0], Exception):
            raise ready
        self.statistics = ready.statistics
        return ready

    def listen(self) -> None:
        """On the running loop, from now on."""
        if self.failure:
            raise self.failure.with_traceback(None)
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._stop_listening()
            self._loop = loop
            loop.add_reader(self._reports.end, self._receive)
            self._flush()

    def start(self, job: Job) -> None:
        self.listen()
        job.number = next(self._numbers)
        self._jobs[job.number] = job
        self._order("add", job.number, job.pickled)
        job.pickled = b""

    def abort(self, job: Job, error: PolyportError | None = None) -> None:
        if self._jobs.pop(job.number, None):
            job.end(error)
            self._order("abort", job.number)

    def abort_all(self, error: PolyportError) -> None:
        for job in list(self._jobs.values()):
            self.abort(job, error)

    def close(self) -> str:
        """Returns how the process ended."""
        self._fail(EngineError("this AsyncLLM has been closed"))
        if not self._orders.end.closed:
            with self._orders.end, suppress(ConnectionError):
                self._orders.queue(None)  # closing is not enough if the user's script has forked
                self._orders.flush()
        try:
            code = self.process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            code = self.process.wait()
        self._reports.end.close()
        return describe_exit(code)

    def _order(self, *order: Any) -> None:
        if not self.failure:
            self._orders.queue(order)
            self._flush()

    def _flush(self) -> None:
        """Images can fill the pipe. The loop then sends the rest as it drains."""
        is_backed_up = False
        with suppress(ConnectionError):  # the reader will report it
            is_backed_up = not self._orders.flush()
        if is_backed_up != self._is_backed_up and self._loop and not self._loop.is_closed():
            self._is_backed_up = is_backed_up
            if is_backed_up:
                self._loop.add_writer(self._orders.end, self._flush)
            else:
                self._loop.remove_writer(self._orders.end)

    def _receive(self) -> None:
        try:
            messages = self._reports.receive()
        except EOFError:
            self._fail(EngineError(self._last_words))
            self.on_failure()
            return
        for message in messages:
            if isinstance(message, Progress):
                self._progress(message)
            elif isinstance(message, Failed) and (job := self._jobs.pop(message.job, None)):
                job.end(message.error)
            elif isinstance(message, EngineError):
                self._last_words += f": {message}"

    def _progress(self, progress: Progress) -> None:
        self.statistics = progress.statistics
        for number, index, tokens, logprobs, details in progress.updates:
            if job := self._jobs.get(number):
                unfinished = job.unfinished
                self.generated_tokens += job.take(index, tokens, logprobs, details)
                if job.unfinished < unfinished and job.answers[index].params.stop_strings:
                    self._order("abort", number, [index])
                if not job.unfinished:
                    del self._jobs[number]

    def _fail(self, error: EngineError) -> None:
        self.failure = self.failure or error
        self._stop_listening()
        self.abort_all(self.failure)

    def _stop_listening(self) -> None:
        if self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self._reports.end)
            self._loop.remove_writer(self._orders.end)
        self._loop, self._is_backed_up = None, False
