"""Real worker processes that serve one engine after another, since importing torch takes most of a tiny one's life."""

import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import torch

import polyport_platforms.cpu
from polyport.parallel.launcher import Assignment, Launcher, on_loopback, open_store
from polyport.parallel.start import work
from polyport.platform import Platform

_idle = []


class ReusingLauncher(Launcher):
    """Stands in for `LocalLauncher`."""

    def __init__(self, model, options, devices):
        self._folder = tempfile.TemporaryDirectory()
        path = f"{self._folder.name}/ranks"
        self.store, self._busy = open_store(path), [_idle.pop() if _idle else _start() for _ in devices[1:]]
        for rank, (_, pipe) in enumerate(self._busy, 1):
            pipe.send(Assignment(model, options, rank, devices[rank], len(devices), path))

    def failure(self):
        return next(("a worker has ended" for process, _ in self._busy if process.poll() is not None), None)

    def close(self, patience=0):
        while self._busy:
            process, pipe = worker = self._busy.pop()
            if pipe.poll(patience or 1) and process.poll() is None:
                pipe.recv()
                _idle.append(worker)
            else:
                process.kill()
                process.wait()


def end_all():
    while _idle:
        process, _ = _idle.pop()
        process.kill()
        process.wait()


def _start():
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-m", __name__, str(theirs.fileno())]
        path = {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.Popen(command, pass_fds=[theirs.fileno()], env=os.environ | path), ours


if __name__ == "__main__":
    Platform.isolates_probes, polyport_platforms.cpu.usable_cores = False, lambda: 1
    torch.set_num_threads(1)
    orders = Connection(int(sys.argv[1]))
    with on_loopback():
        while True:
            orders.send(work(orders.recv()))
