"""The musa platform and backend, against stand-ins."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from polyport.errors import BindingError, DeviceError
from polyport.ops import Attention, PagedAttention
from polyport.registry.discovery import find_backends, open_platform
from polyport_platforms.musa import MusaPlatform
from standins import musa
from standins.musa import DEVICE, emulate_musa
from support.model_suite import ModelSuite
from support.routes import DELTA, DENSE, PAGED, SLOPES, assert_every_kernel_conforms, bind_run, options_of
from support.vendor_checks import assert_llama_matches


def test_cases():
    with emulate_musa() as device:
        specs = assert_every_kernel_conforms(DEVICE, "musa", [torch.bfloat16])
    assert device.calls["flash_attn_varlen_func"]
    expected = {"window", "softcap", "sinks", "bidirectional"}
    assert options_of(specs, PagedAttention) == options_of(specs, Attention) == expected


def test_engine(checkpoints):
    with emulate_musa() as device:
        explanation = assert_llama_matches(checkpoints, DEVICE)
    assert device.calls["flash_attn_varlen_func"]
    assert device.replays
    assert "musa.CachedAttention  (all steps" in explanation


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (replace(PAGED, alibi_slopes=SLOPES), "alibi_slopes"),
        (replace(PAGED, sinks=True), "with a window"),
        (replace(DENSE, sinks=True, window=(9, 0), dtype=torch.float16), "only in bfloat16"),
        (replace(DENSE, dtype=torch.float32), "dtype"),
    ],
)
def test_refusals(op, reason):
    with emulate_musa(), pytest.raises(BindingError, match=reason):
        bind_run(DEVICE, op, backend="attention=musa")


@pytest.mark.parametrize(("capability", "best"), [((2, 1), torch.float16), ((2, 2), torch.bfloat16)])
def test_older_chips_run_without_mate(capability, best):
    with emulate_musa(*capability):
        platform = open_platform(DEVICE)
        assert "lacks mp31" in find_backends(platform).unavailable["musa"]
    assert platform.dtypes[0] == best


@pytest.mark.skipif(find_spec("torch_musa") is not None, reason="torch_musa is installed")
def test_absence_says_what_to_install():
    with pytest.raises(DeviceError, match="install the MUSA toolkit"):
        open_platform(DEVICE)


@pytest.mark.skipif(find_spec("torch_musa") is not None, reason="torch_musa is installed")
def test_a_broken_installation_is_announced(tmp_path, monkeypatch, caplog):
    (tmp_path / "torch_musa.py").write_text("raise OSError('libmusart.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(MusaPlatform, "has_hardware", classmethod(lambda cls: True))
    assert open_platform("auto").name != DEVICE
    assert "libmusart.so is missing" in caplog.text


class TestModels(ModelSuite):
    vendor, setup = musa, "MP31"
    attention = (("musa", "NHD"),)
    delta_rule = frozenset({"chunk_gated_delta_rule", "gated_delta_rule_decode"})


def test_the_delta_rule_needs_heads_of_128():
    with emulate_musa(), pytest.raises(BindingError, match="value_dim to be 128"):
        bind_run(DEVICE, replace(DELTA, value_dim=64), backend="delta_rule=musa")
