"""aiter, as its source of August 2026 behaves, on an emulated AMD GPU."""

from functools import partial

import torch

from polyport_platforms.rocm import RocmPlatform
from standins.common import HALVES, check_tensor, from_fp8, members, require
from standins.delta_rule import Recurrence, check_gates, check_inputs, log_decay, unit
from standins.per_token import checked_attention, checked_rms_norm, lengths_of, rope_in_place, slot_writer, store
from support.emulation import capturing, device_api, emulate, vendor_call


def _unified(fp8):
    @vendor_call
    def unified_attention(
        q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal, window_size,
        block_table, softcap, q_descale, k_descale, v_descale, *, alibi_slopes=None, sinks=None,
    ):  # fmt: skip
        require(causal, "only causal attention is supported")
        require(q_descale is None, "FP8 queries are not emulated")
        require(isinstance(softcap, float), "softcap is compared with 0, so it cannot be None")
        require(block_table is not None and k.is_contiguous(), "the cache must be paged and NHD")
        k, v = from_fp8(k, v, k_descale, v_descale, fp8, q.dtype)
        key_lens = lengths_of("seqused_k", seqused_k, cumulative=False)
        result = checked_attention(
            q, k, v, cu_seqlens_q, key_lens, (max_seqlen_q, max_seqlen_k), block_table, alibi_slopes,
            scale=softmax_scale, causal=True, window=(window_size[0], -1), softcap=softcap, sinks=sinks,
        )  # fmt: skip
        if alibi_slopes is not None and sinks is not None and max_seqlen_q > 1:
            result.fill_(torch.nan)  # its bias counts from the chunk's start, so the sink weighs wrongly
        store(out, result)

    return unified_attention


def _varlen(architecture, composable_kernel):
    @vendor_call
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, softmax_scale=None, logits_soft_cap=0.0,
        causal=False, window_size=(-1, -1, 0), alibi_slopes=None, sink_ptr=None,
    ):  # fmt: skip
        left, right, leading_tokens = window_size
        require(leading_tokens == 0, "visible leading tokens are not emulated")
        require(q.shape[2] <= 256, "the head size must be at most 256")
        require(composable_kernel or right == -1, "window_size_right is not supported in the Triton backend")
        has_assembly = q.dtype == torch.bfloat16 and q.shape[2] == 128
        windowed = any(0 < side < max_seqlen_k for side in (left, right))
        in_assembly = has_assembly and not (windowed or logits_soft_cap or alibi_slopes is not None)
        key_lens = lengths_of("cu_seqlens_k", cu_seqlens_k, cumulative=True)
        result = checked_attention(
            q, k, v, cu_seqlens_q, key_lens, (max_seqlen_q, max_seqlen_k), None, alibi_slopes,
            scale=softmax_scale, causal=causal, window=(left, right),
            softcap=logits_soft_cap if composable_kernel else 0.0, sinks=None if in_assembly else sink_ptr,
        )  # fmt: skip
        reported_wrong = architecture == "gfx942" and max_seqlen_q == 1 and not has_assembly
        return result + 1 if reported_wrong else result

    return flash_attn_varlen_func


@vendor_call
def rotary_embedding_fwd(positions, query, key, head_size, cos_cache, sin_cache, is_neox, is_nope_first):
    require(not is_nope_first, "rotating the trailing channels is not emulated")
    require(cos_cache.is_contiguous() and sin_cache.is_contiguous(), "each table is read through a bare pointer")
    rope_in_place(positions, query, key, head_size, cos_cache, sin_cache, is_neox)


@vendor_call
def rms_norm(input, weight, epsilon):
    return checked_rms_norm(input, weight, epsilon)


@vendor_call
def rmsnorm2d_fwd_with_add(out, input, residual_in, residual_out, weight, epsilon, gemma_norm=False):
    check_tensor("residual_in", residual_in, input.dtype, input.shape, contiguous=True)
    store(out, checked_rms_norm(store(residual_out, input + residual_in), weight, epsilon, offset=int(gemma_norm)))


