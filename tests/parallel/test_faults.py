"""What one device shrugs off must not put the ranks out of step."""

import gc
import os
import shutil
import signal
import threading
from contextlib import contextmanager
from copy import deepcopy
from fractions import Fraction
from functools import partial
from pathlib import Path

import pytest
import torch

from polyport import LLM, SamplingParams
from polyport.errors import EngineError
from polyport.group import Group
from polyport.lora.files import AdapterFiles
from polyport.parallel import wire
from support.adapters import ALL_LINEAR, make_adapter
from support.servers import eventually
from support.tiny_models import assert_logprobs_match, random_tokens

pytestmark = [pytest.mark.usefixtures("reused_workers"), pytest.mark.filterwarnings("ignore::UserWarning")]
LIMITS = {"device": "cpu", "max_num_batched_tokens": 23, "max_num_seqs": 4, "enforce_eager": True}
TENSOR, PIPELINE, REPLICAS = ({f"{kind}_parallel_size": 2, **LIMITS} for kind in ("tensor", "pipeline", "data"))
LORA = {"enable_lora": True, "max_loras": 1, "max_cpu_loras": 1}


def greedy(max_tokens=4):
    return SamplingParams(temperature=0, ignore_eos=True, max_tokens=max_tokens, logprobs=1)


def assert_answers(llm, model, adapter=None):
    for result in llm.generate(["Hello", "there"], greedy(), adapter):
        assert_logprobs_match(model, result, 5e-4)


