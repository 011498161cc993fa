"""AMD's aiter. Paged attention uses its unified kernel, since its varlen call is reported to fault with pages."""

from collections.abc import Iterator

import aiter
import numpy as np
import torch
from aiter.jit.core import ENABLE_CK
from aiter.ops.triton.attention.unified_attention import unified_attention
from torch import Tensor

from polyport.batch import MOST_VERIFY_ROWS, Batch, RowKind
from polyport.kv_cache import KVCache
from polyport.ops import Add, Attention, CacheWrite, HeadNorm, Keep, Norm, PagedAttention, Step, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Limits, Ops, Steps
from polyport.registry.rules import ALL_ROWS
from polyport_backends.delta_rule import DELTA_LIMITS, ChunkedDeltaRule, InPlaceDeltaRule, gate_weights, packed
from polyport_backends.per_token import PerToken, RmsNorm, SlotWrite, TableRope
from polyport_backends.varlen import HALF_TYPES, Lengths, VarlenAttention

_ATTENTION_LIMITS: Limits = {"dtype": HALF_TYPES, "head_dim": range(8, 257, 8)}


class UnifiedAttention(VarlenAttention):
    claims = (Claim(PagedAttention, "window", "softcap", "sinks", "alibi_slopes", "page_size", "cache_dtype"),)
    limits = _ATTENTION_LIMITS
    needs_clean_pages = True  # it loads a whole page, unmasked, when a tile is a page

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        if ops[0].sinks and ops[0].alibi_slopes:
            yield "shifts each row's ALiBi bias by a constant, which a sink does not cancel"

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, scales = q.new_empty(q.shape), step.cache.scales
        k_scale, v_scale = (None, None) if scales is None else scales.chunk(2)
        unified_attention(
            q=q,
            k=k,
            v=v,
            out=out,
            cu_seqlens_q=lengths.batch.query_starts,
            max_seqlen_q=lengths.longest_query,
            seqused_k=lengths.batch.context_lens,
            max_seqlen_k=lengths.longest_context,
            softmax_scale=self.op.scale,
            causal=True,
            window_size=self.window,
            block_table=lengths.batch.page_table,
            softcap=self.op.softcap or 0.0,
            q_descale=None,
            k_descale=k_scale,
            v_descale=v_scale,
            alibi_slopes=self.slopes,
            sinks=step.tensor("sinks"),
        )
        return out


class DenseAttention(VarlenAttention):
    claims = (Claim(Attention, "causal", "window", "softcap", "sinks", "alibi_slopes"),)
    limits = _ATTENTION_LIMITS
    # It is reported wrong for one query on gfx942, and right from eight.
    kinds = RowKind.PROMPT | RowKind.VERIFY
    rows = range(8, ALL_ROWS.stop)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        [op] = ops
        yield from super().objections(ops, platform)
        if op.sinks and op.dtype == torch.bfloat16 and op.head_dim == 128:
            yield "may choose an assembly kernel that ignores sinks"
        if not ENABLE_CK and (op.softcap or op.window):
            yield "ignores softcap and refuses windows when aiter is built without Composable Kernel"

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return aiter.flash_attn_varlen_func(
            q,
            k,
            v,
            cu_seqlens_q=lengths.batch.query_starts,
            cu_seqlens_k=lengths.key_starts,
            max_seqlen_q=lengths.longest_query,
            max_seqlen_k=lengths.longest_context,
            softmax_scale=self.op.scale,
            logits_soft_cap=self.op.softcap or 0.0,
            causal=self.op.causal,
            window_size=(*self.window, 0),  # the third entry counts leading tokens that stay visible
            alibi_slopes=self.slopes,
            sink_ptr=step.tensor("sinks"),
        )


class Rotate(TableRope):
    def arrange(self, cos: Tensor, sin: Tensor) -> Tensors:
        return cos, sin

    def rotate(self, positions: Tensor, q: Tensor, k: Tensor) -> None:
        cos, sin = self.tables
        aiter.rotary_embedding_fwd(positions, q, k, self.head_dim, cos, sin, self.pairs_halves, is_nope_first=False)