@vendor_call
def layernorm2d_fwd(input, weight, bias, epsilon=1e-5):
    check_tensor("input", input, HALVES, (None, None), contiguous=True)
    for vector in (weight, bias):
        check_tensor("weight or bias", vector, input.dtype, input.shape[1:])
    wide = torch.nn.functional.layer_norm(input.double(), weight.shape, weight.double(), bias.double(), epsilon)
    return wide.to(input.dtype)


@vendor_call
def fused_rearrange_sigmoid_gated_delta_rule(
    A_log, a, b, dt_bias, qkv, key_dim, value_dim, head_k_dim, head_v_dim, *, scale, initial_state, cu_seqlens,
    ssm_state_indices, use_qk_l2norm_in_kernel=False,
):  # fmt: skip
    check_tensor("qkv", qkv, HALVES, (None, 2 * key_dim + value_dim))
    sizes = head_k_dim, head_k_dim, head_v_dim
    q, k, v = (x.unflatten(1, (-1, n)) for x, n in zip(qkv.split([key_dim, key_dim, value_dim], 1), sizes, strict=True))
    shape = check_inputs(q, k, v, HALVES, contiguous=False)
    for gate in (a, b):
        check_tensor("a and b", gate, HALVES, v.shape[:2])
    check_tensor("initial_state", initial_state, torch.float32, (None, *shape), contiguous=True)
    lengths = lengths_of("cu_seqlens", cu_seqlens, cumulative=True)
    check_tensor("ssm_state_indices", ssm_state_indices, torch.int32, (len(lengths), None))
    require(max(lengths) <= ssm_state_indices.shape[1], "a row has no entry in ssm_state_indices")
    slots = [slot for own, rows in zip(ssm_state_indices.tolist(), lengths, strict=True) for slot in own[:rows]]
    q, k = map(unit, (q, k)) if use_qk_l2norm_in_kernel else (q, k)
    rows = Recurrence(q, k, v, log_decay(A_log, a, dt_bias), b.double().sigmoid(), scale)
    return rows.in_place(initial_state, cu_seqlens.tolist(), slots)[None], initial_state


@vendor_call
def chunk_gated_delta_rule_opt_vk(
    q, k, v, *, g, beta, scale, initial_state, output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens,
    seq_lens_cpu,
):  # fmt: skip
    require(not capturing() and len(q) == 1 and q.shape[3] <= 256, "one packed batch, with keys of at most 256")
    q, k, v, g, beta = (x[0] for x in (q, k, v, g, beta))
    check_tensor("initial_state", initial_state, torch.float32, (None, *check_inputs(q, k, v, HALVES)), contiguous=True)
    check_gates(v, torch.float32, g=g, beta=beta)
    require(seq_lens_cpu == lengths_of("cu_seqlens", cu_seqlens, cumulative=True), "seq_lens_cpu disagrees")
    q, k = (unit(x).to(v.dtype) if use_qk_l2norm_in_kernel else x for x in (q, k))
    out, states = Recurrence(q, k, v, g, beta, scale).chunked(initial_state, cu_seqlens.tolist())
    return out[None], states if output_final_state else None


def emulate_rocm(architecture, composable_kernel=True, **api):
    name = f"emulated {architecture}"
    chip = {"name": name, "gcnArchName": f"{architecture}:sramecc+:xnack-", "multi_processor_count": 304}
    fp8 = torch.float8_e4m3fnuz if architecture == "gfx942" else torch.float8_e4m3fn
    rowwise = rotary_embedding_fwd, rms_norm, rmsnorm2d_fwd_with_add, layernorm2d_fwd
    modules = {
        "aiter": members(*rowwise, slot_writer(fp8, clamps=False), _varlen(architecture, composable_kernel)),
        "aiter.ops.triton.gated_delta_net": members(
            fused_rearrange_sigmoid_gated_delta_rule, chunk_gated_delta_rule_opt_vk
        ),
        "aiter.jit.core": {"ENABLE_CK": composable_kernel},
        "aiter.ops.triton.attention.unified_attention": {"unified_attention": _unified(fp8)},
    }
    return emulate(RocmPlatform, device_api(chip, **api), modules, [(torch.version, "hip", "7.0")])


DEVICE = "rocm"
SETUPS = {architecture: partial(emulate_rocm, architecture) for architecture in ("gfx942", "gfx950")}
