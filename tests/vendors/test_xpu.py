"""The xpu platform and backend, against stand-ins."""

from dataclasses import replace

import pytest
import torch

from polyport.batch import RowKind
from polyport.errors import BindingError, DeviceError
from polyport.ops import Attention, PagedAttention
from polyport.registry.discovery import find_backends, open_platform
from polyport.state import StateFormat
from polyport_platforms import xpu
from polyport_platforms.accelerator import Accelerator
from standins import xpu as xpu_standins
from standins.xpu import DEVICE, attention_module, emulate_xpu
from support.model_suite import ModelSuite
from support.routes import (
    DELTA,
    DENSE,
    PAGED,
    SLOPES,
    assert_every_kernel_conforms,
    bind_run,
    delta_routes,
    options_of,
    serving,
)
from support.vendor_checks import assert_llama_matches

FUNCTIONS = {"flash_attn_varlen_func", "rotary_embedding", "reshape_and_cache_flash", "rms_norm"}


def test_cases():
    with emulate_xpu() as device:
        specs = assert_every_kernel_conforms(DEVICE, "xpu", [torch.bfloat16])
    assert set(device.calls) == FUNCTIONS | {
        "gemma_rms_norm",
        "multimodal_rotary_embedding",
        "gated_delta_rule_non_spec",
    }
    assert options_of(specs, PagedAttention) == options_of(specs, Attention) == {"window", "sinks", "bidirectional"}


@pytest.mark.parametrize(
    ("oneapi", "family", "replays"), [("20260000", "llama-128", True), ("20250301", "qwen3-128", False)]
)
def test_engine(checkpoints, oneapi, family, replays):
    with emulate_xpu(oneapi) as device:
        explanation = assert_llama_matches(checkpoints, DEVICE, family=family)
    assert set(device.calls) == FUNCTIONS
    assert bool(device.replays) == replays
    assert "NHD, 64 tokens a page" in explanation


@pytest.mark.parametrize("op", [PAGED, DENSE])
@pytest.mark.parametrize("option", [{"softcap": 5.0}, {"alibi_slopes": SLOPES}, {"dtype": torch.float32}])
def test_what_the_library_drops_or_lacks_goes_elsewhere(op, option):
    with emulate_xpu():
        assert not any(name.startswith("xpu.") for name in serving(bind_run(DEVICE, replace(op, **option))))
        with pytest.raises(BindingError, match=next(iter(option))):
            bind_run(DEVICE, replace(op, **option), backend="attention=xpu")


def test_a_variant_left_out_of_the_build_is_refused():
    with emulate_xpu(interface=attention_module(windows_built=False), name="emulated Arc without windows"):
        with pytest.raises(BindingError, match="lacks the kernel"):
            bind_run(DEVICE, replace(PAGED, window=(7, 0)), backend="attention=xpu")
        assert serving(bind_run(DEVICE, PAGED)) == {"xpu.CachedAttention"}


def test_a_missing_extension_is_reported():
    with emulate_xpu(interface={"FA2_AVAILABLE": False, "FA2_UNAVAILABLE_REASON": "libsycl.so is missing"}):
        assert "libsycl.so is missing" in find_backends(open_platform(DEVICE)).unavailable["xpu"]


def test_absence_says_what_to_install(monkeypatch):
    monkeypatch.setattr(torch.version, "xpu", None)
    with pytest.raises(DeviceError, match="torch's XPU build"):
        open_platform(DEVICE)
    with emulate_xpu(is_available=lambda: False), pytest.raises(DeviceError, match="ZE_AFFINITY_MASK"):
        open_platform(DEVICE)


@pytest.mark.parametrize(
    ("address", "vendor", "announced"),
    [("0000:03:00.0", "0x8086", True), ("0000:00:02.0", "0x8086", False), ("0000:03:00.0", "0x1002", False)],
)
def test_only_a_discrete_intel_card_counts_as_hardware(tmp_path, monkeypatch, address, vendor, announced):
    for folder in (address, "renderD128"):
        (tmp_path / folder).mkdir()
    (tmp_path / address / "vendor").write_text(f"{vendor}\n")
    (tmp_path / "renderD128" / "device").symlink_to(tmp_path / address)
    monkeypatch.setattr(xpu, "_RENDER_NODES", tmp_path)
    monkeypatch.setattr(Accelerator, "has_hardware", classmethod(lambda cls: True))
    assert xpu.XpuPlatform.has_hardware() == announced


class TestModels(ModelSuite):
    vendor, setup = xpu_standins, "Intel GPU"
    attention, fp8_cache = (("xpu", "NHD"),), ("xpu",)
    delta_rule = frozenset({"gated_delta_rule_non_spec"})


def test_the_delta_rule_takes_unequal_heads_and_leaves_drafts():
    with emulate_xpu():
        assert delta_routes(DEVICE, replace(DELTA, value_dim=64)) == (
            StateFormat("VK", torch.float32),
            {
                "xpu.DecodeDeltaRule": RowKind.DECODE,
                "xpu.PromptDeltaRule": RowKind.PROMPT,
                "reference.DeltaRule": RowKind.VERIFY,
            },
        )
