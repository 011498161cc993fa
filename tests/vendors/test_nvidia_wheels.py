"""The stand-ins' signatures, against those in the real wheels."""

import pytest

from standins import nvidia
from support.wheels import assert_stands_in_for, wheel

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
