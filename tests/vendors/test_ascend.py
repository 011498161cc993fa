"""The npu platform and the ascend backend, emulated: no test here has met a chip."""

import inspect
import logging
import runpy
import sys
from collections import Counter
from dataclasses import replace
from itertools import cycle

import pytest
import torch

from polyport import LLM, SamplingParams
from polyport.batch import RowKind
from polyport.conformance.batches import Extent
from polyport.conformance.trial import trial
from polyport.errors import BindingError, DeviceError, OptionError
from polyport.ops import Attention, CacheWrite, PagedAttention
from polyport.registry.discovery import find_backends, open_platform
from polyport.registry.kernel import Candidate, candidates
from polyport.state import StateFormat
from polyport_platforms.npu import NpuPlatform
from standins import ascend
from standins.ascend import OPERATOR_NAMES, SETUPS, Operators, Runtime, emulate_chip
from support.drafts import Scripted
from support.model_suite import ModelSuite
from support.quantised import RoundedAtLoad, assert_fp8_matches, with_cache_scales
from support.routes import DELTA, bind_run, delta_routes
from support.tiny_models import as_prompts, assert_logprobs_match, random_tokens
from support.vendor_checks import assert_conforms, assert_llama_matches, assert_results_match, greedy, open_model

FUSED = "npu_fused_infer_attention_score"
RECURRENT, CHUNKED = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
HEADS = {"dtype": torch.float16, "heads": 4, "kv_heads": 2, "head_dim": 128}
PAGED = HEADS | {"scale": 0.1, "page_size": 128}


@pytest.fixture(autouse=True)
def fresh_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr("polyport.registry.probe.cache_folder", lambda name: tmp_path / name)


def kernel_named(platform, name):
    return next(kernel for kernel in find_backends(platform).kernels["ascend"] if kernel.__name__ == name)


def assert_short_answer_matches(checkpoints, family, **options):
    with LLM(checkpoints.folder(family), device="npu", dtype="float16", max_num_seqs=1, **options) as llm:
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=6, logprobs=2)
        [result] = llm.generate(as_prompts(random_tokens(12, 1)), params)
        explanation = llm.explain()
    assert_logprobs_match(checkpoints.reference(family), result, 0.08)
    return explanation


@pytest.mark.parametrize(
    ("chip", "dtype"), [("A2", torch.bfloat16), ("A3", torch.float32), ("A5", torch.float16), ("310P", torch.float16)]
)
def test_conforms(chip, dtype):
    with SETUPS[chip]() as device:
        assert_conforms("npu", "ascend", [dtype])
    expected = {name for name in OPERATOR_NAMES if chip in getattr(Operators, name).chips}
    expected ^= {f"{RECURRENT}_310"} if chip == "310P" else {"empty_with_format", "npu_format_cast"}
    if dtype != torch.bfloat16:
        expected -= {f"{FUSED}_v2", RECURRENT, CHUNKED, *[FUSED] * (dtype == torch.float32)}
    assert set(device.calls) == expected


@pytest.mark.parametrize(
    ("chip", "family", "rope"),
    [
        ("A2", "llama-128", "npu_mrope"),
        ("A3", "qwen3-128", "npu_mrope"),
        ("A5", "llama-128", "npu_apply_rotary_pos_emb"),
    ],
)
def test_model_matches_with_updated_graphs(checkpoints, chip, family, rope):
    runtime = Runtime()
    with emulate_chip(chip, runtime) as device:
        explanation = assert_llama_matches(checkpoints, "npu", "ascend", family=family)
    assert "Cache: NHD, 128" in explanation
    used = {FUSED, f"{FUSED}.out", rope, "npu_scatter_pa_kv_cache", "npu_rms_norm", "npu_add_rms_norm", "npu_swiglu"}
    assert used <= set(device.calls)
    # The last request has 11 prompt tokens and decodes alone, through two layers.
    assert runtime.updated_lengths[-16:] == [[length] for length in range(12, 20) for _ in range(2)]
    assert any(0 in lengths for lengths in runtime.updated_lengths), "no replay had padding"


