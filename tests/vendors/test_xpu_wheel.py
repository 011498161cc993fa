"""Our calls against the real vllm-xpu-kernels wheel. Its Python layer runs here; its binaries are only read."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch

from polyport.errors import BindingError
from standins import xpu
from support.emulation import vendor_call
from support.routes import PAGED, assert_every_kernel_conforms, bind_run
from support.wheels import assert_stands_in_for, wheel

pytestmark = pytest.mark.wheels


@pytest.fixture(scope="module")
def package():
    return wheel("vllm-xpu-kernels==0.1.16.2")


@pytest.fixture
def source(package):
    return package.read("vllm_xpu_kernels/flash_attn_interface.py").decode()


@pytest.fixture
def interface(source, monkeypatch):
    """The real module, with no kernel built: it checks its arguments, then uses Intel's own PyTorch version."""

    def varlen_fwd(*_):
        raise RuntimeError("this variant is not compiled")

    monkeypatch.setattr(torch.ops, "_vllm_fa2_C", SimpleNamespace(varlen_fwd=varlen_fwd))
    members = {"__name__": "flash_attn_interface"}
    exec(source, members)
    assert members["FA2_UNAVAILABLE_REASON"]
    return members | {"FA2_AVAILABLE": True, "flash_attn_varlen_func": vendor_call(members["flash_attn_varlen_func"])}


def test_attention_signature(source):
    assert_stands_in_for(xpu.attention_module()["flash_attn_varlen_func"], source, "flash_attn_varlen_func")


@pytest.mark.parametrize("namespace", xpu.OPERATORS)
def test_operator_schemas(package, namespace):
    binary = package.read(f"vllm_xpu_kernels/{namespace.removesuffix('_cache_ops')}.abi3.so")
    for standin in xpu.OPERATORS[namespace]:
        [text] = re.findall(rb"\0(%b\(Tensor[^\0]*)" % standin.__name__.encode(), binary)
        names = [each.name for each in torch._C.parse_schema(text.decode()).arguments]
        assert names == list(inspect.signature(standin).parameters)


def test_intels_own_attention_agrees_with_ours(interface):
    with xpu.emulate_xpu(interface=interface | {"_warned_missing_configs": set()}) as device:
        assert_every_kernel_conforms("xpu", "xpu", [torch.bfloat16])
    assert device.calls["flash_attn_varlen_func"]


def test_the_real_fallback_is_noticed(interface):
    with (
        xpu.emulate_xpu(interface=interface, name="emulated Arc with no kernels"),
        pytest.raises(BindingError, match="lacks the kernel"),
    ):
        bind_run("xpu", PAGED, backend="attention=xpu")
