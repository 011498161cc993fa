"""Iluvatar's ixformer. Its releases differ, so what only some of them take is looked up in their signatures."""

from collections.abc import Callable, Iterator
from inspect import signature
from typing import Any, ClassVar

import torch
from ixformer.contrib.vllm_flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from ixformer.core import config
from ixformer.inference import functions
from torch import Tensor

from polyport.batch import RowKind
from polyport.kv_cache import KVCache
from polyport.ops import Attention, HeadNorm, PagedAttention, Rope, Step
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Limits, Ops
from polyport_backends.per_token import RmsNorm, SlotWrite, TableRope
from polyport_backends.varlen import HALF_TYPES, Lengths, VarlenAttention

_OPTIONS = ("causal", "window", "softcap", "sinks", "alibi_slopes", "sqrt_alibi")
_CACHE_LIMITS: Limits = {"dtype": HALF_TYPES, "layout": ("HND",), "page_size": (16,)}
_DECODE_HEAD_DIMS = (64, 96, 128, 160, 192, 256)


def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(signature(function).parameters)


class _Attention(VarlenAttention):
    limits = _CACHE_LIMITS | {"head_dim": (*_DECODE_HEAD_DIMS, 512)}
    parameters: ClassVar[frozenset[str]] = _parameters(flash_attn_varlen_func)
    sqrt_alibi_parameter: ClassVar[str] = "sqrt_alibi"

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        [op] = ops
        yield from super().objections(ops, platform)
        for wanted, parameter in ((op.sinks, "sinks"), (op.sqrt_alibi, cls.sqrt_alibi_parameter)):
            if wanted and parameter not in cls.parameters:
                yield f"this release of ixformer has no {parameter}"
        if op.alibi_slopes and (op.softcap or op.sinks or not op.causal):
            yield "ALiBi is unconfirmed with softcap, with sinks or without a causal mask"

    def scoring(self, step: Step) -> dict[str, Any]:
        common = {"softmax_scale": self.op.scale, "softcap": self.op.softcap or 0.0, "alibi_slopes": self.slopes}
        if self.op.sinks:
            common["sinks"] = step.tensor("sinks")
        if self.op.sqrt_alibi:
            common[self.sqrt_alibi_parameter] = True
        return common

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = q.new_empty(q.shape)
        flash_attn_varlen_func(
            q=q,
            k=k,
            v=v,
            out=out,
            cu_seqlens_q=lengths.batch.query_starts,
            cu_seqlens_k=lengths.key_starts,  # cumulative even with pages
            max_seqlen_q=lengths.longest_query,
            max_seqlen_k=lengths.longest_context,
            causal=self.op.causal,
            window_size=self.window,
            block_table=lengths.batch.page_table if step.cache else None,
            **self.scoring(step),
        )
        return out


class DenseAttention(_Attention):
    claims = (Claim(Attention, *_OPTIONS),)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        algorithm = getattr(config, "IXFORMER_UNPAD_ATTENTION_ALGO", "ixinfer")
        if algorithm != "ixinfer" and (ops[0].window or ops[0].softcap):
            yield f"ignores window and softcap with IXFORMER_UNPAD_ATTENTION_ALGO={algorithm}"


class CachedAttention(_Attention):
    """For prompts, and for decoding with heads too large for the decode kernel."""

    claims = (Claim(PagedAttention, *_OPTIONS, "layout", "page_size"),)
    needs_clean_pages = True  # that it masks the rest of a page is unconfirmed


class DecodeAttention(CachedAttention):
    kinds = RowKind.DECODE
    limits = _CACHE_LIMITS | {"head_dim": _DECODE_HEAD_DIMS}
    parameters = _parameters(flash_attn_with_kvcache)
    sqrt_alibi_parameter = "use_sqrt_alibi"

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, out, options = lengths.batch, q.new_empty(q.shape), self.scoring(step)
        if "cu_query_lens" in self.parameters:
            options |= {"cu_query_lens": batch.query_starts, "max_query_len": 1}
        flash_attn_with_kvcache(
            q=q[:, None],
            k_cache=k,
            v_cache=v,
            out=out[:, None],
            block_table=batch.page_table,
            cache_seqlens=batch.context_lens,
            max_context_len=lengths.longest_context,
            use_cuda_graph=batch.recording is not None,
            # It is always causal, which changes nothing for a sequence's last token.
            causal=True,
            window_size=(self.window[0], min(self.window[1], 0)),
            **options,
        )
        return out


class Rotate(TableRope):
    claims = (Claim(Rope, "interleaved", "scaling", "only"),)  # its table is documented as wide as a head

    def rotate(self, positions: Tensor, q: Tensor, k: Tensor) -> None:
        functions.vllm_rotary_embedding(positions, q, k, self.head_dim, *self.tables, self.pairs_halves)


class WriteCache(SlotWrite):
    limits = _CACHE_LIMITS

    def write(self, cache: KVCache, k: Tensor, v: Tensor, slots: Tensor) -> None:
        functions.reshape_and_cache_flash(k, v, *cache.contiguous_pools("HND"), slots, "auto", 1.0, 1.0)


class Normalise(RmsNorm):
    limits = RmsNorm.limits | {"dtype": HALF_TYPES}

    def normalise(self, x: Tensor, weight: Tensor) -> Tensor:
        out = torch.empty_like(x)
        functions.rms_norm(x, weight, self.ops[0].eps, out)
        return out


class NormaliseHeads(Normalise):
    claims = (Claim(HeadNorm),)


KERNELS = (DecodeAttention, CachedAttention, DenseAttention, Rotate, WriteCache, Normalise, NormaliseHeads)
