"""A start may take any time while some rank is at work, and not otherwise."""

import signal
import subprocess
import sys
import threading

import psutil
import pytest
from torch import distributed

from polyport import LLM
from polyport.errors import EngineError
from polyport.parallel import stalls, start

TWO = {"device": "cpu", "tensor_parallel_size": 2, "max_num_seqs": 4, "max_num_batched_tokens": 23}
HUNG = "no rank has made progress for {} s, which is distributed_timeout_seconds. The others were waiting for rank 1$"


def test_a_worker_that_hangs_before_it_connects_fails_the_start(checkpoints, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(60)")
    monkeypatch.syspath_prepend(tmp_path)
    before = set(psutil.Process().children())
    with pytest.raises(EngineError, match=HUNG.format(1)):
        LLM(checkpoints.folder(), **TWO, distributed_timeout_seconds=1)
    assert set(psutil.Process().children()) <= before


@pytest.mark.usefixtures("reused_workers")
def test_a_worker_that_hangs_after_it_connects_fails_the_start(checkpoints, monkeypatch):
    def connect_then_hang(launcher, *arguments, connect=start._await_workers):
        world = connect(launcher, *arguments)
        launcher._busy[0][0].send_signal(signal.SIGSTOP)
        return world

    monkeypatch.setattr(start, "_await_workers", connect_then_hang)
    with pytest.raises(EngineError, match="no rank has made progress for 2 s"):
        LLM(checkpoints.folder(), **TWO, distributed_timeout_seconds=2)


@pytest.mark.parametrize(
    "work", ["pass", "time.sleep(0.1); held.append(b'x' * 2**19)"], ids=["long-compile", "slow-disk"]
)
def test_slow_work_in_a_child_is_progress(work):
    script = f"import time\nheld, end = [], time.monotonic() + 2\nwhile time.monotonic() < end: {work}"
    with (
        subprocess.Popen([sys.executable, "-Sc", script]) as child,
        stalls.stalls_limited(distributed.HashStore(), 1, 0.8, lambda _: child.kill()),
    ):
        assert child.wait() == 0


def test_a_rank_waits_for_as_long_as_one_on_another_machine_advances(monkeypatch):
    store, given_up = distributed.HashStore(), threading.Event()
    monkeypatch.setattr(stalls.Activity, "has_advanced", lambda _: False)
    with (
        pytest.raises(EngineError, match="no rank has made progress"),
        stalls.stalls_limited(store, 2, 0.4, lambda _: given_up.set()),
    ):
        ended_early = any(store.add("advances", 1) and given_up.wait(0.05) for _ in range(20))
        given_up.wait(30)
    assert not ended_early
