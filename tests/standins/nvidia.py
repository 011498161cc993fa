"""Stand-ins for FlashAttention 3 and 4, FlashInfer and its cuDNN path, written from their sources.

Each has only the arguments that Polyport passes. Where FlashInfer 0.6.13 and 0.7.8 differ, the stricter one is kept.
"""

import math
from functools import partial
from itertools import pairwise

import torch

from polyport_platforms.cuda import CudaPlatform
from standins.common import HALVES, attend, attend_varlen, check_tensor, from_fp8, members, require, rms_norm, rotate
from standins.delta_rule import check_gates, chunked_128, decode_128
from support.emulation import capturing, device_api, emulate, on_device, vendor_call

DEVICE = "cuda"
FP8 = torch.float8_e4m3fn
PROCESSORS = 4


class Machine:
    """The chip, and what its libraries keep for the whole process."""

    current = None

    def __init__(self, capability, fa3_without):
        self.major, self.minor = capability
        self.fa3_without = fa3_without
        self.cudnn_graphs = {}
        self.copies_queued = self.copies_done = 0


class Event:
    """The device is as late as it may be: it has done only the work that the host has waited for."""

    def record(self):
        self._copies = Machine.current.copies_queued

    def query(self):
        return False

    def synchronize(self):
        Machine.current.copies_done = max(Machine.current.copies_done, self._copies)


def _lengths(starts):
    return [stop - start for start, stop in pairwise(starts.tolist())]


def _check_heads(q, k, v, key_axes):
    check_tensor("q", q, HALVES, (None, None, None))
    check_tensor("k", k, q.dtype, (*[None] * (key_axes - 1), q.shape[2]))
    check_tensor("v", v, q.dtype, tuple(k.shape))
    require(q.shape[1] % k.shape[-2] == 0, "the KV heads must divide the query heads")
    require(all(stride % 8 == 0 for x in (q, k, v) for stride in x.stride()[:-1]), "rows must be 16-byte aligned")


def _flash_attention(q, k, v, cu_seqlens_q, max_seqlen_q, key_lens, page_table, fp8_major, **options):
    """What versions 3 and 4 share. Both load whole tiles of a page, and so NaN beyond a sequence's end."""
    if q.dtype == FP8:
        require(Machine.current.major == fp8_major and q.shape[2] % 16 == 0, "no FP8 for this chip or head size")
        q, _ = from_fp8(q, k, 1.0, 1.0, FP8, torch.bfloat16)  # which is also the output's type
        k, v = from_fp8(k, v, 1.0, 1.0, FP8, torch.bfloat16)
    _check_heads(q, k, v, 3 if page_table is None else 4)
    check_tensor("cu_seqlens_q", cu_seqlens_q, torch.int32, (len(key_lens) + 1,), contiguous=True)
    require(type(max_seqlen_q) is int and max_seqlen_q >= max(_lengths(cu_seqlens_q)), "max_seqlen_q is too small")
    if page_table is not None:
        check_tensor("page_table", page_table, torch.int32, (len(key_lens), None))
        require(max(key_lens) <= page_table.shape[1] * k.shape[1], "the page table is too narrow")
    return attend_varlen(q, k, v, cu_seqlens_q.tolist(), key_lens, page_table, leaky=True, **options)


def _packed_key_lens(cu_seqlens_k, max_seqlen_k):
    check_tensor("cu_seqlens_k", cu_seqlens_k, torch.int32, (None,), contiguous=True)
    require(type(max_seqlen_k) is int and max_seqlen_k >= max(_lengths(cu_seqlens_k)), "max_seqlen_k is too small")
    return _lengths(cu_seqlens_k)


def _paged_key_lens(lengths):
    check_tensor("the keys' lengths", lengths, torch.int32, (None,), contiguous=True)
    return lengths.tolist()


def _fa3(q, *tensors, softmax_scale, causal, window_size, softcap):
    machine = Machine.current
    require(machine.major in (8, 9), "no kernel image is available for execution on the device")
    widest = max(size for size in (64, 96, 128, 192, 256) if f"HDIM{size}" not in machine.fa3_without)
    require(q.shape[2] <= widest and q.shape[2] % 8 == 0, f"head_size must be a multiple of 8, at most {widest}")
    used = {
        "FP16": q.dtype == torch.float16,
        "FP8": q.dtype == FP8,
        "SOFTCAP": softcap,
        "LOCAL": window_size != (-1, -1),
    }
    require(not any(used.get(name) for name in machine.fa3_without), "this build does not support that")
    require(isinstance(softcap, float), "softcap must be a float")
    return _flash_attention(q, *tensors, 9, scale=softmax_scale, causal=causal, window=window_size, softcap=softcap)


