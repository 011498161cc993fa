"""What vendors' stand-ins share. It is a second statement of the maths, independent of Polyport's."""

import math

import torch

from support.emulation import on_device

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def members(*functions):
    """Those of a module."""
    return {function.__name__: function for function in functions}


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def check_tensor(name, tensor, dtypes, shape=None, device=True, contiguous=False):
    """`shape` may hold None for any size. The last axis must always be dense."""
    require(isinstance(tensor, torch.Tensor), f"{name} must be a tensor")
    require(on_device(tensor) == device, f"{name} must be on the {'device' if device else 'host'}")
    require(tensor.dtype in (dtypes if isinstance(dtypes, tuple) else (dtypes,)), f"{name} has dtype {tensor.dtype}")
    if shape is not None:
        fits = tensor.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape, tensor.shape, strict=True))
        require(fits, f"{name} has shape {tuple(tensor.shape)}, not {shape}")
    dense = tensor.is_contiguous() or (not contiguous and tensor.stride(-1) == 1)
    require(dense, f"{name} must be contiguous{'' if contiguous else ' in its last axis'}")


def scale_of(name, tensor):
    """It is read through a bare pointer."""
    check_tensor(name, tensor.view(-1), torch.float32, (1,))
    return tensor.item()


def from_fp8(k, v, k_scale, v_scale, fp8, dtype):
    """The pools of a kernel that takes 16-bit queries. Scales are host numbers or tensors, and go only with FP8."""
    require((k_scale is None) == (v_scale is None) == (k.itemsize > 1), "an FP8 cache needs both its scales")
    if k_scale is None:
        return k, v
    require(k.dtype == v.dtype == fp8, f"this chip's 8-bit type is {fp8}")
    scales = (each if isinstance(each, float) else scale_of("a scale", each) for each in (k_scale, v_scale))
    return [_widened(pool, scale, dtype) for pool, scale in zip((k, v), scales, strict=True)]


def _widened(pool, scale, dtype):
    values = (pool.float() * scale).to(dtype)
    values.untyped_storage().emulated_device = on_device(pool)
    return values


def gather_pages(pool, pages, length, leaky=False):
    """[length, heads, channels] from an NHD pool. If `leaky`, NaN in the rest of the last page reaches the result."""
    used = pool[torch.as_tensor(pages[: math.ceil(length / pool.shape[1])]).long()].flatten(0, 1)
    return used[:length] + 0 * used[length:].sum(0) if leaky else used[:length]


def attend(q, k, v, scale, causal=False, window=(-1, -1), softcap=0.0, slopes=None, sinks=None, sqrt_alibi=False):
    """One sequence, [tokens, heads, channels], in float64. Masks align bottom-right, and a negative bound is none."""
    out = torch.zeros(q.shape, dtype=torch.float64)
    if not len(k):
        return out.to(q.dtype)
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))[None, :]
    left, right = window[0], 0 if causal else window[1]
    visible = ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))
    for head in range(q.shape[1]):
        shared = head * k.shape[1] // q.shape[1]
        scores = q[:, head].double() @ k[:, shared].double().T * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        if slopes is not None:
            scores -= float(slopes[head]) * behind.abs().double() ** (0.5 if sqrt_alibi else 1)
        scores = torch.where(visible, scores, -math.inf)
        total = torch.logsumexp(scores, 1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks[head].double())
        out[:, head] = torch.exp(scores - total) @ v[:, shared].double()
    return out.to(q.dtype)


def attend_varlen(q, k, v, query_starts, key_lens, page_table=None, leaky=False, **options):
    """A ragged batch. With a page table, `k` and `v` are NHD pools. Otherwise they hold the keys end to end."""
    out, first_key = torch.full(q.shape, math.nan, dtype=q.dtype), 0
    for index, length in enumerate(key_lens):
        rows = slice(query_starts[index], query_starts[index + 1])
        if page_table is None:
            own = [x[first_key : first_key + length] for x in (k, v)]
        else:
            own = [gather_pages(x, page_table[index], length, leaky) for x in (k, v)]
        out[rows] = attend(q[rows], *own, **options)
        first_key += length
    return out


def rotate(x, cos, sin, interleaved):
    """`x` is [tokens, heads, channels], and cos and sin are [tokens, pairs]. Further channels pass through."""
    pairs = cos.shape[1]
    part = x[..., : 2 * pairs].double()
    a, b = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.complex(a, b) * torch.complex(cos.double(), sin.double())[:, None, :]
    joined = torch.view_as_real(turned).flatten(-2) if interleaved else torch.cat([turned.real, turned.imag], -1)
    return torch.cat([joined.to(x.dtype), x[..., 2 * pairs :]], -1)


def rms_norm(x, weight, eps):
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], weight.double(), eps).to(x.dtype)