class WriteCache(SlotWrite):
    claims = (Claim(CacheWrite, "page_size", "cache_dtype"),)

    def write(self, cache: KVCache, k: Tensor, v: Tensor, slots: Tensor) -> None:
        if cache.stored_dtype:  # it does not clamp, and what overflows would become NaN
            largest = torch.finfo(cache.stored_dtype).max
            bounds = (min(largest * scale, torch.finfo(k.dtype).max) for scale in cache.host_scales)
            k, v = (x.clamp(-bound, bound) for x, bound in zip((k, v), bounds, strict=True))
        aiter.reshape_and_cache_flash(k, v, *self.destination(cache, slots))


class Normalise(RmsNorm):
    def normalise(self, x: Tensor, weight: Tensor) -> Tensor:
        return aiter.rms_norm(x, weight, self.ops[0].eps)


class NormaliseHeads(Normalise):
    claims = (Claim(HeadNorm),)


class AddAndNormalise(PerToken):
    claims = (Claim(Add), Claim(Keep), Claim(Norm, "offset"))
    limits = RmsNorm.limits | {"offset": (0.0, 1.0)}

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        residual, x = (each.contiguous() for each in tensors)
        total, out, norm = torch.empty_like(x), torch.empty_like(x), steps[-1]
        aiter.rmsnorm2d_fwd_with_add(
            out, x, residual, total, norm.tensor("weight"), norm.op.eps, gemma_norm=bool(norm.op.offset)
        )
        return total, out


class LayerNorm(PerToken):
    claims = (Claim(Norm, "subtract_mean", "bias"),)
    limits = RmsNorm.limits | {"dtype": HALF_TYPES, "subtract_mean": (True,), "bias": (True,)}

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [step] = steps
        return (
            aiter.layernorm2d_fwd(tensors[0].contiguous(), step.tensor("weight"), step.tensor("bias"), step.op.eps),
        )


class RecurrentDeltaRule(InPlaceDeltaRule):
    operator_name = "aiter.ops.triton.gated_delta_net:fused_rearrange_sigmoid_gated_delta_rule"
    kinds = RowKind.DECODE | RowKind.VERIFY

    def indices(self, batch: Batch) -> tuple[np.ndarray, ...]:
        """It finds a row's slot in a table with a line for each sequence."""
        width = 1 if batch.kind == RowKind.DECODE else MOST_VERIFY_ROWS
        table = np.full((batch.sequences, width), -1)
        table[np.arange(width) < batch.host_query_lens[:, None]] = batch.states.host_targets
        return batch.host_query_starts, table

    def update(self, step: Step, ba: Tensor, qkv: Tensor, *indices: Tensor) -> Tensor:
        op, (b, a), (starts, table) = self.op, ba.chunk(2, 1), indices
        return self.operator(
            **gate_weights(step),
            a=a,
            b=b,
            qkv=qkv,
            key_dim=op.key_heads * op.key_dim,
            value_dim=op.value_heads * op.value_dim,
            head_k_dim=op.key_dim,
            head_v_dim=op.value_dim,
            scale=self.scale,
            initial_state=step.state.data,
            cu_seqlens=starts,
            ssm_state_indices=table,
            use_qk_l2norm_in_kernel=True,
        )[0]


class PromptDeltaRule(ChunkedDeltaRule):
    """Its plain `chunk_gated_delta_rule` has the other state layout, and no grouped heads."""

    operator_name = "aiter.ops.triton.gated_delta_net:chunk_gated_delta_rule_opt_vk"
    limits = DELTA_LIMITS | {"key_dim": range(1, 257)}

    def describe(self, lengths: np.ndarray) -> tuple[Tensor, list[int]]:
        """Without the list, it would read the tensor back."""
        return super().describe(lengths), lengths.tolist()

    def advance(
        self, lengths: tuple[Tensor, list[int]], step: Step, ba: Tensor, qkv: Tensor, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = (x[None] for x in (*packed(*self.op.split(qkv)), *self.op.gates(step, ba)))
        out, states = self.operator(
            q, k, v,
            g=g, beta=beta, scale=self.scale, initial_state=states, output_final_state=True,
            use_qk_l2norm_in_kernel=True, cu_seqlens=lengths[0], seq_lens_cpu=lengths[1],
        )  # fmt: skip
        return out[0], states


KERNELS = (
    UnifiedAttention, DenseAttention, Rotate, WriteCache, AddAndNormalise, Normalise, NormaliseHeads, LayerNorm,
    RecurrentDeltaRule, PromptDeltaRule,
)  # fmt: skip
