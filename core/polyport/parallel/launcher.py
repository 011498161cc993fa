"""Starting the other ranks. On one machine they are child processes, which find each other through a folder."""

import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from typing import Any, NamedTuple

from torch import distributed

from polyport.parallel.messages import encode
from polyport.subprocesses import describe_exit, start_python

logger = logging.getLogger(__name__)
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "MCCL_SOCKET_IFNAME")


class Assignment(NamedTuple):
    """All that a worker needs, as plain data."""

    model: str
    options: dict[str, Any]
    rank: int
    device: str
    neighbours: int
    """The ranks on its machine, itself included."""
    store: str | tuple[str, int]
    """A file, or a host and a port."""


class Launcher:
    """This one starts nothing, as when something else has started the ranks."""

    store: distributed.Store

    def failure(self) -> str | None:
        """Which worker has ended, and how."""
        return None

    def give_up(self, cause: str) -> None:
        """From another thread: end the start's wait for workers that have hung."""
        self.close()

    def close(self, patience: float = 0) -> None:
        """End every worker that has not ended by itself within these seconds."""


class TorchrunLauncher(Launcher):
    def give_up(self, cause: str) -> None:
        """Only torchrun can end the others, which it does once one rank has ended."""
        logger.error("%s", cause)
        os._exit(1)


def open_store(address: str | tuple[str, int]) -> distributed.Store:
    return distributed.FileStore(address) if isinstance(address, str) else distributed.TCPStore(*address)


@contextmanager
def on_loopback() -> Iterator[None]:
    """The libraries read these when they connect, which some do only at their first collective."""
    before = {name: os.environ.get(name) for name in _INTERFACE_VARIABLES}
    os.environ.update(dict.fromkeys(_INTERFACE_VARIABLES, "lo0" if sys.platform == "darwin" else "lo"))
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


class LocalLauncher(Launcher):
    """Each worker reads its assignment from a pipe, and ends when that closes: so also when this process dies."""

    def __init__(self, model: str, options: dict[str, Any], devices: list[str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="polyport-")
        path = os.path.join(self._folder.name, "ranks")  # noqa: PTH118 (the store takes a string)
        self.store = open_store(path)
        self.workers: dict[int, subprocess.Popen[bytes]] = {}
        self._pipes = []
        for rank, device in enumerate(devices[1:], 1):
            inward, outward = Pipe(duplex=False)
            with inward:
                self.workers[rank] = start_python("polyport.parallel.child", "main", inward.fileno())
            outward.send_bytes(os.fsencode(self._folder.name))
            outward.send_bytes(encode(Assignment(model, options, rank, device, len(devices), path)))
            self._pipes.append(outward)

    def failure(self) -> str | None:
        ended = {rank: code for rank, worker in self.workers.items() if (code := worker.poll()) is not None}
        if not ended:
            return None
        rank, code = min(ended.items(), key=lambda each: each[1])  # a signal is likelier to be the first cause
        return f"the worker of rank {rank} has ended ({describe_exit(code)})"

    def give_up(self, cause: str) -> None:
        for worker in self.workers.values():
            worker.kill()

    def close(self, patience: float = 0) -> None:
        deadline = time.monotonic() + patience
        for worker in self.workers.values():
            with suppress(subprocess.TimeoutExpired):
                worker.wait(max(deadline - time.monotonic(), 0))
            worker.kill()
            worker.wait()
        for pipe in self._pipes:
            pipe.close()
        self._folder.cleanup()
