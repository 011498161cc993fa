"""mate 0.2.2 and torch_musa, on an emulated Moore Threads GPU."""

import torch

from polyport_platforms.musa import MusaPlatform
from standins.common import require
from standins.delta_rule import check_gates, chunked_128, decode_128
from standins.per_token import checked_attention, lengths_of
from support.emulation import device_api, emulate, vendor_call


@vendor_call
def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, *, seqused_k=None,
    page_table=None, softmax_scale=None, causal=False, window_size=(-1, -1), learnable_sink=None, softcap=0.0,
):  # fmt: skip
    paged = page_table is not None
    require(not paged or cu_seqlens_k is None, "page_table is not supported with cu_seqlens_k")
    require(q.shape[2] <= 512, "the head size must be at most 512")
    require(isinstance(softcap, float), "softcap must be a number")
    if learnable_sink is not None:
        require(learnable_sink.dtype == torch.bfloat16, "learnable_sink must be bfloat16")
        require(window_size[0] >= 0, "sinks are documented only on the local path")
    may_be_assembly = not paged and q.shape[2] <= 128 and learnable_sink is None and not softcap
    require(not (may_be_assembly and tuple(window_size) == (-1, 0)), "the assembly path asserts on a right bound of 0")
    key_lens = lengths_of("the key lengths", seqused_k if paged else cu_seqlens_k, cumulative=not paged)
    return checked_attention(
        q, k, v, cu_seqlens_q, key_lens, (max_seqlen_q, max_seqlen_k), page_table,
        scale=softmax_scale, causal=causal, window=window_size, softcap=softcap, sinks=learnable_sink,
    )  # fmt: skip


@vendor_call
def chunk_gated_delta_rule(
    q, k, v, g=None, beta=None, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None,
    use_qk_l2norm_in_kernel=False, *, is_log_space=True,
):  # fmt: skip
    check_gates(v, torch.float32, g=g, beta=beta)
    g = g if is_log_space else g.log()
    out, states = chunked_128(q, k, v, g, beta, scale, initial_state, cu_seqlens, use_qk_l2norm_in_kernel, False)
    return out, states if output_final_state else None


@vendor_call
def gated_delta_rule_decode(
    q, k, v, state, A_log, a, dt_bias, b, state_layout="VK", state_indices=None, scale=None, *, use_qk_l2norm=True
):
    require(state_layout == "VK" and use_qk_l2norm, "the other layout is not implemented")
    return decode_128(q, k, v, state, state_indices, A_log, a, dt_bias, b, scale), state


def emulate_musa(major=3, minor=1, **api):
    chip = {"name": "emulated MTT", "major": major, "minor": minor, "multi_processor_count": 56}
    modules = {
        "torch_musa": {},
        "mate": {"flash_attn_varlen_func": flash_attn_varlen_func},
        "mate.gdn_prefill": {"chunk_gated_delta_rule": chunk_gated_delta_rule},
        "mate.gdn_decode": {"gated_delta_rule_decode": gated_delta_rule_decode},
    }
    return emulate(MusaPlatform, device_api(chip, "MUSAGraph", **api), modules, [(torch.version, "musa", "4.3.6")])


DEVICE = "musa"
SETUPS = {"MP31": emulate_musa}