@pytest.fixture(autouse=True)
def _ctrl_c_interrupts():
    """A shell starts background jobs with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupted(function):
    return lambda *arguments: (os.kill(os.getpid(), signal.SIGINT), function(*arguments))[1]


@pytest.fixture
def adapters(checkpoints, tmp_path):
    return [make_adapter(checkpoints.reference(), tmp_path / str(seed), seed, **ALL_LINEAR) for seed in range(3)]


def test_an_adapter_may_be_overwritten_while_its_request_waits(checkpoints, adapters, tmp_path):
    requests, models = zip(adapters[0], *adapters, strict=True)
    with LLM(checkpoints.folder(), **TENSOR, **LORA) as llm:
        intakes = list(map(llm.intake.for_adapter, requests))
        results = llm.results([llm.prompts.read("Hello")] * 4, list(map(greedy, (4, 20, 4, 4))), False, intakes)
        first = next(results)
        shutil.copy(tmp_path / "2" / "adapter_model.safetensors", tmp_path / "1")
        for model, result in zip(models, [first, *results], strict=True):
            assert_logprobs_match(model, result, 5e-4)
        assert_answers(llm, models[3], requests[2])
        assert_answers(llm, models[0], requests[0])


@contextmanager
def worker_lagging(world):
    """Rank 0 runs ahead, as it does on a device with a queue. What it computes meanwhile is wrong."""
    shards, queue = world.steps.shards, []

    def queued(call, result):
        return lambda x: (queue.append(partial(call, deepcopy(x))), result(x))[1]

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((world.journal, "send"), (shards, "all_reduce"), (shards, "broadcast")):
            patch.setattr(owner, name, queued(getattr(owner, name), lambda x: x))
        patch.setattr(shards, "all_gather", queued(shards.all_gather, lambda x: torch.cat([x, x])))
        yield
    with torch.inference_mode():
        for call in queue:
            call()


def test_a_lagging_worker_still_has_an_adapter_that_rank_0_has_let_go(checkpoints, adapters, tmp_path):
    (first, _), (second, model), (third, rewritten) = adapters
    with LLM(checkpoints.folder(), **TENSOR, **LORA, distributed_timeout_seconds=20) as llm:
        with worker_lagging(llm.engine.world):
            aborted = llm.stream("Hello", greedy(), first)
            next(aborted)
            aborted.close()
            shutil.copy(tmp_path / "2" / "adapter_model.safetensors", tmp_path / "0")
            for displacing in (second, third):
                llm.generate("Other words", greedy(), displacing)
                gc.collect()
            llm.stream("Loaded only", greedy(), second)
        assert_answers(llm, model, second)
        assert_answers(llm, rewritten, first)


@pytest.mark.parametrize("layout", [PIPELINE, REPLICAS | TENSOR], ids=["pipeline", "replicas-tensor"])
def test_workers_are_told_to_forget_adapters_and_can_read_them_again(checkpoints, adapters, monkeypatch, layout):
    with LLM(checkpoints.folder(), **layout, **LORA) as llm:
        world, sent = llm.engine.world, []
        line = world.orders.get(1, world.journal)
        monkeypatch.setattr(line, "send", lambda message, send=line.send: (sent.extend(message or ()), send(message)))
        for request, model in adapters * 2:
            assert_answers(llm, model, request)
        forgotten = [Path(each[-1].folder).name for each in sent if isinstance(each[-1], AdapterFiles)]
        assert forgotten[:4] == ["0", "1", "2", "0"]


@pytest.mark.parametrize("layout", [TENSOR, REPLICAS], ids=["tensor", "replicas"])
def test_ctrl_c_while_loading_or_adding_harms_no_later_request(checkpoints, adapters, monkeypatch, layout):
    request, model = adapters[0]
    with LLM(checkpoints.folder(), **layout, **LORA) as llm:
        for owner, name in ((llm.engine.adapter_store, "_read"), (wire.Packer, "pack")):
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, interrupted(getattr(owner, name)))
                with pytest.raises(KeyboardInterrupt):
                    llm.generate(["Hello", "there"], greedy(), request)
            assert_answers(llm, model, request)


def test_a_fraction_is_a_temperature(checkpoints):
    with LLM(checkpoints.folder(), **TENSOR) as llm:
        params = [SamplingParams(temperature=each, seed=1, max_tokens=6) for each in (Fraction(1, 2), 0.5)]
        first, second = llm.generate(["Hello"] * 2, params)
    assert first.outputs[0].token_ids == second.outputs[0].token_ids


def test_a_grammar_that_only_a_replica_refuses_fails_only_its_answer(checkpoints, monkeypatch):
    monkeypatch.setattr(wire, "as_lark", lambda _: "start: missing")
    with LLM(checkpoints.folder(), **REPLICAS) as llm:
        results = llm.generate(["a", "b"], SamplingParams(max_tokens=3, structured_outputs={"regex": "[a-c]{9}"}))
        assert [each.outputs[0].finish_reason for each in results] == ["length", "error"]
        assert "grammar cannot be used" in results[1].outputs[0].stop_reason
        assert_answers(llm, checkpoints.reference())


def test_a_pipeline_has_no_step_half_done_while_it_loads(checkpoints, adapters, monkeypatch):
    (request, model), pending = adapters[0], []
    with LLM(checkpoints.folder(), **PIPELINE, **LORA) as llm:
        engine, read = llm.engine, llm.engine.adapter_store._read
        monkeypatch.setattr(
            engine.adapter_store, "_read", lambda files: (pending.append(len(engine._scheduled)), read(files))[1]
        )
        paused = llm.stream({"prompt_token_ids": random_tokens(100, 0)}, greedy())
        next(paused)
        assert engine._scheduled
        assert_answers(llm, model, request)
        assert pending == [0]
        assert_logprobs_match(checkpoints.reference(), list(paused)[-1], 5e-4)


def test_two_engines_connect_while_they_start_and_run_side_by_side(checkpoints, monkeypatch):
    interfaces = {}

    def watch(name):
        call = getattr(Group, name)

        def watched(*arguments):
            interfaces.setdefault(name, os.environ.get("NCCL_SOCKET_IFNAME"))
            return call(*arguments)

        monkeypatch.setattr(Group, name, watched)

    watch("all_reduce")
    watch("receive")
    with LLM(checkpoints.folder(), **TENSOR) as first, LLM(checkpoints.folder(), **PIPELINE) as second:
        assert_answers(first, checkpoints.reference())
        assert_answers(second, checkpoints.reference())
    assert interfaces == {"all_reduce": "lo", "receive": "lo"}


def test_a_worker_that_hangs_while_loading_fails_the_request(checkpoints, adapters):
    with LLM(checkpoints.folder(), **TENSOR, **LORA) as llm:
        [(worker, _)], llm.engine._step_seconds = llm.engine.launcher._busy, 0.5
        worker.send_signal(signal.SIGSTOP)
        rescue = threading.Timer(30, worker.kill)
        rescue.start()
        with pytest.raises(EngineError, match="a rank that is loading an adapter has not answered"):
            llm.generate("Hello", greedy(), adapters[0][0])
        rescue.cancel()


def test_a_replica_that_hangs_between_requests_fails_the_next(checkpoints):
    """Its last report, which says that it is idle, is read only after it has been given more."""
    with LLM(checkpoints.folder(), **REPLICAS) as llm:
        llm.generate(["a", "b"], [greedy(1), greedy(200)])  # it ends last
        eventually(lambda: not llm.engine._inbox.empty())
        [(worker, _)], llm.engine._step_seconds = llm.engine.launcher._busy, 0.5
        worker.send_signal(signal.SIGSTOP)
        rescue = threading.Timer(30, worker.kill)
        rescue.start()
        with pytest.raises(EngineError, match=r"replica 1 has not answered for 0\.5 s"):
            llm.generate(["a", "b"], greedy())
        rescue.cancel()
