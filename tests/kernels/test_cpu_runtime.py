"""The CPU's team of threads, its cache of compiled code, and the edges of its kernels that the shared cases miss."""

import gc
import os
import subprocess
import sys
import threading

import pytest
import torch

from polyport import LLM, SamplingParams
from polyport.batch import RowKind
from polyport.conformance.batches import Extent
from polyport.conformance.trial import make_scene, trial
from polyport.engine.drafts import Drafter
from polyport.ops import Add, CacheWrite, DeltaRule, Experts, Linear, PagedAttention, Rope
from polyport.quantization import CASES, FP8, SCHEMES, Quantization
from polyport.registry.discovery import open_platform
from polyport.registry.kernel import Candidate, line_up
from polyport_backends.cpu import DecodeAttention, DecodeLayer, MixExperts, PrepareHeads, Product, Recur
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


@pytest.mark.parametrize("family", ["swiftkv", "qwen3.5-moe", "qwen3.5-scaled"])
def test_nor_does_a_verify_step(checkpoints, monkeypatch, family):
    class Constant(Drafter):
        def propose(self, answer):
            return [1, 2, 3]

    with LLM(checkpoints.folder(family), device="cpu", speculative_config={"method": "ngram"}) as llm:
        llm.engine.drafter = Constant()
        updates = llm.stream(as_prompts(random_tokens(5, 0))[0], SamplingParams(max_tokens=99, ignore_eos=True))
        next(updates), next(updates), next(updates)
        monkeypatch.setattr(Team, "run", lambda *_: pytest.fail("a kernel ran from Python"))
        for _ in range(15):
            next(updates)
        assert llm.engine.verified_drafts >= 45


def test_a_large_buffer_is_lent_again_only_once_its_views_are_gone():
    team, shape = Team(1), (2**10, 2**10)
    view = team.empty(shape, torch.float32)[0]
    first, other = view.data_ptr(), team.empty(shape, torch.float32)
    assert other.data_ptr() != first
    del view
    assert team.empty(shape, torch.float32).data_ptr() == first


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_experts_deeper_than_one_stretch_and_busier_than_one_block(dtype):
    op = Experts(dtype=dtype, width=801, inner=790, experts=3, top_k=2)
    candidate, extents = Candidate("cpu", MixExperts, (op, None)), [Extent(RowKind.FRESH, 400, 400)]
    assert trial(candidate, open_platform("cpu"), extents) is None


def test_the_longest_verify_step_in_a_window():
    op = PagedAttention(dtype=torch.float32, heads=7, kv_heads=1, head_dim=33, scale=0.2, window=(100, 0))
    extents = [Extent(RowKind.VERIFY, 32, context) for context in (32, 131, 400)]
    assert trial(Candidate("cpu", DecodeAttention, (op,)), open_platform("cpu"), extents) is None


def scene_and_run(kernel, ops, extent):
    platform = open_platform("cpu")
    scene, built = make_scene(Candidate("cpu", kernel, ops), platform, [extent]), kernel(ops, platform)
    return scene, lambda: built.run(built.plan(scene.batch), line_up(ops, scene.steps), *scene.inputs)[0]


def test_broken_router_logits_harm_no_other_row():
    op = Experts(dtype=torch.float32, width=50, inner=21, experts=5, top_k=3)
    scene, run = scene_and_run(MixExperts, (op, None), Extent(RowKind.FRESH, 5, 5))
    before = run()
    scene.inputs[1][:3] = torch.tensor([[torch.nan], [-torch.inf], [torch.inf]])
    assert torch.equal(run()[3:], before[3:])


def test_packed_experts_give_back_their_rows():
    op = Experts(dtype=torch.bfloat16, width=50, inner=21, experts=5, top_k=3)
    for weight in op.declare_weights().values():
        dense, some = torch.randn(weight.shape).bfloat16(), torch.randperm(weight.shape[0])[:60]
        weight.layout = MixExperts.matrix_layout(op, open_platform("cpu"))
        weight.fill(dense)
        assert torch.equal(weight.dense(), dense)
        assert torch.equal(weight.rows(some), dense[some])


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_packed_8_bit_weights_stand_for_the_same_values(scheme):
    op = Linear(dtype=torch.bfloat16, in_features=150, out_features=70, quantization=scheme)
    weight, dense, some = op.declare_weights()["weight"], torch.randn(70, 150), torch.tensor([69, 0, 33])
    weight.layout = Product.matrix_layout(op, open_platform("cpu"))
    weight.fill(dense)
    expected = scheme.decode(*scheme.encode(dense), torch.bfloat16)
    assert torch.equal(weight.dense(), expected)
    assert torch.equal(weight.rows(some), expected[some])