def test_a_graph_that_is_not_updated_goes_wrong(checkpoints):
    class Forgetful(Runtime):
        def graph_task_update_begin(self, stream, handle):
            super().graph_task_update_begin(stream, handle)
            self.before = handle, handle[0].calls[handle[1]]

        def graph_task_update_end(self, stream):
            (graph, index), call = self.before
            graph.calls[index] = call

    runtime = Forgetful()
    with emulate_chip("A2", runtime), pytest.raises(AssertionError):
        assert_short_answer_matches(checkpoints, "llama-128")
    assert runtime.updated_lengths[-1] == [17], "it failed before the answer was complete"


def test_model_matches_on_the_310p(checkpoints):
    runtime = Runtime()
    with emulate_chip("310P", runtime) as device:
        explanation = assert_llama_matches(checkpoints, "npu", "ascend")
    assert "Cache: NZ, " in explanation
    assert {"_npu_paged_attention", "_npu_paged_attention_splitfuse_v2", "_npu_reshape_and_cache"} <= set(device.calls)
    assert device.replays and not runtime.updated_lengths


@pytest.mark.parametrize("chip", ["A2", "310P"])
def test_a_windowed_model_falls_back(checkpoints, chip):
    with SETUPS[chip]():
        explanation = assert_short_answer_matches(checkpoints, "mistral")
        assert "does not support attention with window=(8, 0)" in explanation
        with pytest.raises(BindingError, match="window"):
            LLM(checkpoints.folder("mistral"), device="npu", dtype="float16", backend="attention=ascend")


def test_the_reference_takes_over_the_tiled_cache_without_atb(checkpoints, caplog):
    with emulate_chip("310P", has_atb=False), caplog.at_level(logging.WARNING):
        explanation = assert_short_answer_matches(checkpoints, "llama-128")
    assert "Cache: NZ, " in explanation
    assert "not sdpa.PagedSdpa: does not know the cache layout NZ" in explanation
    assert "is NNAL installed" in caplog.text


def test_kernels_that_claim_any_plain_layout_refuse_the_tiled_one():
    from polyport_backends import cpu, triton

    with SETUPS["310P"]():
        platform = open_platform("npu")
        [tiled] = kernel_named(platform, "Write310P").custom_layouts
    ops = (CacheWrite(**HEADS, layout=tiled), PagedAttention(**PAGED, layout=tiled))
    offers = [
        found for kernel in (*cpu.KERNELS, *triton.KERNELS) for op in ops for found in candidates("", kernel, [op])
    ]
    assert len(offers) >= 4
    assert all("does not know the cache layout NZ" in offer.objections(platform) for offer in offers)


@pytest.mark.parametrize(
    ("chip", "name", "changes", "reason"),
    [
        ("A2", "FusedAttention", {"softcap": 30.0}, "softcap"),
        ("A2", "FusedAttention", {"alibi_slopes": (0.5,) * 4}, "alibi"),
        ("A2", "FusedAttention", {"sinks": True}, "sinks only in bfloat16"),
        ("A2", "FusedAttention", {"head_dim": 96}, "head_dim"),
        ("A2", "FusedAttention", {"page_size": 16}, "page_size"),
        ("A2", "FusedAttention", {"layout": "HND"}, "layout"),
        ("A2", "FusedAttention", {"heads": 130}, "64 for each KV head"),
        ("310P", "FusedAttention", {}, "only for A2, A3, A5"),
        ("A5", "Decode310P", {}, "only for 310P"),
        ("310P", "Decode310P", {}, "needs layout to be NZ"),
        ("310P", "Decode310P", {"head_dim": 256}, "at most 16384"),
        ("310P", "Prefill310P", {"dtype": torch.bfloat16}, "needs dtype to be float16"),
    ],
)
def test_refusals(chip, name, changes, reason):
    with SETUPS[chip]():
        platform = open_platform("npu")
        candidate = Candidate("ascend", kernel_named(platform, name), (PagedAttention(**PAGED | changes),))
        assert reason in "; ".join(candidate.objections(platform))


