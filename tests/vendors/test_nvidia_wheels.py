"""The stand-ins' signatures, against those in the real wheels."""

import sys

import pytest
import torch

from polyport.batch import RowKind
from standins import nvidia
from standins.delta_rule import decode_128
from support.emulation import vendor_call
from support.routes import DELTA, delta_routes
from support.wheels import assert_stands_in_for, real_function, wheel

pytestmark = pytest.mark.wheels


@pytest.mark.parametrize("version", ["4.0.0b36", "4.0.0b43"])
def test_fa4(version):
    source = wheel(f"flash-attn-4=={version}").read("flash_attn/cute/interface.py")
    assert_stands_in_for(nvidia.Fa4.flash_attn_varlen_func, source, "flash_attn_varlen_func")


@pytest.mark.parametrize("version", ["0.6.13", "0.7.8.post1"])
def test_flashinfer(version):
    package = wheel(f"flashinfer-python=={version}")
    functions = {
        "page.py": [nvidia.append_paged_kv_cache],
        "rope.py": [nvidia.apply_rope_with_cos_sin_cache_inplace],
        "norm/__init__.py": [nvidia.rmsnorm, nvidia.gemma_rmsnorm],
        "gdn_prefill.py": [nvidia.chunk_gated_delta_rule],
        "gdn_decode.py": [nvidia.gated_delta_rule_decode_pretranspose],
        "cudnn/prefill.py": [nvidia.cudnn_batch_prefill_with_kv_cache],
    }
    for file, standins in functions.items():
        for standin in standins:
            assert_stands_in_for(standin, package.read(f"flashinfer/{file}"), standin.__name__)
    source = package.read("flashinfer/prefill.py")
    for wrapper in (nvidia.BatchPrefillWithPagedKVCacheWrapper, nvidia.BatchPrefillWithRaggedKVCacheWrapper):
        for method in ("__init__", "reset_workspace_buffer", "plan", "run"):
            assert_stands_in_for(getattr(wrapper, method), source, f"{wrapper.__name__}.{method}")
    exported = package.read("flashinfer/__init__.py").decode()
    assert [name for name in nvidia.FLASHINFER if f" as {name}" not in exported] == []


def test_the_real_decode_wrapper_accepts_our_delta_rule_call():
    """FlashInfer's own checks of shapes and types run, and only the launch under them is the stand-in's."""
    source = wheel("flashinfer-python==0.6.13").read("flashinfer/gdn_decode.py")
    name = nvidia.gated_delta_rule_decode_pretranspose.__name__

    def launch(pool, A_log, a, dt_bias, q, k, v, b, output, *sizes, initial_state_indices, **_):
        output.copy_(decode_128(q, k, v, pool, initial_state_indices, A_log, a, dt_bias, b, scale=sizes[-2]))

    real = real_function(
        source, name, torch=torch, TILE_V=8, _GDN_DECODE_BF16_STATE_AVAILABLE=True, run_pretranspose_decode=launch
    )
    with nvidia.SETUPS["sm90"]() as device:
        setattr(sys.modules["flashinfer.gdn_decode"], name, vendor_call(real))
        assert delta_routes("cuda", DELTA)[1]["flashinfer.DecodeDeltaRule"] == RowKind.DECODE
    assert device.calls[name]
