"""The CPU's team of threads, and its cache of compiled code."""

import gc
import os
import subprocess
import sys
import threading

import pytest
import torch

from polyport import LLM, SamplingParams
from polyport_backends.cpu.rowwise import Rows, Sum
from polyport_backends.cpu.vectors import FLOAT32
from polyport_platforms.cpu import native
from polyport_platforms.cpu.team import Team
from support.tiny_models import as_prompts, random_tokens


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_task_runs_once_and_each_call_in_turn(threads):
    """Each call adds one buffer to the other, shifted by a row, so a lost, repeated or early task changes the sums."""
    team, add = Team(threads), native.Task(Sum.function, Rows, FLOAT32)
    buffers = torch.ones(2, 65, 4)
    expected, calls = buffers.clone(), []
    for index, tasks in enumerate([64, 1, 0, 5, 64, 13] * 3):
        source, target = index % 2, 1 - index % 2
        calls.append(add.call(tasks, Rows(buffers[source, 1].data_ptr(), buffers[target].data_ptr(), 4)))
        expected[target, :tasks] += expected[source, 1 : tasks + 1]
    for _ in range(300):
        buffers.fill_(1)
        team.run(*calls)
        assert torch.equal(buffers, expected)


def test_a_decode_step_does_not_return_to_python_for_each_op(checkpoints, monkeypatch):
    with LLM(checkpoints.folder(), device="cpu") as llm:
        updates = llm.stream(as_prompts(random_tokens(5, 0))[0], SamplingParams(max_tokens=20, ignore_eos=True))
        next(updates), next(updates)
        monkeypatch.setattr(Team, "run", lambda *_: pytest.fail("a kernel ran from Python"))
        assert len(list(updates)[-1].outputs[0].token_ids) == 20


def test_closing_an_engine_ends_its_threads(checkpoints):
    before = set(threading.enumerate())
    with LLM(checkpoints.folder(), device="cpu") as llm:
        llm.generate("a", SamplingParams(max_tokens=3))
        helpers = [each for each in set(threading.enumerate()) - before if each.name.startswith("polyport")]
    gc.collect()
    for helper in helpers:
        helper.join(30)
    assert helpers
    assert not any(helper.is_alive() for helper in helpers)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
def test_threads_respect_the_cores_that_the_process_may_use():
    script = """
import os, polyport_platforms.cpu as cpu
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
print(cpu.CpuPlatform().parallelism)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"1"


def test_compiled_code_is_cached_and_rebuilt_when_damaged(monkeypatch, tmp_path):
    def cache_hits():
        native.compile_function.cache_clear()
        compiled = []
        with monkeypatch.context() as patch:
            patch.setattr(native, "compile_function", lambda *args: compiled.append(original(*args)) or compiled[0])
            native.Task(Sum.function, Rows, FLOAT32)
        return compiled[0].cache_hits

    original = native.compile_function
    monkeypatch.setenv("POLYPORT_CACHE_DIR", str(tmp_path))
    assert [cache_hits(), cache_hits()] == [0, 1]
    for file in tmp_path.rglob("*.nb[ci]"):
        file.write_bytes(file.read_bytes()[:40])
    assert [cache_hits(), cache_hits()] == [0, 1]
    monkeypatch.setenv("POLYPORT_CACHE_DIR", str(next(tmp_path.rglob("*.nbi"))))  # not a folder
    assert cache_hits() == 0
