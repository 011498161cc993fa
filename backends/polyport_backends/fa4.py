"""FlashAttention 4, for Hopper and data-centre Blackwell. It compiles each variant on first use, in a few seconds."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from flash_attn.cute import flash_attn_varlen_func
from torch import Tensor

from polyport.batch import RowKind
from polyport.ops import Attention, PagedAttention, Step
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, unless_in
from polyport_backends.nvidia import FlashAttention, capability, unless_chip_in
from polyport_backends.varlen import Lengths

_SCORING = ("causal", "window", "softcap", "sinks")
_HOPPER = 9


class _Fa4(FlashAttention):
    head_dim_step = 8

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        [op], step = ops, cls.head_dim_step
        yield from super().objections(ops, platform)
        yield from unless_chip_in(platform, range(10, 11) if getattr(op, "cache_dtype", None) else range(_HOPPER, 12))
        if op.head_dim != 256:
            widest = 256 if capability(platform)[0] == _HOPPER else 128
            yield from unless_in(op, "head_dim", range(step, widest + 1, step))

    def call(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor, **rest: Any) -> Tensor:
        out, _ = flash_attn_varlen_func(
            q, k, v,
            cu_seqlens_q=lengths.batch.query_starts,
            max_seqlen_q=lengths.longest_query,
            causal=self.op.causal,
            window_size=self.window if self.op.window else (None, None),
            learnable_sink=step.tensor("sinks"),
            softcap=self.op.softcap or 0.0,
            **rest,
        )  # fmt: skip
        return out


class DenseFa4(_Fa4):
    claims = (Claim(Attention, *_SCORING),)

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        longest = len(k) if lengths.batch.recording else lengths.longest_context
        keys = {"cu_seqlens_k": lengths.key_starts, "max_seqlen_k": longest}
        return self.call(lengths, step, q, k, v, softmax_scale=self.op.scale, **keys)


class PagedFa4(_Fa4):
    claims = (Claim(PagedAttention, *_SCORING, "layout", "page_size", "cache_dtype"),)
    needs_clean_pages = True
    head_dim_step = 16

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch = lengths.batch
        may_split = batch.kind == RowKind.DECODE and capability(self.platform)[0] > _HOPPER
        # Without `max_seqlen_k`, a step and its recording pick the same variant, so nothing compiles in a capture.
        return self.over_pages(
            partial(self.call, lengths, step), step, q,
            seqused_k=batch.context_lens,
            page_table=batch.page_table,
            num_splits=0 if may_split else 1,
        )  # fmt: skip


KERNELS = (PagedFa4, DenseFa4)
