"""Workers that start by themselves: where they listen, and what is left when one of the processes dies."""

import os
import re
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from polyport import LLM, SamplingParams
from polyport.errors import BindingError, EngineError
from support.servers import eventually, has_ended, serving
from support.tiny_models import BASE, assert_logprobs_match, byte_tokenizer

TWO = {"device": "cpu", "tensor_parallel_size": 2, "max_num_seqs": 4, "max_num_batched_tokens": 23}
SCORED = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=2, prompt_logprobs=1)


def worker_of(llm):
    return psutil.Process(llm.engine.launcher.workers[1].pid)


def listening(*processes):
    return {each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"}


def test_workers_listen_on_loopback_and_end_with_the_engine(checkpoints, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "the-cluster's")
    before = listening(psutil.Process())
    with LLM(checkpoints.folder(), **TWO) as llm:
        [result], worker = llm.generate("Hello there", SCORED), llm.engine.launcher.workers[1]
        for process in (psutil.Process(), worker_of(llm)):
            assert {address.ip for address in listening(process) - before} == {"127.0.0.1"}
    assert_logprobs_match(checkpoints.reference(), result, 3e-4)
    assert worker.returncode == 0
    assert listening(psutil.Process()) <= before


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (signal.SIGKILL, r"the worker of rank 1 has ended \(Killed\)"),
        (signal.SIGSTOP, "rank 1 has not answered for 4 s, which is distributed_timeout_seconds"),
    ],
    ids=["killed", "hung"],
)
def test_a_lost_worker_fails_requests_and_leaves_no_orphan(checkpoints, harm, message):
    with LLM(checkpoints.folder(), **TWO, distributed_timeout_seconds=4) as llm:
        worker, stream = worker_of(llm), llm.stream("Hello", SamplingParams(max_tokens=400, ignore_eos=True))
        next(stream)
        worker.send_signal(harm)
        began = time.monotonic()
        with pytest.raises(EngineError, match=message):
            list(stream)
        assert time.monotonic() - began < 30
        assert not worker.is_running()
        with pytest.raises(EngineError, match=message):
            llm.generate("Hello")


def test_a_server_with_replicas_answers_and_fails_when_an_idle_worker_dies(checkpoints):
    flags = ("--data-parallel-size=2", "--max-num-seqs=4")
    with serving(checkpoints.folder(), *flags, stderr=subprocess.PIPE) as server, ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: server.complete(max_tokens=50, ignore_eos=True).json(), range(6)))
        assert [each["usage"]["completion_tokens"] for each in replies] == [50] * 6
        assert len({each["choices"][0]["text"] for each in replies}) == 1
        children = psutil.Process(server.process.pid).children(recursive=True)
        engine, worker = (each for each in children if "grammar_checks" not in each.cmdline()[-1])
        for descriptor in map(int, engine.cmdline()[-1].rpartition("*(")[2].strip("()").split(",")):
            assert stat.S_ISFIFO(Path(f"/proc/{engine.pid}/fd/{descriptor}").stat().st_mode)  # these carry pickles
        worker.kill()
        assert server.process.wait(30) == 1
        assert has_ended(engine)
        assert has_ended(worker)
        eventually(lambda: all(map(has_ended, children)))
        [line] = server.process.stderr.readlines()
        assert "the worker of rank 1 has ended (Killed)" in line


def test_workers_end_and_tidy_up_when_their_parent_is_killed(checkpoints, tmp_path):
    code = f"import polyport; llm = polyport.LLM({str(checkpoints.folder())!r}, **{TWO}); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], **pipes, env=os.environ | {"TMPDIR": str(tmp_path)}) as parent:
        assert parent.stdout.readline()
        [worker] = psutil.Process(parent.pid).children()
        assert list(tmp_path.glob("polyport-*"))
        parent.kill()
    eventually(lambda: has_ended(worker))
    assert not list(tmp_path.glob("polyport-*"))


@pytest.mark.parametrize(
    ("sabotage", "kind", "message"),
    [
        ("sys.modules['numba'] = None", BindingError, r"rank 1 bound .*, where rank 0 bound .*: cpu\."),
        ("os._exit(3)", EngineError, r"the start failed: the worker of rank 1 has ended \(exit status 3\)"),
        ("os.environ['GLOO_SOCKET_IFNAME'] = 'absent'", EngineError, "the start failed: the worker of rank 1"),
    ],
    ids=["other-backends", "dead", "cannot-connect"],
)
def test_a_worker_that_differs_fails_the_start(checkpoints, tmp_path, monkeypatch, sabotage, kind, message):
    (tmp_path / "sitecustomize.py").write_text(f"import os, sys; {sabotage}")
    monkeypatch.syspath_prepend(tmp_path)
    before = set(psutil.Process().children())
    with pytest.raises(kind, match=message):
        LLM(checkpoints.folder(), **TWO)
    assert set(psutil.Process().children()) <= before


def test_a_ranks_peak_memory_falls_with_the_tensor_parallel_size(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6, "num_attention_heads": 16}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **BASE | sizes))
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    weights, peaks = model.get_memory_footprint(), []
    for size in (2, 4):
        with LLM(tmp_path, **TWO | {"tensor_parallel_size": size}) as llm:
            llm.generate("Hello", SCORED)
            status = Path(f"/proc/{worker_of(llm).pid}/status").read_text()
            peaks.append(1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]))
    assert peaks[0] - peaks[1] > 0.7 * (weights / 2 - weights / 4)
