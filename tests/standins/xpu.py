"""vllm-xpu-kernels 0.1.16, on an emulated Intel GPU."""

from itertools import pairwise
from types import SimpleNamespace

import torch

from polyport_platforms.xpu import XpuPlatform
from standins.common import FLOATS, HALVES, check_tensor, from_fp8, members, require, rotate
from standins.delta_rule import Recurrence, check_gates, check_inputs, log_decay, unit
from standins.per_token import checked_attention, checked_rms_norm, lengths_of, rope_in_place, slot_writer, store
from support.emulation import Graph, capturing, device_api, emulate, vendor_call


def attention_module(windows_built=True):
    """The members of `flash_attn_interface`."""
    missing = set()

    @vendor_call
    def flash_attn_varlen_func(
        q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, *, softmax_scale=None,
        causal=False, window_size=None, softcap=0.0, alibi_slopes=None, block_table=None, s_aux=None, is_mix_batch=True,
        k_descale=None, v_descale=None,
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
        for scale in (k_descale, v_descale):
            require(scale is None or scale.untyped_storage().nbytes() == 4, "a scale must be alone in its storage")
        k, v = from_fp8(k, v, k_descale, v_descale, torch.float8_e4m3fn, q.dtype)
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


reshape_and_cache_flash = slot_writer(torch.float8_e4m3fn, clamps=True)


@vendor_call
def rms_norm(result, input, weight, epsilon):
    store(result, checked_rms_norm(input, weight, epsilon))


@vendor_call
def gemma_rms_norm(result, input, weight, epsilon):
    store(result, checked_rms_norm(input, weight, epsilon, offset=1))


@vendor_call
def multimodal_rotary_embedding(
    positions, query, key, head_size, cos_sin_cache, is_neox, mrope_section, mrope_interleaved=False
):
    check_tensor("positions", positions, torch.int64, (len(mrope_section), len(query)))
    check_tensor("cos_sin_cache", cos_sin_cache, query.dtype, (None, 2 * sum(mrope_section)), contiguous=True)
    require(type(mrope_section) is list and query.shape[1] % key.shape[1] == 0, "wrong sections or head counts")
    axes = [axis for axis, count in enumerate(mrope_section) for _ in range(count)]
    if mrope_interleaved:
        axes = [0] * len(axes)
        for axis in (1, 2):
            axes[axis : 3 * mrope_section[axis] : 3] = [axis] * mrope_section[axis]
    cos, sin = (table.gather(0, positions[axes].T) for table in cos_sin_cache.chunk(2, 1))
    for x in (query, key):
        check_tensor("query or key", x, FLOATS, (len(query), None))
        heads = x.unflatten(1, (-1, head_size))
        heads.copy_(rotate(heads, cos, sin, interleaved=not is_neox))


@vendor_call
def gated_delta_rule_non_spec(
    core_attn_out, q, k, v, b, a, num_v_heads, head_v_dim, A_log, dt_bias, ssm_state, num_prefills, num_decodes,
    num_spec_decodes, has_initial_state, non_spec_query_start_loc, non_spec_token_indx, non_spec_state_indices_tensor,
    num_actual_tokens, tp_size,
):  # fmt: skip
    shape, count = check_inputs(q, k, v, HALVES), num_prefills + num_decodes
    require(count and not num_spec_decodes and non_spec_token_indx is None and tp_size == 1, "that is not emulated")
    check_tensor("core_attn_out", core_attn_out, q.dtype, (num_actual_tokens, num_v_heads, head_v_dim), contiguous=True)
    check_tensor("dt_bias", dt_bias, q.dtype, (num_v_heads,), contiguous=True)
    check_tensor("ssm_state", ssm_state, FLOATS, (None, *shape), contiguous=True)
    check_tensor("the slots", non_spec_state_indices_tensor, torch.int32, (count,), contiguous=True)
    lengths = lengths_of("the starts", non_spec_query_start_loc, cumulative=True)
    slots = non_spec_state_indices_tensor.tolist()
    require(all(0 <= slot < len(ssm_state) for slot in slots), "an illegal memory access: no slot is skipped")
    if num_prefills:  # each sequence starts a chunk, and the convolution has done part of the arithmetic
        require(shape[1] % 64 == shape[2] % 64 == 0 and len(q) == num_actual_tokens + 63 * count, "wrong sizes")
        check_tensor("has_initial_state", has_initial_state, torch.bool, (count,))
        require(has_initial_state.all(), "starting from zeros is not emulated")
        for gate in (a, b):
            check_tensor("a and b", gate, torch.float32, (num_v_heads, len(q)), contiguous=True)
        real = torch.cat([torch.arange(n + -n % 64) < n for n in lengths]).nonzero()[:, 0]
        require(v.count_nonzero() == v[real].count_nonzero(), "the rest of a chunk must be zeros")
        rows = Recurrence(q[real], k[real], v[real], log_decay(A_log, a.T[real], dt_bias), b.T[real], 1.0)
    else:
        require(shape[2] in (32, 64, 128, 256) and shape[1] % 4 == 0 and has_initial_state is None, "wrong sizes")
        check_gates(v, q.dtype, a=a, b=b)
        rows = Recurrence(unit(q), unit(k), v, log_decay(A_log, a, dt_bias), b.double().sigmoid(), shape[2] ** -0.5)
    # Sequences run at the same time, and one without rows also stores what it loaded.
    spans = pairwise(non_spec_query_start_loc.tolist())
    finals = [rows.advance(ssm_state[slot], range(*span)) for slot, span in zip(slots, spans, strict=True)]
    for slot, state in zip(slots, finals, strict=True):
        ssm_state[slot] = state
    core_attn_out.copy_(rows.out)


OPERATORS = {
    "_C": (rotary_embedding, rms_norm, gemma_rms_norm),
    "_C_cache_ops": (reshape_and_cache_flash,),
    "_xpu_C": (multimodal_rotary_embedding, gated_delta_rule_non_spec),
}


class XPUGraph(Graph):
    def capture_begin(self, pool=None):
        super().capture_begin(pool)


def emulate_xpu(oneapi="20260000", interface=None, name="emulated Arc", **api):
    chip = {"name": name, "driver_version": "1.0", "gpu_subslice_count": 20, "local_mem_size": 128 * 1024}
    modules = {
        "vllm_xpu_kernels._C": {},
        "vllm_xpu_kernels._xpu_C": {},
        "vllm_xpu_kernels.flash_attn_interface": interface or attention_module(),
    }
    attributes = [(torch.version, "xpu", oneapi)] + [
        (torch.ops, name, SimpleNamespace(**members(*own))) for name, own in OPERATORS.items()
    ]
    return emulate(XpuPlatform, device_api(chip, "XPUGraph", XPUGraph=XPUGraph, **api), modules, attributes)


DEVICE = "xpu"
SETUPS = {"Intel GPU": emulate_xpu}