@pytest.mark.parametrize(("chip", "calls"), [("A2", 1), ("A5", 2)])
def test_the_a5_attends_to_decodes_and_prompts_apart(chip, calls):
    with SETUPS[chip]() as device:
        platform = open_platform("npu")
        candidate = Candidate("ascend", kernel_named(platform, "FusedAttention"), (PagedAttention(**PAGED),))
        assert trial(candidate, platform, [Extent(RowKind.DECODE, 1, 9), Extent(RowKind.CONTINUED, 4, 140)]) is None
    assert device.calls == Counter({FUSED: calls})


def test_more_sequences_than_one_call_takes():
    op = Attention(dtype=torch.float32, heads=1, kv_heads=1, head_dim=8, scale=0.3, causal=False)
    with SETUPS["A2"]() as device:
        platform = open_platform("npu")
        candidate = Candidate("ascend", kernel_named(platform, "DenseAttention"), (op,))
        assert trial(candidate, platform, [Extent(RowKind.FRESH, 2, 2)] * 1025) is None
    assert device.calls == Counter(npu_fusion_attention=2)


@pytest.mark.parametrize("chip", SETUPS)
def test_detection(chip):
    with SETUPS[chip]():
        platform = open_platform("npu:0")
        assert platform.describe()["family"] == chip
        assert platform.describe()["runtime"] == "CANN 9.1.0"
        with pytest.raises(DeviceError, match="there is no npu:1"):
            open_platform("npu:1")


def test_the_310p_has_only_float16(checkpoints):
    with SETUPS["310P"](), pytest.raises(OptionError, match="no bfloat16: choose from float16"):
        LLM(checkpoints.folder("llama-128"), device="npu", dtype="bfloat16")


def fail():
    raise RuntimeError("error code 507899")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"get_soc_version": lambda: 100}, r"\(SoC 100\) is none of A2, A3, A5, 310P"),
        ({"is_available": lambda: False}, "ASCEND_RT_VISIBLE_DEVICES"),
        ({"is_available": fail}, "507899.*driver and CANN"),
        ({"current_device": fail}, "present but cannot be opened.*507899"),
    ],
)
def test_unusable_devices(overrides, message):
    with emulate_chip("A2", **overrides), pytest.raises(DeviceError, match=message):
        open_platform("npu")


def test_absence_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(DeviceError, match=r"torch_npu is not installed.*CANN"):
        open_platform("npu")


@pytest.fixture
def broken_install(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)


@pytest.mark.usefixtures("broken_install")
def test_a_broken_install_is_reported(caplog):
    assert "libhccl.so" in NpuPlatform.absence()
    with caplog.at_level(logging.WARNING):
        assert open_platform("auto").name != "npu"
    assert "libhccl.so" in caplog.text


@pytest.mark.usefixtures("broken_install")
def test_importing_the_platform_leaves_torch_npu_alone():
    assert runpy.run_path(inspect.getfile(NpuPlatform))["NpuPlatform"].name == "npu"


def test_chips_without_fp8_keep_such_weights_as_bytes_and_refuse_such_a_cache(tmp_path):
    rounded = RoundedAtLoad(tmp_path, "fp8")
    rounded.folder("qwen3-128")
    with SETUPS["A2"]():
        with pytest.raises(OptionError, match="no FP8 type"):
            open_model(rounded, "qwen3-128", "npu", kv_cache_dtype="fp8")
        with open_model(rounded, "qwen3-128", "npu", quantization="fp8") as llm:
            results = llm.generate(as_prompts(random_tokens(9, 0)), greedy(3))
            assert {each.data.dtype for each in llm.engine._runner._model.weights()} == {torch.uint8, torch.float16}
    assert_results_match(rounded, "qwen3-128", results)