class Fa3:
    @vendor_call
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *,
        softmax_scale, causal=False, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        return _fa3(
            q, k, v, cu_seqlens_q, max_seqlen_q, _packed_key_lens(cu_seqlens_k, max_seqlen_k), None,
            softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        )  # fmt: skip

    @vendor_call
    def flash_attn_with_kvcache(
        q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q,
        softmax_scale, causal=False, window_size=(-1, -1), softcap=0.0, num_splits=0,
    ):  # fmt: skip
        require(type(num_splits) is int and num_splits <= 256, "num_splits > 256 not supported")
        return _fa3(
            q, k_cache, v_cache, cu_seqlens_q, max_seqlen_q, _paged_key_lens(cache_seqlens), page_table,
            softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        )  # fmt: skip


class Fa4:
    @vendor_call
    def flash_attn_varlen_func(
        q, k, v, *, cu_seqlens_q, max_seqlen_q, cu_seqlens_k=None, max_seqlen_k=None, seqused_k=None, page_table=None,
        softmax_scale, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0, num_splits=1,
    ):  # fmt: skip
        major, head_dim = Machine.current.major, q.shape[2]
        require(head_dim % 8 == 0 and (head_dim <= (256 if major == 9 else 128) or head_dim == 256), "bad head_dim")
        require(num_splits == 1 or major in (10, 11), "SplitKV is not supported on this chip")
        if page_table is None:
            key_lens = _packed_key_lens(cu_seqlens_k, max_seqlen_k)
        else:
            require(cu_seqlens_k is None, "page_table is not supported with cu_seqlens_k")
            require(major in (9, 10, 11), "paged KV is not supported on this chip")
            require(head_dim % 16 == 0 or k.shape[1] == 128, "paged KV does not support irregular head dim")
            key_lens = _paged_key_lens(seqused_k)
        if learnable_sink is not None:
            check_tensor("learnable_sink", learnable_sink, (*HALVES, torch.float32), (q.shape[1],))
        window = tuple(-1 if side is None else side for side in window_size)
        options = {"scale": softmax_scale, "causal": causal, "window": window, "softcap": softcap}
        out = _flash_attention(
            q, k, v, cu_seqlens_q, max_seqlen_q, key_lens, page_table, 10, **options, sinks=learnable_sink
        )
        return out, None