@pytest.mark.parametrize("scheme", [None, *CASES[:3], Quantization(FP8, block=48)])
def test_products_over_many_blocks_of_rows_and_stretches_of_depth(scheme):
    op = Linear(dtype=torch.bfloat16, in_features=2100, out_features=70, quantization=scheme)
    candidate = Candidate("cpu", Product, (None, op, None, None, None))
    assert trial(candidate, open_platform("cpu"), [Extent(RowKind.FRESH, 500, 500)]) is None


def test_int8_logits_lose_little_to_an_outlier_and_keep_a_nan():
    op = Linear(
        dtype=torch.bfloat16, in_features=64, out_features=40, float32_output=True, quantization=SCHEMES["int8"]
    )
    scene, run = scene_and_run(Product, (None, op, None, None, None), Extent(RowKind.FRESH, 2, 2))
    [x], weight = scene.inputs, scene.steps[0].weights["weight"]
    weight.dtype = torch.float32
    weight.fill(weight.dense().index_fill(1, torch.tensor([3]), 0))
    x[0, 3], x[1, 50] = 200, torch.nan
    assert (run()[0] - weight.dense() @ x[0].float()).abs().max() < 0.02
    assert run()[1].isnan().all()


def test_a_product_whose_residual_is_its_own_input():
    op, add = Linear(dtype=torch.float32, in_features=256, out_features=256), Add(dtype=torch.float32, width=256)
    platform, ops = open_platform("cpu"), (None, op, None, None, add)
    scene = make_scene(Candidate("cpu", Product, ops), platform, [Extent(RowKind.FRESH, 3, 3)])
    x = scene.inputs[0]
    expected = x + x @ scene.steps[0].weights["weight"].dense().T
    torch.testing.assert_close(Product(ops, platform).run(scene.batch, line_up(ops, scene.steps), x, x)[0], expected)


def test_the_fp8_cache_rounds_every_bfloat16_as_torch_does():
    op = CacheWrite(dtype=torch.bfloat16, heads=1, kv_heads=1, head_dim=256, cache_dtype=FP8)
    scene, run = scene_and_run(PrepareHeads, (None, None, op), Extent(RowKind.FRESH, 256, 256))
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).nan_to_num(0).view(256, 1, 256)
    scene.inputs[2].copy_(every)
    scene.cache.scales.fill_(1)
    run()
    stored = scene.cache.values.view(torch.uint8).flatten(0, 1)[scene.batch.slots]
    assert torch.equal(stored, every.clamp(-448, 448).to(FP8).view(torch.uint8))


@pytest.mark.parametrize("threads", [2, 5])
def test_a_long_context_in_pieces_is_merged_at_every_run(threads):
    heads = {"dtype": torch.float32, "heads": 3, "kv_heads": 1, "head_dim": 32}
    ops = None, Rope(**heads, theta=1e4, max_positions=4096), CacheWrite(**heads), PagedAttention(**heads, scale=0.2)
    platform, extents = open_platform("cpu"), [Extent(RowKind.VERIFY, 20, 650), Extent(RowKind.VERIFY, 3, 300)]
    platform.parallelism = threads
    assert trial(Candidate("cpu", DecodeLayer, ops), platform, extents) is None
    scene, kernel = make_scene(Candidate("cpu", DecodeLayer, ops), platform, extents), DecodeLayer(ops, platform)
    plan, steps = kernel.plan(scene.batch), line_up(ops, scene.steps)
    outputs = [kernel.run(plan, steps, *(x.clone() for x in scene.inputs))[0] for _ in range(3)]
    assert torch.equal(outputs[0], outputs[2])


def test_a_state_that_only_decays_never_turns_subnormal():
    op = DeltaRule(dtype=torch.float32, key_heads=1, value_heads=1, key_dim=16, value_dim=16)
    scene, run = scene_and_run(Recur, (op,), Extent(RowKind.CONTINUED, 135, 200))
    scene.steps[0].tensor("A_log").zero_(), scene.steps[0].tensor("dt_bias").zero_()
    scene.inputs[0].zero_(), scene.inputs[1].zero_()  # each row halves it, and adds nothing
    run()
    state = scene.steps[0].state.data[scene.batch.states.host_targets[-1]].abs()
    assert torch.finfo(torch.float32).tiny < state.min() <= state.max() < 1e-12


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
    for file in tmp_path.rglob("*.nbc"):  # it still unpickles
        file.write_bytes(file.read_bytes().replace(b"\x7fELF", bytes(4)))
    assert [cache_hits(), cache_hits()] == [0, 1]
    monkeypatch.setenv("POLYPORT_CACHE_DIR", str(next(tmp_path.rglob("*.nbi"))))  # not a folder
    assert cache_hits() == 0