def test_an_fp8_cache_on_the_a5_goes_to_torch(tmp_path, caplog):
    stored = with_cache_scales(tmp_path)
    with SETUPS["A5"]():
        assert_fp8_matches(stored, "npu", None)
    assert "cache_write" in caplog.text.partition("The slow reference runs")[2]


class TestModels(ModelSuite):
    vendor, setup = ascend, "A2"
    attention = (("ascend", "NHD"),)
    delta_rule, delta_dtype = frozenset({RECURRENT, CHUNKED}), "bfloat16"


class TestModelsOnThe310P(ModelSuite):
    vendor, setup = ascend, "310P"
    attention = (("ascend", "NZ"),)
    delta_rule = frozenset({f"{RECURRENT}_310"})


DRAFTS, LONG = RowKind.DECODE | RowKind.VERIFY, RowKind.PROMPT | RowKind.VERIFY


@pytest.mark.parametrize(
    ("chip", "setup", "state_dtype", "routes"),
    [
        ("A2", {}, torch.bfloat16, {"RecurrentDeltaRule": DRAFTS, "ChunkDeltaRule": LONG}),
        ("A3", {"overflows": True}, torch.bfloat16, {"RecurrentDeltaRule": DRAFTS, "StepwiseDeltaRule": LONG}),
        ("A5", {}, torch.float32, {"ChunkDeltaRule": RowKind.ANY}),
        ("310P", {}, torch.float16, {"RecurrentDeltaRule310P": DRAFTS, "StepwiseDeltaRule310P": LONG}),
    ],
)
def test_each_chip_chooses_its_state(chip, setup, state_dtype, routes):
    with emulate_chip(chip, **setup):
        found = delta_routes("npu", replace(DELTA, value_dim=64, dtype=open_platform("npu").dtypes[0]))
    assert found == (StateFormat("VK", state_dtype), {f"ascend.{name}": kinds for name, kinds in routes.items()})


@pytest.mark.parametrize(
    ("chip", "setup", "changes", "reason"),
    [
        ("A5", {"overflows": True}, {}, "overflows where the log of the decay is below -1"),
        ("A5", {}, {"key_dim": 256}, "key_dim to be at most 128"),
        ("A2", {}, {"dtype": torch.float16}, "dtype to be bfloat16"),
        ("310P", {"has_vllm_ascend": False}, {"dtype": torch.float16}, "needs vllm-ascend's build"),
    ],
)
def test_delta_rule_refusals(chip, setup, changes, reason):
    with emulate_chip(chip, **setup), pytest.raises(BindingError, match=reason):
        bind_run("npu", replace(DELTA, **changes), backend="delta_rule=ascend")


def test_more_drafts_than_the_recurrent_operator_takes(checkpoints):
    """They are routed beside shorter ones and padding. The chunked operator is refused, so prompts go stepwise too."""
    options = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 9}}
    prompts = as_prompts(random_tokens(21, 0), random_tokens(3, 1))
    with emulate_chip("A2", overflows=True) as device:
        platform = open_platform("npu")
        platform.replay_sizes = (2, 16)
        with open_model(checkpoints, "qwen3.5-128", platform, "bfloat16", **options) as llm:
            plain = llm.generate(prompts, greedy(24))
            scripts = cycle(["+" * 9, "+-", "", "+" * 8 + "-", "+" * 9])
            llm.engine.drafter = Scripted(plain, lambda _: next(scripts))
            device.calls.clear()
            results = llm.generate(prompts, greedy(24))
    assert results[0].outputs[0].num_accepted_tokens >= 9
    assert device.calls[RECURRENT] and not device.calls[CHUNKED]
    assert_results_match(checkpoints, "qwen3.5-128", results, "bfloat16")