class _Wrapper:
    """`plan` works on the host. A captured `run` sees later plans only through buffers given at the start."""

    def __init__(self, workspace, use_cuda_graph, backend, buffers):
        check_tensor("float_workspace_buffer", workspace, torch.uint8, (None,), contiguous=True)
        require(backend == "fa2" or (backend == "fa3" and Machine.current.major == 9), f"{backend} cannot run here")
        for buffer in buffers if use_cuda_graph else ():
            check_tensor("a buffer for graphs", buffer, torch.int32, (None,), contiguous=True)
        self._workspace, self._backend, self._fixed, self._indices = workspace, backend, use_cuda_graph, buffers
        self._last_copy, self._most_rows = 0, None

    def reset_workspace_buffer(self, float_workspace_buffer, int_workspace_buffer):
        check_tensor("int_workspace_buffer", int_workspace_buffer, torch.uint8, (None,), contiguous=True)
        self._workspace = float_workspace_buffer

    def _plan(self, indices, shape, dtype, causal, sm_scale, window_left, logits_soft_cap):
        machine, rows, sequences = Machine.current, int(indices[0][-1]), len(indices[0]) - 1
        require(not capturing(), "plan cannot be captured")
        require(machine.copies_done >= self._last_copy, "the last schedule was overwritten before the device read it")
        machine.copies_queued += 1
        self._last_copy = machine.copies_queued
        require(shape[2] in (64, 128, 256), "unsupported head_dim")
        if self._fixed:
            self._most_rows = self._most_rows or rows
            require(rows <= self._most_rows, "a graph's rows cannot grow")
            require(sequences == len(self._indices[0]) - 1, "a graph's batch size is fixed")
            for buffer, given in zip(self._indices, indices, strict=True):
                buffer[: len(given)].copy_(given)
        else:
            self._indices = [given.clone() for given in indices]
        if self._backend == "fa2":
            self._check_workspace(rows, sequences, *shape)
        self._rows, self._shape, self._dtype = rows, shape, dtype
        self._options = {"scale": sm_scale, "causal": causal, "window": (window_left, -1), "softcap": logits_soft_cap}

    def _check_workspace(self, rows, sequences, heads, kv_heads, head_dim):
        group = heads // kv_heads
        packed = group * (rows - sequences + 1 if self._fixed else rows // sequences)
        tile = 128 if packed > 64 and head_dim < 256 else 64 if packed > 16 else 16
        tiles = 2 * PROCESSORS // kv_heads
        if self._fixed:
            tiles = max(tiles, math.ceil(rows * group / tile) + sequences - 1)
        require(4 * heads * tiles * tile * (head_dim + 1) <= len(self._workspace), "the workspace overflows")

    def _run(self, q, k, v, out, key_lens, page_table=None):
        require(self._fixed or not capturing(), "a captured run would go on reading its first plan")
        _check_heads(q, k, v, 3 if page_table is None else 4)
        check_tensor("q", q, self._dtype, (self._rows, self._shape[0], self._shape[2]))
        check_tensor("out", out, self._dtype, tuple(q.shape))
        require(k.shape[-2] == self._shape[1], "the KV heads differ from the plan's")
        return out.copy_(attend_varlen(q, k, v, self._indices[0].tolist(), key_lens, page_table, **self._options))


def _check_host_indices(**tensors):
    """FlashInfer would take them from the device too, but by waiting for it."""
    for name, tensor in tensors.items():
        check_tensor(name, tensor, torch.int32, (None,), device=False)


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    def __init__(
        self, float_workspace_buffer, *, use_cuda_graph=False, backend="auto", qo_indptr_buf=None,
        paged_kv_indptr_buf=None, paged_kv_indices_buf=None, paged_kv_last_page_len_buf=None,
    ):  # fmt: skip
        buffers = qo_indptr_buf, paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf
        super().__init__(float_workspace_buffer, use_cuda_graph, backend, buffers)

    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads, num_kv_heads,
        head_dim_qk, page_size, *, causal=False, sm_scale, window_left=-1, logits_soft_cap=None,
        q_data_type=torch.float16, kv_data_type=None, max_token_per_sequence=None,
    ):  # fmt: skip
        _check_host_indices(qo_indptr=qo_indptr, indptr=paged_kv_indptr, last_page_len=paged_kv_last_page_len)
        check_tensor("paged_kv_indices", paged_kv_indices, torch.int32, (int(paged_kv_indptr[-1]),))
        for pages, last in zip(_lengths(paged_kv_indptr), paged_kv_last_page_len.tolist(), strict=True):
            require(1 <= last <= page_size if pages else last == 0, "last_page_len is out of range")
        require((max_token_per_sequence or math.inf) >= max(_lengths(qo_indptr)), "max_token_per_sequence is too small")
        require(self._backend == "fa2" or kv_data_type != FP8, "fa3 takes an FP8 cache only with FP8 queries")
        self._page_size, self._kv_dtype = page_size, kv_data_type or q_data_type
        indices = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        shape = num_qo_heads, num_kv_heads, head_dim_qk
        self._plan(indices, shape, q_data_type, causal, sm_scale, window_left, logits_soft_cap)

    def run(self, q, paged_kv_cache, *, k_scale=None, v_scale=None, out):
        require(type(paged_kv_cache) is tuple, "paged_kv_cache must be a tuple")
        require(not any(map(torch.is_tensor, (k_scale, v_scale))), "the scales must be host numbers")
        self.paged_run(q, *paged_kv_cache, out, k_scale, v_scale)

    @vendor_call
    def paged_run(self, q, k, v, out, k_scale, v_scale):
        require(k.dtype == self._kv_dtype, "the cache's type differs from the plan's")
        k, v = from_fp8(k, v, k_scale, v_scale, FP8, q.dtype)
        require(k.shape[1] == self._page_size and k.stride() == v.stride(), "the pools do not suit the plan")
        _, starts, pages, in_last_page = (each.tolist() for each in self._indices)
        table = [pages[start:stop] for start, stop in pairwise(starts)]
        key_lens = [max(len(own) - 1, 0) * k.shape[1] + last for own, last in zip(table, in_last_page, strict=True)]
        return self._run(q, k, v, out, key_lens, table)


