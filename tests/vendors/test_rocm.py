"""The rocm platform and aiter, against stand-ins."""

from dataclasses import replace

import pytest
import torch

from polyport.batch import RowKind
from polyport.conformance.batches import Extent
from polyport.conformance.trial import trial
from polyport.errors import BindingError, DeviceError
from polyport.ops import Attention, PagedAttention
from polyport.registry.discovery import find_backends, open_platform
from polyport.registry.kernel import Candidate
from polyport.state import StateFormat
from standins import rocm
from standins.rocm import DEVICE, SETUPS, emulate_rocm
from support.model_suite import ModelSuite
from support.quantised import edit_tensors, with_cache_scales
from support.routes import DELTA, DENSE, PAGED, SLOPES, assert_every_kernel_conforms, bind_run, delta_routes, options_of
from support.tiny_models import as_prompts
from support.vendor_checks import assert_llama_matches, greedy, open_model

DECODER = {"unified_attention", "rotary_embedding_fwd", "reshape_and_cache_flash", "rms_norm", "rmsnorm2d_fwd_with_add"}
DELTA_RULE = {"fused_rearrange_sigmoid_gated_delta_rule", "chunk_gated_delta_rule_opt_vk"}


@pytest.mark.parametrize(("chip", "dtype"), [("gfx942", torch.float16), ("gfx950", torch.bfloat16)])
def test_cases(chip, dtype):
    with SETUPS[chip]() as device:
        specs = assert_every_kernel_conforms(DEVICE, "aiter", [dtype])
    assert set(device.calls) == DECODER | DELTA_RULE | {"flash_attn_varlen_func", "layernorm2d_fwd"}
    assert options_of(specs, PagedAttention) == {"window", "softcap", "sinks", "alibi_slopes"}
    assert options_of(specs, Attention) >= {"window", "softcap", "alibi_slopes", "bidirectional"}


def test_gfx942_doubles_the_caches_scales_and_clamps_what_overflows(tmp_path):
    """Its type reaches 240, where the checkpoint's reached 448."""
    stored = with_cache_scales(tmp_path)
    edit_tensors(stored.folder("qwen3-128"), lambda _: {"model.layers.1.self_attn.k_scale": torch.tensor(2.0**-12)})
    with SETUPS["gfx942"](), open_model(stored, "qwen3-128", DEVICE, backend="aiter", kv_cache_dtype="fp8") as llm:
        llm.generate(as_prompts([1, 2, 3]), greedy(1))
        cache = llm.engine._runner._model.caches()[1]
        assert (cache.keys.dtype, cache.host_scales[0]) == (torch.float8_e4m3fnuz, 2.0**-11)
        assert cache.keys.float().abs().max() == 240


def test_engine(checkpoints):
    with SETUPS["gfx942"]() as device:
        assert_llama_matches(checkpoints, DEVICE, "aiter")
    assert set(device.calls) == DECODER
    assert device.replays


@pytest.mark.parametrize(
    ("op", "composable_kernel", "reason"),
    [
        (replace(PAGED, causal=False), True, "causal=False"),
        (replace(PAGED, sinks=True, alibi_slopes=SLOPES), True, "a sink does not cancel"),
        (replace(PAGED, alibi_slopes=SLOPES, sqrt_alibi=True), True, "sqrt_alibi"),
        (replace(PAGED, dtype=torch.float32), True, "dtype"),
        (replace(DENSE, sinks=True), True, "ignores sinks"),
        (replace(DENSE, softcap=5.0), False, "ignores softcap"),
    ],
)
def test_refusals(op, composable_kernel, reason):
    with emulate_rocm("gfx942", composable_kernel), pytest.raises(BindingError, match=reason):
        bind_run(DEVICE, op, backend="aiter")


def test_the_refused_sinks_would_indeed_be_dropped():
    with SETUPS["gfx950"]():
        platform = open_platform(DEVICE)
        [dense] = (kernel for kernel in find_backends(platform).kernels["aiter"] if kernel.claims[0].op is Attention)
        candidate = Candidate("aiter", dense, (replace(DENSE, sinks=True),))
        assert "is off by" in trial(candidate, platform, [Extent(RowKind.FRESH, 9, 9)])


def test_single_queries_never_reach_the_varlen_call():
    with SETUPS["gfx942"]():
        phases = [phase for phase, each in bind_run(DEVICE, DENSE).choices() if each.candidate.backend == "aiter"]
    assert {phase.kinds for phase in phases} == {RowKind.FRESH, RowKind.CONTINUED}
    assert min(phase.rows.start for phase in phases) == 8


@pytest.mark.parametrize(
    ("architecture", "has_aiter", "fp8", "kibibytes"),
    [
        ("gfx90a", False, torch.float8_e4m3fn, 64),
        ("gfx942", True, torch.float8_e4m3fnuz, 64),
        ("gfx950", True, torch.float8_e4m3fn, 160),
        ("gfx1100", False, torch.float8_e4m3fn, 64),
        ("gfx1201", False, torch.float8_e4m3fn, 64),
    ],
)
def test_chips(architecture, has_aiter, fp8, kibibytes):
    with emulate_rocm(architecture):
        platform = open_platform(DEVICE)
        assert ("aiter" in find_backends(platform).kernels) == has_aiter
        assert platform.describe()["architecture"] == architecture
    assert (platform.fp8_cache_dtype, platform.local_memory) == (fp8, kibibytes * 1024)


def test_it_is_not_mistaken_for_another_cuda_device(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with SETUPS["gfx942"]():
        for other in ("cuda", "iluvatar"):
            with pytest.raises(DeviceError, match="is not a build for"):
                open_platform(other)
        assert open_platform("auto").name == DEVICE


def test_absence_says_what_to_install(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(DeviceError, match="install ROCm"):
        open_platform(DEVICE)


def test_a_broken_device_is_reported():
    def fail(index):
        raise RuntimeError("HIP error: invalid device function")

    with emulate_rocm("gfx942", get_device_properties=fail), pytest.raises(DeviceError, match="cannot be opened: HIP"):
        open_platform(DEVICE)
    with emulate_rocm("gfx942", is_available=lambda: False), pytest.raises(DeviceError, match="HIP_VISIBLE_DEVICES"):
        open_platform(DEVICE)


class TestModels(ModelSuite):
    vendor, setup = rocm, "gfx942"
    attention, fp8_cache = (("aiter", "NHD"),), ("aiter",)
    delta_rule = DELTA_RULE


def test_the_delta_rule_verifies_drafts_too():
    with SETUPS["gfx950"]():
        assert delta_routes(DEVICE, replace(DELTA, value_dim=64)) == (
            StateFormat("VK", torch.float32),
            {"aiter.RecurrentDeltaRule": RowKind.DECODE | RowKind.VERIFY, "aiter.PromptDeltaRule": RowKind.PROMPT},
        )
