"""ixformer, and FastDeploy with Paddle, on an emulated Iluvatar GPU."""

from functools import partial
from types import SimpleNamespace

import torch
from torch.utils import dlpack

from polyport_platforms.iluvatar import IluvatarPlatform
from standins.common import HALVES, attend, check_tensor, gather_pages, members, require, rotate
from standins.per_token import checked_attention, checked_rms_norm, lengths_of, rope_in_place, store, write_slots
from support.emulation import capturing, device_api, emulate, on_device, vendor_call


def _as_nhd(pool, dtype):
    check_tensor("the cache", pool, dtype, (None, None, 16, None), contiguous=True)
    return pool.transpose(1, 2)


def _attention_functions(newer, algorithm):
    """The older release has square-root ALiBi, and the newer one sinks and several queries to a decode."""

    def varlen(
        *, q, k, v, out, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size,
        softcap, alibi_slopes, block_table, **scoring,
    ):  # fmt: skip
        require(q.shape[2] in (64, 96, 128, 160, 192, 256, 512), "unsupported head size")
        if block_table is not None:
            k, v = _as_nhd(k, q.dtype), _as_nhd(v, q.dtype)
        if block_table is not None or algorithm == "ixinfer":
            scoring |= {"window": window_size, "softcap": softcap}
        key_lens = lengths_of("cu_seqlens_k", cu_seqlens_k, cumulative=True)
        arguments = (q, k, v, cu_seqlens_q, key_lens, (max_seqlen_q, max_seqlen_k), block_table, alibi_slopes)
        return store(out, checked_attention(*arguments, scale=softmax_scale, causal=causal, **scoring))

    def decode(
        *, q, k_cache, v_cache, out, block_table, cache_seqlens, max_context_len, use_cuda_graph, softmax_scale, causal,
        window_size, softcap, alibi_slopes, **scoring,
    ):  # fmt: skip
        check_tensor("q", q, HALVES, (len(block_table), 1, None, None))
        require(q.shape[3] in (64, 96, 128, 160, 192, 256), "unsupported head size")
        require(window_size[1] in (-1, 0), "a decode cannot look ahead")
        require(use_cuda_graph or not capturing(), "use_cuda_graph must be set during a capture")
        starts = torch.arange(len(q) + 1, dtype=torch.int32)
        starts.untyped_storage().emulated_device = True
        result = checked_attention(
            q[:, 0], _as_nhd(k_cache, q.dtype), _as_nhd(v_cache, q.dtype), starts,
            lengths_of("cache_seqlens", cache_seqlens, cumulative=False), (1, max_context_len), block_table,
            alibi_slopes, scale=softmax_scale, causal=True, window=window_size, softcap=softcap, **scoring,
        )  # fmt: skip
        return store(out, result[:, None])

    if newer:

        def flash_attn_varlen_func(*, sinks=None, **common):
            require("sqrt_alibi" not in common, "unexpected argument sqrt_alibi")
            return varlen(sinks=sinks, **common)

        def flash_attn_with_kvcache(*, cu_query_lens, max_query_len, sinks=None, **common):
            require(set(lengths_of("cu_query_lens", cu_query_lens, True)) == {max_query_len}, "wrong query lengths")
            return decode(sinks=sinks, **common)
    else:

        def flash_attn_varlen_func(*, sqrt_alibi=False, **common):
            require("sinks" not in common, "unexpected argument sinks")
            return varlen(sqrt_alibi=sqrt_alibi, **common)

        def flash_attn_with_kvcache(*, use_sqrt_alibi=False, **common):
            require("sinks" not in common, "unexpected argument sinks")
            return decode(sqrt_alibi=use_sqrt_alibi, **common)

    return {each.__name__: vendor_call(each) for each in (flash_attn_varlen_func, flash_attn_with_kvcache)}


@vendor_call
def vllm_rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox_style=True):
    check_tensor("cos_sin_cache", cos_sin_cache, query.dtype, (None, head_size), contiguous=True)
    rope_in_place(positions, query, key, head_size, *cos_sin_cache.chunk(2, 1), is_neox_style)


@vendor_call
def reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale, /):
    require(type(k_scale) is type(v_scale) is float, "the scales must be numbers")
    write_slots(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, layout="HND")


@vendor_call
def rms_norm(input, weight, eps, output, /):
    return store(output, checked_rms_norm(input, weight, eps, HALVES))


def _ixformer(newer, algorithm):
    return {
        "ixformer.contrib.vllm_flash_attn": _attention_functions(newer, algorithm),
        "ixformer.core": {"config": SimpleNamespace(IXFORMER_UNPAD_ATTENTION_ALGO=algorithm)},
        "ixformer.inference.functions": members(vllm_rotary_embedding, reshape_and_cache_flash, rms_norm),
    }


