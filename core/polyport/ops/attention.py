"""Attention over a ragged batch, with and without a cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.errors import OptionError
from polyport.ops.base import Op, Step, Tensors
from polyport.ops.cache import CacheOp
from polyport.ops.stack import HeadsOp
from polyport.quantization import FP8
from polyport.weights import Shape

_QUERIES_AT_ONCE = 128


@dataclass(frozen=True, kw_only=True)
class AttentionOp(HeadsOp):
    """q, k, v -> [rows, heads * head_dim]. Query head h reads KV head h // (heads / kv_heads).

    A sequence's queries are its last positions. Query i scores key j as `scale * q.k`, then
    `softcap * tanh(score / softcap)`, then less `slope * |i - j|`, or `slope * sqrt(|i - j|)`.
    """

    name = "attention"
    outputs = 1
    per_sequence = True
    reference_waits = True

    scale: float
    causal: bool = True
    window: tuple[int, int] | None = None
    """(left, right): query i sees keys i - left to i + right."""
    softcap: float | None = None
    sinks: bool = False
    """The weight `sinks` is one more logit per head in the softmax, with no value."""
    alibi_slopes: tuple[float, ...] | None = None
    sqrt_alibi: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window and min(self.window) < 0:
            raise OptionError(f"a window reaches 0 keys or more each way, not {self.window}")
        if self.alibi_slopes is not None and len(self.alibi_slopes) != self.heads:
            raise OptionError(f"{self.heads} heads need as many ALiBi slopes, not {len(self.alibi_slopes)}")

    @property
    def reach(self) -> tuple[int, int]:
        """How far back and ahead a query sees, with the window and causality combined. It fits in 32 bits."""
        left, right = (min(side, 2**30) for side in self.window or (2**30, 2**30))
        return left, 0 if self.causal else right

    def slopes(self, device: torch.device) -> Tensor | None:
        return torch.tensor(self.alibi_slopes, dtype=torch.float32, device=device) if self.alibi_slopes else None

    def weight_shapes(self) -> dict[str, Shape]:
        return {"sinks": (self.heads,)} if self.sinks else {}

    def _attend(self, step: Step, q: Tensor, k: Tensor, v: Tensor, out: Tensor, mask: Tensor | None = None) -> None:
        """One sequence, a few queries at a time so that memory stays linear in its length."""
        k, v = (x.float().repeat_interleave(self.heads // self.kv_heads, 1) for x in (k, v))
        key_at = torch.arange(len(k), device=k.device)
        left, right = self.reach
        for queries, query_at, result in zip(
            *(x.split(_QUERIES_AT_ONCE) for x in (q, key_at[len(k) - len(q) :], out)), strict=True
        ):
            scores = torch.einsum("ihd,jhd->hij", queries.float(), k) * self.scale
            distance = query_at[:, None] - key_at
            if self.softcap:
                scores = self.softcap * torch.tanh(scores / self.softcap)
            if self.alibi_slopes:
                slopes = torch.tensor(self.alibi_slopes, device=k.device)[:, None, None]
                scores = scores - slopes * (distance.abs().sqrt() if self.sqrt_alibi else distance.abs())
            scores = scores.masked_fill((distance > left) | (distance < -right), -torch.inf)
            if mask is not None:
                scores = scores.masked_fill(~mask[query_at - (len(k) - len(q)), : len(k)], -torch.inf)
            if self.sinks:
                sinks = step.weights["sinks"].data.float()[:, None, None]
                scores = torch.cat([scores, sinks.expand(-1, len(queries), 1)], -1)
            weights = scores.softmax(-1)[..., : len(k)]
            if mask is not None:
                weights = weights.masked_fill(scores.amax(-1, keepdim=True) == -torch.inf, 0)
            result.copy_(torch.einsum("hij,jhd->ihd", weights, v))

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        plain = cls(dtype=dtype, heads=4, kv_heads=2, head_dim=128, scale=128**-0.5)
        slopes = (0.5, 0.25, 0.0625, 0.01)
        yield plain
        for heads, kv_heads, head_dim in ((9, 3, 64), (2, 2, 72), (5, 1, 80), (2, 1, 96), (4, 1, 32), (2, 1, 256)):
            yield replace(plain, heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=head_dim**-0.5)
        yield replace(plain, heads=18, kv_heads=1, scale=0.2)
        yield replace(plain, window=(3, 0))
        yield replace(plain, window=(40, 0), sinks=True)
        yield replace(plain, softcap=1.5, scale=0.25)
        yield replace(plain, alibi_slopes=slopes)
        yield replace(plain, alibi_slopes=slopes, sqrt_alibi=True, softcap=2.0, sinks=True, window=(70, 0))
        yield replace(plain, sinks=True)
        yield replace(plain, causal=False)
        yield replace(plain, causal=False, window=(2, 1))
        yield replace(plain, causal=False, window=(2, 1), alibi_slopes=slopes)


@dataclass(frozen=True, kw_only=True)
class Attention(AttentionOp):
    """Cache-less: k and v hold each sequence's whole context, laid end to end."""

    masked: bool = False
    """Below q lies a bool [rows, longest context]: which keys of its own sequence each query may see.

    A query that sees none gives zeros.
    """

    @property
    def inputs(self) -> int:  # type: ignore[override]
        return 3 + self.masked

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        *masks, q, k, v = tensors
        out = q.new_zeros(q.shape)
        start = 0
        for rows, context in batch.spans():
            if context:
                keys = slice(start, start + context)
                self._attend(step, q[rows], k[keys], v[keys], out[rows], *(mask[rows] for mask in masks))
            start += context
        return (out.flatten(1),)

    def input_rows(self, batch: Batch, first: int, stop: int) -> tuple[slice, ...]:
        keys = slice(batch.host_context_lens[:first].sum(), batch.host_context_lens[:stop].sum())
        return *super().input_rows(batch, first, stop)[:-2], keys, keys

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        keys = int(batch.host_context_lens.sum())
        q, k, v = self._split(self._random((max(keys, batch.rows), self.packed_width), generator))
        masks = [self._random((batch.rows, int(batch.host_context_lens.max())), generator) > 0] if self.masked else []
        return *masks, q[: batch.rows], k[:keys], v[:keys]

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield from super().cases(dtype)
        masked = cls(dtype=dtype, heads=4, kv_heads=2, head_dim=64, scale=0.125, causal=False, masked=True)
        yield masked
        yield replace(masked, window=(2, 1))
        yield replace(masked, causal=True)


@dataclass(frozen=True, kw_only=True)
class PagedAttention(AttentionOp, CacheOp):
    """Reads the cache, which already holds this step's k and v: for every sequence, since they may share pages."""

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        q = tensors[0]
        out = q.new_zeros(q.shape)
        for pages, (rows, context) in zip(batch.page_table, batch.spans(), strict=True):
            if context:
                self._attend(step, q[rows], *step.cache.read(pages, context), out[rows])
        return (out.flatten(1),)

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        formats = (("NHD", 16), ("HND", 16), ("HND", 64), ("NHD", 128))
        for index, case in enumerate(super().cases(dtype)):
            layout, page_size = formats[index % len(formats)]
            yield replace(case, layout=layout, page_size=page_size)  # type: ignore[call-arg]
        narrow = cls(dtype=dtype, heads=4, kv_heads=2, head_dim=128, scale=128**-0.5, cache_dtype=FP8)
        yield narrow
        yield replace(narrow, heads=6, head_dim=64, window=(40, 0), softcap=2.0, sinks=True, layout="HND")
