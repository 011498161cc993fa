"""Where heads live: tiles of q, k and v, and their places in the paged cache."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from polyport.kv_cache import KVCache
from polyport.ops import CacheOp, HeadsOp
from polyport.platform import Platform
from polyport.quantization import FP8
from polyport.registry.kernel import Limits
from polyport_backends.triton.eight_bits import as_argument
from polyport_backends.triton.launch import power_of_two

CACHE_FIELDS = ("layout", "page_size", "cache_dtype")
CACHE_LIMITS: Limits = {"cache_dtype": (None, FP8)}


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    group: int
    dim: int
    tile_dim: int
    page_size: int
    token_stride: int
    head_stride: int
    """The last three describe the cache."""

    @classmethod
    def of(cls, op: HeadsOp) -> "Heads":
        """For a write to several layers' caches, those of one layer."""
        layers = getattr(op, "layers", 1)
        heads, kv_heads = op.heads // layers, op.kv_heads // layers
        page_size, by_head = (op.page_size, op.layout == "HND") if isinstance(op, CacheOp) else (0, False)
        strides = (op.head_dim, page_size * op.head_dim) if by_head else (kv_heads * op.head_dim, op.head_dim)
        return cls(heads, kv_heads, heads // kv_heads, op.head_dim, power_of_two(op.head_dim, 16), page_size, *strides)


@dataclass(frozen=True)
class Strides:
    q_row: int
    q_head: int
    k_row: int
    k_head: int
    v_row: int
    v_head: int

    @classmethod
    def of(cls, q: Tensor, k: Tensor, v: Tensor) -> "Strides":
        return cls(*q.stride()[:2], *k.stride()[:2], *v.stride()[:2])


def cache_arguments(cache: KVCache, platform: Platform) -> tuple[Tensor, Tensor, Tensor | None]:
    return as_argument(cache.keys, platform), as_argument(cache.values, platform), cache.scales


@triton.jit
def for_keys(q: tl.tensor, SCALES: tl.tensor) -> tl.tensor:
    """An FP8 cache is widened to the type of the queries, and float16 is the quickest."""
    if SCALES is not None:
        q = (q.to(tl.float32) * tl.load(SCALES)).to(tl.float32 if q.dtype == tl.float32 else tl.float16)
    return q


@triton.jit
def of_values(sums: tl.tensor, total: tl.tensor, SCALES: tl.tensor) -> tl.tensor:
    return sums * ((1.0 if SCALES is None else tl.load(SCALES + 1)) / total)[:, None]


@triton.jit
def cache_offset(page: tl.tensor, token: tl.tensor, head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """64-bit, since a pool can pass 2^31 elements."""
    within = token % H.page_size * H.token_stride + head * H.head_stride
    return page.to(tl.int64) * (H.page_size * H.kv_heads * H.dim) + within


@triton.jit
def load_heads(starts: tl.tensor, valid: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """[len(starts), tile_dim], with zeros outside. `valid` may be None."""
    channels = tl.arange(0, H.tile_dim)[None, :]
    if valid is not None:
        tile = tl.load(starts[:, None] + channels, valid[:, None] & (channels < H.dim), 0.0)
    elif H.dim < H.tile_dim:
        tile = tl.load(starts[:, None] + channels, channels < H.dim, 0.0)
    else:
        tile = tl.load(starts[:, None] + channels)
    return tile


@triton.jit
def store_heads(starts: tl.tensor, tile: tl.tensor, valid: tl.tensor, H: tl.constexpr) -> None:
    channels = tl.arange(0, H.tile_dim)[None, :]
    tl.store(starts[:, None] + channels, tile, valid[:, None] & (channels < H.dim))