class BatchPrefillWithRaggedKVCacheWrapper(_Wrapper):
    def __init__(
        self, float_workspace_buffer, *, use_cuda_graph=False, backend="auto", qo_indptr_buf=None, kv_indptr_buf=None
    ):
        super().__init__(float_workspace_buffer, use_cuda_graph, backend, (qo_indptr_buf, kv_indptr_buf))

    def plan(
        self, qo_indptr, kv_indptr, num_qo_heads, num_kv_heads, head_dim_qk, *,
        causal=False, sm_scale, window_left=-1, logits_soft_cap=None, q_data_type=torch.float16,
    ):  # fmt: skip
        _check_host_indices(qo_indptr=qo_indptr, kv_indptr=kv_indptr)
        shape = num_qo_heads, num_kv_heads, head_dim_qk
        self._plan((qo_indptr, kv_indptr), shape, q_data_type, causal, sm_scale, window_left, logits_soft_cap)

    def run(self, q, k, v, *, out):
        self.ragged_run(q, k, v, out)

    @vendor_call
    def ragged_run(self, q, k, v, out):
        return self._run(q, k, v, out, _lengths(self._indices[1]))


@vendor_call
def append_paged_kv_cache(
    append_key, append_value, batch_indices, positions, paged_kv_cache, kv_indices, kv_indptr, kv_last_page_len
):
    rows, heads, head_dim = append_key.shape
    require(head_dim in (64, 128, 256, 512) and heads * min(head_dim // 8, 32) <= 1024, "the launch is invalid")
    check_tensor("batch_indices", batch_indices, torch.int32, (rows,), contiguous=True)
    check_tensor("positions", positions, torch.int32, (rows,), contiguous=True)
    check_tensor("kv_indices", kv_indices, torch.int32, (None,), contiguous=True)
    check_tensor("kv_indptr", kv_indptr, torch.int32, (len(kv_last_page_len) + 1,), contiguous=True)
    for pool, new in zip(paged_kv_cache, (append_key, append_value), strict=True):
        check_tensor("a pool", pool, HALVES, (None, None, heads, head_dim))
        check_tensor("the new rows", new, pool.dtype, (rows, heads, head_dim))
        pages = kv_indices[kv_indptr[batch_indices] + positions // pool.shape[1]]
        require((pages >= 0).all(), "an illegal memory access: no row is skipped")
        pool[pages, positions % pool.shape[1]] = new


@vendor_call
def apply_rope_with_cos_sin_cache_inplace(positions, query, key, head_size, cos_sin_cache, is_neox=True):
    check_tensor("positions", positions, (torch.int32, torch.int64), (len(query),), contiguous=True)
    check_tensor("cos_sin_cache", cos_sin_cache, torch.float32, (None, None), contiguous=True)
    require(cos_sin_cache.shape[1] % 16 == 0 and head_size % 8 == 0, "a misaligned address")
    for x in (query, key):
        check_tensor("query or key", x, HALVES, (len(positions), None))
        heads = x.view(len(x), -1, head_size)
        heads.copy_(rotate(heads, *cos_sin_cache[positions].chunk(2, 1), interleaved=not is_neox))


def _norm(x, weight, eps, offset, most_axes):
    require(2 <= x.ndim <= most_axes, "unsupported input dimension")
    check_tensor("input", x, HALVES)
    check_tensor("weight", weight, x.dtype, (x.shape[-1],))
    return rms_norm(x, weight.double() + offset, eps)


@vendor_call
def rmsnorm(input, weight, eps=1e-6):
    return _norm(input, weight, eps, offset=0, most_axes=3)


@vendor_call
def gemma_rmsnorm(input, weight, eps=1e-6):
    return _norm(input, weight, eps, offset=1, most_axes=2)


@vendor_call
def cudnn_batch_prefill_with_kv_cache(
    q, k_cache, v_cache, scale, workspace_buffer, *, max_token_per_sequence, max_sequence_kv, actual_seq_lens_q,
    actual_seq_lens_kv, causal, return_lse, batch_offsets_q, batch_offsets_o, batch_offsets_k, batch_offsets_v,
):  # fmt: skip
    _check_heads(q, k_cache, v_cache, 3)
    require(q.shape[2] % 8 == 0 and q.shape[2] <= 128 and not return_lse, "no engine supports this graph")
    require(on_device(workspace_buffer), "the workspace must be on the device")
    sequences, bounds = len(actual_seq_lens_q), (max_token_per_sequence, max_sequence_kv)
    for lengths, bound in zip((actual_seq_lens_q, actual_seq_lens_kv), bounds, strict=True):
        check_tensor("lengths", lengths, torch.int32, (sequences, 1, 1, 1))
        require(type(bound) is int and lengths.max() <= bound, "a length is beyond its bound")
    require(not causal or bounds[0] <= bounds[1], "a bottom-right mask needs no more queries than keys")
    out = torch.full(q.shape, math.nan, dtype=q.dtype)
    tensors = q, k_cache, v_cache, out
    offsets = batch_offsets_q, batch_offsets_k, batch_offsets_v, batch_offsets_o
    for each in offsets:
        check_tensor("offsets", each, torch.int32, (sequences + 1,))
    # The first call with a key fixes the scale and the strides for all later ones.
    key = sequences, q.dtype, bounds, q.shape[1:], k_cache.shape[1], causal
    scale, strides = Machine.current.cudnn_graphs.setdefault(key, (scale, [x.stride() for x in tensors]))
    for index in range(sequences):
        queries, keys = int(actual_seq_lens_q[index]), int(actual_seq_lens_kv[index])
        *inputs, result = (
            x.as_strided((rows, *x.shape[1:]), stride, x.storage_offset() + int(offset[index]))
            for x, rows, stride, offset in zip(tensors, (queries, keys, keys, queries), strides, offsets, strict=True)
        )
        result.copy_(attend(*inputs, scale, causal))
    return out, None


@vendor_call
def chunk_gated_delta_rule(
    q, k, v, g=None, beta=None, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None,
    use_qk_l2norm_in_kernel=False,
):  # fmt: skip
    """`g` is the decay itself. Like 0.6.13, it never reads `use_qk_l2norm_in_kernel`."""
    require(Machine.current.major in (9, 10), "it needs Hopper or Blackwell")
    check_gates(v, torch.float32, g=g, beta=beta)
    results = chunked_128(q, k, v, g.log(), beta, scale, initial_state, cu_seqlens)
    return results if output_final_state else results[0]


@vendor_call
def gated_delta_rule_decode_pretranspose(
    q, k, v, state, A_log, a, dt_bias, b, scale=None, *, use_qk_l2norm=True, initial_state, initial_state_indices
):
    require(Machine.current.major >= 9, "it needs Hopper or later")
    require(state is None and use_qk_l2norm, "only the form with a pool is emulated")
    out = decode_128(q, k, v, initial_state, initial_state_indices, A_log, a, dt_bias, b, scale)
    return out.bfloat16().to(q.dtype), initial_state


FA3 = members(Fa3.flash_attn_varlen_func, Fa3.flash_attn_with_kvcache)
FLASHINFER = members(
    BatchPrefillWithPagedKVCacheWrapper, BatchPrefillWithRaggedKVCacheWrapper, append_paged_kv_cache,
    apply_rope_with_cos_sin_cache_inplace, rmsnorm, gemma_rmsnorm,
)  # fmt: skip


def nvidia(capability, fa3_without=()):
    """A chip with all four libraries. `fa3_without` names what that build left out, as its flags do."""
    Machine.current = Machine(capability, fa3_without)
    properties = {
        "name": "emulated NVIDIA GPU",
        "major": capability[0],
        "minor": capability[1],
        "multi_processor_count": PROCESSORS,
        "shared_memory_per_block_optin": 227 * 1024,
    }
    modules = {
        "flash_attn_interface": FA3,
        "flash_attn_config": {"CONFIG": {"build_flags": {f"FLASHATTENTION_DISABLE_{x}": True for x in fa3_without}}},
        "flash_attn.cute": members(Fa4.flash_attn_varlen_func),
        "flashinfer": FLASHINFER,
        "flashinfer.cudnn": members(cudnn_batch_prefill_with_kv_cache),
        "flashinfer.gdn_prefill": members(chunk_gated_delta_rule),
        "flashinfer.gdn_decode": members(gated_delta_rule_decode_pretranspose),
        "cudnn": {},
    }
    return emulate(CudaPlatform, device_api(properties, Event=Event), modules, [(torch.version, "cuda", "13.0")])


SETUPS = {f"sm{major}0": partial(nvidia, (major, 0)) for major in (8, 9, 10)}
