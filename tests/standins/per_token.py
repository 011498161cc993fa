"""The contracts that several vendors took over from vLLM and FlashAttention, and that their stand-ins share."""

from functools import partial

import torch

from standins.common import FLOATS, HALVES, attend_varlen, check_tensor, require, rms_norm, rotate, scale_of
from support.emulation import vendor_call


def rope_in_place(positions, query, key, head_size, cos, sin, is_neox):
    check_tensor("positions", positions, torch.int64, (None,), contiguous=True)
    check_tensor("the rope table", cos, query.dtype, (None, None))
    require(0 <= positions.min() <= positions.max() < len(cos), "a position is outside the table")
    for name, x in (("query", query), ("key", key)):
        check_tensor(name, x, FLOATS, (len(positions), None))
        heads = x.unflatten(1, (-1, head_size))
        heads.copy_(rotate(heads, cos[positions], sin[positions], interleaved=not is_neox))


def write_slots(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, layout="NHD", to_fp8=None):
    """`to_fp8` converts the keys and the values, in a library that can."""
    require(kv_cache_dtype == "auto" or (kv_cache_dtype == "fp8" and to_fp8), "unsupported type of cache")
    check_tensor("slot_mapping", slot_mapping, torch.int64, (None,), contiguous=True)
    kept = slot_mapping >= 0
    stored = (key, value) if kv_cache_dtype == "auto" else to_fp8()
    for rows, own, pool in zip((key, value), stored, (key_cache, value_cache), strict=True):
        check_tensor("the cache", pool, own.dtype, (None,) * 4, contiguous=True)
        pool = pool.transpose(1, 2) if layout == "HND" else pool
        check_tensor("key or value", rows, FLOATS, (len(slot_mapping), *pool.shape[2:]))
        require(rows.stride(1) == rows.shape[2], "heads must be adjacent")
        pool[slot_mapping[kept] // pool.shape[1], slot_mapping[kept] % pool.shape[1]] = own[kept]


def slot_writer(fp8, clamps):
    """vLLM's `reshape_and_cache_flash`. Unless it `clamps`, whatever rounds past the type's range becomes NaN."""

    def convert(x, scale):
        x, largest = x.float() / scale, torch.finfo(fp8).max
        return x.where(clamps | ~(x.abs() > 1.03 * largest), torch.nan).clamp(-largest, largest).to(fp8)

    @vendor_call
    def reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale):
        scales = scale_of("k_scale", k_scale), scale_of("v_scale", v_scale)
        to_fp8 = partial(map, convert, (key, value), scales)
        write_slots(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, to_fp8=to_fp8)

    return reshape_and_cache_flash


def checked_rms_norm(x, weight, eps, dtypes=FLOATS, offset=0):
    check_tensor("input", x, dtypes, (None, None), contiguous=True)
    check_tensor("weight", weight, x.dtype, x.shape[1:], contiguous=True)
    return rms_norm(x, weight.double() + offset, eps)


def store(out, result):
    check_tensor("out", out, result.dtype, result.shape, contiguous=True)
    return out.copy_(result)


def lengths_of(name, tensor, cumulative):
    check_tensor(name, tensor, torch.int32, (None,), contiguous=True)
    require(not cumulative or tensor[0] == 0, f"{name} must start at 0")
    return (tensor.diff() if cumulative else tensor).tolist()


def checked_attention(q, k, v, cu_seqlens_q, key_lens, longest, table=None, slopes=None, **options):
    """Pools are NHD. No vendor here is known to mask the rest of a page, so it leaks."""
    query_lens = lengths_of("cu_seqlens_q", cu_seqlens_q, cumulative=True)
    check_tensor("q", q, HALVES, (sum(query_lens), None, None))
    require(q.shape[2] % 8 == 0, "the head size must be a multiple of 8")
    require(len(key_lens) == len(query_lens), "queries and keys differ in their count of sequences")
    require(all(type(each) is int for each in longest), "the longest lengths must be host integers")
    require(max(query_lens) <= longest[0] and max(key_lens) <= longest[1], "a sequence is longer than declared")
    for x in (k, v):
        check_tensor("k or v", x, q.dtype, (*((sum(key_lens),) if table is None else (None, None)), None, q.shape[2]))
    if table is not None:
        check_tensor("the page table", table, torch.int32, (len(key_lens), None))
    if slopes is not None:
        check_tensor("alibi_slopes", slopes, torch.float32, q.shape[1:2])
    if options.get("sinks") is not None:
        check_tensor("sinks", options["sinks"], q.dtype, q.shape[1:2])
    return attend_varlen(q, k, v, cu_seqlens_q.tolist(), key_lens, table, leaky=True, slopes=slopes, **options)
