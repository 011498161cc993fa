"""Moore Threads' mate. It has attention and the delta rule, but no cache write, rope or norm that stands alone."""

from collections.abc import Iterator

import torch
from mate import flash_attn_varlen_func
from torch import Tensor

from polyport.ops import Attention, PagedAttention, Step
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Limits, Ops
from polyport_backends.delta_rule import ONLY_128, ChunkedDeltaRule, InPlaceDeltaRule, packed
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


class PromptDeltaRule(ChunkedDeltaRule):
    operator_name = "mate.gdn_prefill:chunk_gated_delta_rule"
    limits = ONLY_128

    def advance(self, lengths: Tensor, step: Step, ba: Tensor, qkv: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        (q, k, v), (g, beta) = self.op.split(qkv), self.op.gates(step, ba)
        return self.operator(
            *packed(q, k), v,  # it normalises these two in place
            g=g, beta=beta, scale=self.scale, initial_state=states, output_final_state=True, cu_seqlens=lengths,
            use_qk_l2norm_in_kernel=True, is_log_space=True,
        )  # fmt: skip


class DecodeDeltaRule(InPlaceDeltaRule):
    """Its form for drafts wants as many rows of every sequence, so those go elsewhere."""

    operator_name = "mate.gdn_decode:gated_delta_rule_decode"
    limits = ONLY_128

    def update(self, step: Step, ba: Tensor, qkv: Tensor, *indices: Tensor) -> Tensor:
        pool = {"state": step.state.data, "state_layout": "VK", "state_indices": indices[0]}
        return self.operator(**self.single_rows(step, ba, qkv), **pool, scale=self.scale, use_qk_l2norm=True)[0]


KERNELS = (CachedAttention, DenseAttention, DecodeDeltaRule, PromptDeltaRule)