def _rotated(qkv, at, sin, cos, interleaved, num_heads, head_dim, num_kv_heads, block_size):
    """One sequence's q, k and v. Both channels of a pair must find their angle in the full-width tables."""
    require(block_size == 16, "block_size must be 16")
    check_tensor("qkv", qkv, HALVES, (None, (num_heads + 2 * num_kv_heads) * head_dim), contiguous=True)
    halves = []
    for table in (cos, sin):
        check_tensor("a rope table", table, torch.float32, (None, 1, head_dim), contiguous=True)
        first, second = (table[at, 0, 0::2], table[at, 0, 1::2]) if interleaved else table[at, 0].chunk(2, 1)
        require(torch.equal(first, second), "the rope table is laid out for the other mode")
        halves.append(first)
    q, k, v = qkv.unflatten(1, (-1, head_dim)).split([num_heads, num_kv_heads, num_kv_heads], 1)
    return rotate(q, *halves, interleaved), rotate(k, *halves, interleaved), v


def _fused(qkv, pools, tables, counts, contexts, longest, rope, scale, sizes, **scoring):
    """Each sequence's `count` rows are the last of its context: there is no other source of positions or slots."""
    check_tensor("block_tables", tables, torch.int32, (len(counts), None), contiguous=True)
    require(0 < min(contexts) <= max(contexts) <= longest <= len(rope[0]), "a length is out of range")
    pools, outputs = [_as_nhd(pool, qkv.dtype) for pool in pools], []
    for rows, pages, context in zip(qkv.split(counts), tables, contexts, strict=True):
        at = torch.arange(context - len(rows), context)
        q, *new = _rotated(rows, at, *rope, **sizes)
        for pool, values in zip(pools, new, strict=True):
            pool[pages[at // 16].long(), at % 16] = values
        seen = [gather_pages(pool, pages, context, leaky=True) for pool in pools]
        outputs.append(attend(q, *seen, scale, causal=True, **scoring).flatten(1))
    return torch.cat(outputs)


def prefill_fused_paged_attention(
    qkv, k_cache, v_cache, *, block_tables, cu_seqlens_qkv, rope_sin, rope_cos, max_seq_len, scale,
    is_interleaved_rope_mode=True, **sizes,
):  # fmt: skip
    counts = lengths_of("cu_seqlens_qkv", cu_seqlens_qkv, cumulative=True)
    rope = rope_sin, rope_cos, is_interleaved_rope_mode
    return _fused(qkv, (k_cache, v_cache), block_tables, counts, counts, max_seq_len, rope, scale, sizes)


def paged_attention(
    q, k_cache, v_cache, *, block_tables, seq_lens, scale, max_context_len, alibi_slopes=None, window_left=-1,
    window_right=-1, softcap=0.0, use_sqrt_alibi=False, merged_qkv=False, k=None, v=None, rope_sin=None, rope_cos=None,
    is_interleaved_rope_mode=True, **sizes,
):  # fmt: skip
    require(merged_qkv and k is q and v is q, "only the merged form is emulated")
    if alibi_slopes is not None:
        check_tensor("alibi_slopes", alibi_slopes, torch.float32, (sizes["num_heads"],), contiguous=True)
    return _fused(
        q, (k_cache, v_cache), block_tables, [1] * len(q), lengths_of("seq_lens", seq_lens, cumulative=False),
        max_context_len, (rope_sin, rope_cos, is_interleaved_rope_mode), scale, sizes,
        window=(window_left, window_right), softcap=softcap, slopes=alibi_slopes, sqrt_alibi=use_sqrt_alibi,
    )  # fmt: skip


def mixed_fused_paged_attention(
    qkv, k_cache, v_cache, *, prefill_block_tables, decode_block_tables, cu_seqlens_qkv, seq_lens, prefill_rope_sin,
    prefill_rope_cos, prefill_num_tokens, max_seq_len, decode_rope_sin, decode_rope_cos, window_left=-1,
    window_right=-1, softcap=0.0, **common,
):  # fmt: skip
    """Prompts come first, and the window and softcap reach only the decodes."""
    require(prefill_block_tables.shape[1] == decode_block_tables.shape[1], "one width is used for both tables")
    prompts, decodes = qkv[:prefill_num_tokens], qkv[prefill_num_tokens:]
    first = prefill_fused_paged_attention(
        prompts, k_cache, v_cache, block_tables=prefill_block_tables, cu_seqlens_qkv=cu_seqlens_qkv,
        rope_sin=prefill_rope_sin, rope_cos=prefill_rope_cos, max_seq_len=max_seq_len, **common,
    )  # fmt: skip
    second = paged_attention(
        decodes, k_cache, v_cache, block_tables=decode_block_tables, seq_lens=seq_lens, max_context_len=max_seq_len,
        merged_qkv=True, k=decodes, v=decodes, rope_sin=decode_rope_sin, rope_cos=decode_rope_cos,
        window_left=window_left, window_right=window_right, softcap=softcap, **common,
    )  # fmt: skip
    return torch.cat([first, second])


def cuinfer_flash_attn_unpadded(q, k, v, cu_seqlens_q, cu_seqlens_k, longest_q, longest_k, causal, scale, training, /):
    require(not training and all(x.is_contiguous() for x in (q, k, v)), "it assumes inference and dense tensors")
    for longest in (longest_q, longest_k):
        check_tensor("max_seqlens", longest, torch.int32, device=False)
    key_lens = lengths_of("cu_seqlens_k", cu_seqlens_k, cumulative=True)
    longest = longest_q.item(), longest_k.item()
    return checked_attention(q, k, v, cu_seqlens_q, key_lens, longest, scale=scale, causal=causal)


class Paddle:
    """Paddle's side of the bridge. Its tensors wrap torch's, and its stream must be ordered with torch's."""

    HANDLE = 0x5EED

    def __init__(self, shares_device_memory):
        self._shares_device_memory = shares_device_memory
        self.waits_for_torch = self.ahead_of_torch = False
        self.torch_stream = SimpleNamespace(wait_stream=self._torch_waits)
        self.own_stream = SimpleNamespace(wait_stream=self._paddle_waits)

    def _torch_waits(self, stream):
        self.ahead_of_torch &= stream is not self.own_stream

    def _paddle_waits(self, stream):
        self.waits_for_torch = stream is self.torch_stream

    def _wrap(self, tensor):
        custom = on_device(tensor) and self._shares_device_memory
        return SimpleNamespace(held=tensor, place=SimpleNamespace(is_custom_place=lambda: custom))

    def operator(self, function):
        launch = vendor_call(function)

        def call(*args, **kwargs):
            require(not any(isinstance(each, torch.Tensor) for each in (*args, *kwargs.values())), "not Paddle's")
            require(not capturing(), "Paddle allocates outside torch's graph pool")
            require(self.waits_for_torch, "Paddle's stream may run before torch has written the inputs")
            require(not self.ahead_of_torch, "torch's stream never waited for the previous call")
            self.waits_for_torch, self.ahead_of_torch = False, True
            unwrapped = {name: getattr(each, "held", each) for name, each in kwargs.items()}
            return self._wrap(launch(*(getattr(each, "held", each) for each in args), **unwrapped))

        return call

    def modules(self):
        stream = SimpleNamespace(stream_base=SimpleNamespace(raw_stream=self.HANDLE))
        fused = (prefill_fused_paged_attention, paged_attention, mixed_fused_paged_attention)
        return {
            "paddle": {
                "CustomPlace": lambda kind, index: f"Place({kind}:{index})",
                "device": SimpleNamespace(current_stream={"Place(iluvatar_gpu:0)": stream}.__getitem__),
                "from_dlpack": lambda capsule: self._wrap(capsule.pop()),
                "to_dlpack": lambda tensor: [tensor.held],
            },
            "fastdeploy.model_executor.ops.iluvatar": {
                each.__name__: self.operator(each) for each in (*fused, cuinfer_flash_attn_unpadded)
            },
        }


def emulate_iluvatar(newer=True, algorithm="ixinfer", with_ixformer=True, shares_device_memory=True, **api):
    paddle = Paddle(shares_device_memory)
    chip = {"name": f"emulated BI-V150 with {'newer' if newer else 'older'} ixformer", "multi_processor_count": 16}
    api |= {
        "current_stream": lambda: paddle.torch_stream,
        "ExternalStream": lambda handle, device: {Paddle.HANDLE: paddle.own_stream}[handle],
    }
    attributes = [
        (torch, "corex", True),
        (torch.version, "cuda", "10.2"),
        # A capsule is a list that can be emptied once. A real one would lose track of what is on the device.
        (dlpack, "to_dlpack", lambda tensor: [tensor]),
        (torch, "from_dlpack", list.pop),
    ]
    modules = paddle.modules() | (_ixformer(newer, algorithm) if with_ixformer else {"ixformer": {}})
    return emulate(IluvatarPlatform, device_api(chip, **api), modules, attributes)


DEVICE = "iluvatar"
SETUPS = {"CoreX": emulate_iluvatar, "CoreX, older ixformer": partial(emulate_iluvatar, newer=False)}
