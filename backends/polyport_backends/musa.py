"""Moore Threads' mate. It has attention, but no cache write, rope or norm that stands alone."""

from collections.abc import Iterator

import torch
from mate import flash_attn_varlen_func
from torch import Tensor

from polyport.ops import Attention, PagedAttention, Step
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Limits, Ops
from polyport_backends.varlen import HALF_TYPES, Lengths, VarlenAttention

_OPTIONS = ("causal", "window", "softcap", "sinks")
_LIMITS: Limits = {"dtype": HALF_TYPES, "head_dim": range(8, 513, 8)}


class DenseAttention(VarlenAttention):
    claims = (Claim(Attention, *_OPTIONS),)
    limits = _LIMITS

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        [op] = ops
        yield from super().objections(ops, platform)
        if op.sinks and (op.dtype != torch.bfloat16 or not op.window):
            yield "takes sinks only in bfloat16 and with a window"

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, paged = lengths.batch, isinstance(self.op, PagedAttention)
        return flash_attn_varlen_func(
            q,
            k,
            v,
            cu_seqlens_q=batch.query_starts,
            cu_seqlens_k=None if paged else lengths.key_starts,
            max_seqlen_q=lengths.longest_query,
            max_seqlen_k=lengths.longest_context,
            seqused_k=batch.context_lens if paged else None,
            page_table=batch.page_table if paged else None,
            softmax_scale=self.op.scale,
            causal=self.op.causal,
            window_size=self.window,
            learnable_sink=step.tensor("sinks"),
            softcap=self.op.softcap or 0.0,
        )


class CachedAttention(DenseAttention):
    claims = (Claim(PagedAttention, *_OPTIONS, "page_size"),)
    needs_clean_pages = True  # that it masks the rest of a page is unconfirmed


KERNELS = (CachedAttention, DenseAttention)
