"""vllm-xpu-kernels 0.1.16, on an emulated Intel GPU."""

from types import SimpleNamespace

import torch

from polyport_platforms.xpu import XpuPlatform
from standins.common import check_tensor, require
from standins.per_token import checked_attention, checked_rms_norm, lengths_of, rope_in_place, store, write_slots
from support.emulation import Graph, capturing, device_api, emulate, vendor_call


def attention_module(windows_built=True):
    """The members of `flash_attn_interface`."""
    missing = set()

    @vendor_call
    def flash_attn_varlen_func(
        q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, *, softmax_scale=None,
        causal=False, window_size=None, softcap=0.0, alibi_slopes=None, block_table=None, s_aux=None, is_mix_batch=True,
    ):  # fmt: skip
        """Like the real one, it never reads `softcap` or `alibi_slopes`."""
        paged, window = block_table is not None, window_size or (-1, -1)
        require((seqused_k is not None) == paged == (cu_seqlens_k is None), "seqused_k goes with block_table alone")
        require(q.shape[2] <= 576, "the head size is too large")
        require(not paged or k.shape[1] in (16, 32) or k.shape[1] % 64 == 0, "unsupported page size")
        require(all(stride % 8 == 0 for x in (q, k, v) for stride in x.stride()[:-1]), "strides must be aligned")
        if not windows_built and tuple(window) != (-1, -1):
            require(not capturing(), "the PyTorch fallback waits on the device")
            missing.add("the local variant was not compiled")
        key_lens = lengths_of("the key lengths", seqused_k if paged else cu_seqlens_k, cumulative=not paged)
        return checked_attention(
            q, k, v, cu_seqlens_q, key_lens, (max_seqlen_q, max_seqlen_k), block_table,
            scale=softmax_scale, causal=causal, window=window, sinks=s_aux,
        )  # fmt: skip

    return {"flash_attn_varlen_func": flash_attn_varlen_func, "_warned_missing_configs": missing, "FA2_AVAILABLE": True}


@vendor_call
def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    require(cos_sin_cache.is_contiguous(), "the table is read through a bare pointer")
    rope_in_place(positions, query, key, head_size, *cos_sin_cache.chunk(2, 1), is_neox)


@vendor_call
def reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale):
    check_tensor("k_scale", k_scale, torch.float32)
    check_tensor("v_scale", v_scale, torch.float32)
    write_slots(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype)


@vendor_call
def rms_norm(result, input, weight, epsilon):
    store(result, checked_rms_norm(input, weight, epsilon))


class XPUGraph(Graph):
    def capture_begin(self, pool=None):
        super().capture_begin(pool)


def emulate_xpu(oneapi="20260000", interface=None, name="emulated Arc", **api):
    chip = {"name": name, "driver_version": "1.0", "gpu_subslice_count": 20, "local_mem_size": 128 * 1024}
    modules = {"vllm_xpu_kernels._C": {}, "vllm_xpu_kernels.flash_attn_interface": interface or attention_module()}
    attributes = [
        (torch.version, "xpu", oneapi),
        (torch.ops, "_C", SimpleNamespace(rotary_embedding=rotary_embedding, rms_norm=rms_norm)),
        (torch.ops, "_C_cache_ops", SimpleNamespace(reshape_and_cache_flash=reshape_and_cache_flash)),
    ]
    return emulate(XpuPlatform, device_api(chip, "XPUGraph", XPUGraph=XPUGraph, **api), modules, attributes)


DEVICE = "xpu"
SETUPS = {"Intel GPU": emulate_xpu}
