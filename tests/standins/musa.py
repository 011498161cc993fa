"""mate 0.2.2 and torch_musa, on an emulated Moore Threads GPU."""

import torch

from polyport_platforms.musa import MusaPlatform
from standins.common import require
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


def emulate_musa(major=3, minor=1, **api):
    chip = {"name": "emulated MTT", "major": major, "minor": minor, "multi_processor_count": 56}
    modules = {"torch_musa": {}, "mate": {"flash_attn_varlen_func": flash_attn_varlen_func}}
    return emulate(MusaPlatform, device_api(chip, "MUSAGraph", **api), modules, [(torch.version, "musa", "4.3.6")])


DEVICE = "musa"
SETUPS = {"MP31": emulate_musa}
