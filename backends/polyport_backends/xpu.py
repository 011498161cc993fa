"""Intel's vllm-xpu-kernels. Its attention accepts softcap and ALiBi and reads neither, so they are not claimed."""

from typing import Any

import numpy as np
import torch
import vllm_xpu_kernels._C
import vllm_xpu_kernels._xpu_C  # noqa: F401 (both register operators)
from torch import Tensor
from vllm_xpu_kernels import flash_attn_interface

from polyport.batch import Batch, RowKind
from polyport.errors import BindingError
from polyport.kv_cache import KVCache
from polyport.ops import Attention, CacheWrite, HeadNorm, Norm, PagedAttention, Step
from polyport.registry.kernel import Claim, Limits
from polyport_backends.delta_rule import (
    DELTA_LIMITS,
    ChunkedDeltaRule,
    InPlaceDeltaRule,
    LibraryDeltaRule,
    packed,
    real_query_lens,
)
from polyport_backends.per_token import ANY_ROPE, RmsNorm, SlotWrite, TableRope
from polyport_backends.varlen import HALF_TYPES, Lengths, VarlenAttention, starts_of

if not flash_attn_interface.FA2_AVAILABLE:  # the module imports even when its extension does not
    raise ImportError(flash_attn_interface.FA2_UNAVAILABLE_REASON)

_ATTENTION_LIMITS: Limits = {"dtype": HALF_TYPES, "head_dim": range(8, 513, 8), "page_size": (16, 32, 64, 128, 256)}
_CHUNK = 64


class _Attention(VarlenAttention):
    limits = _ATTENTION_LIMITS

    def keys(self, lengths: Lengths, step: Step) -> dict[str, Any]:
        """The arguments that say where each sequence's keys are, and how they are stored."""
        raise NotImplementedError

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # For a variant left out of its build, the library notes that here and runs slow PyTorch that no graph can hold.
        not_built = flash_attn_interface._warned_missing_configs
        not_built.clear()
        out = flash_attn_interface.flash_attn_varlen_func(
            q,
            k,
            v,
            max_seqlen_q=lengths.longest_query,
            cu_seqlens_q=lengths.batch.query_starts,
            max_seqlen_k=lengths.longest_context,
            softmax_scale=self.op.scale,
            causal=self.op.causal,
            window_size=self.window,
            s_aux=step.tensor("sinks"),
            **self.keys(lengths, step),
        )
        if not_built:
            raise BindingError(f"this build of vllm-xpu-kernels lacks the kernel: {not_built.pop()}")
        return out


class CachedAttention(_Attention):
    claims = (Claim(PagedAttention, "causal", "window", "sinks", "page_size", "cache_dtype"),)
    needs_clean_pages = True  # that it masks the rest of a page is unconfirmed

    def keys(self, lengths: Lengths, step: Step) -> dict[str, Any]:
        batch, scales = lengths.batch, step.cache.scales
        mixed = RowKind.DECODE in batch.kind  # otherwise it would launch its decode kernel for nothing
        keys = {"seqused_k": batch.context_lens, "block_table": batch.page_table, "is_mix_batch": mixed}
        # Each scale must be alone in its storage.
        return keys if scales is None else keys | {"k_descale": scales[0].clone(), "v_descale": scales[1].clone()}


class DenseAttention(_Attention):
    claims = (Claim(Attention, "causal", "window", "sinks"),)

    def keys(self, lengths: Lengths, step: Step) -> dict[str, Any]:
        return {"cu_seqlens_k": lengths.key_starts}


class Rotate(TableRope):
    claims = (ANY_ROPE,)

    def rotate(self, positions: Tensor, q: Tensor, k: Tensor) -> None:
        [op], common = self.ops, (positions, q, k, self.head_dim, *self.tables, self.pairs_halves)
        if op.sections:
            torch.ops._xpu_C.multimodal_rotary_embedding(*common, list(op.sections), op.interleaved_sections)
        else:
            torch.ops._C.rotary_embedding(*common)


class WriteCache(SlotWrite):
    claims = (Claim(CacheWrite, "page_size", "cache_dtype"),)

    def write(self, cache: KVCache, k: Tensor, v: Tensor, slots: Tensor) -> None:
        torch.ops._C_cache_ops.reshape_and_cache_flash(k, v, *self.destination(cache, slots))


class Normalise(RmsNorm):
    claims = (Claim(Norm, "offset"),)
    limits = RmsNorm.limits | {"offset": (0, 1)}

    def normalise(self, x: Tensor, weight: Tensor) -> Tensor:
        [op], out = self.ops, torch.empty_like(x)
        (torch.ops._C.gemma_rms_norm if op.offset else torch.ops._C.rms_norm)(out, x, weight, op.eps)
        return out


class NormaliseHeads(Normalise):
    claims = (Claim(HeadNorm, "offset"),)


class _DeltaRule(LibraryDeltaRule):
    """One operator, whose inputs differ for prompts. The one for drafts wants as many rows of every sequence."""

    operator_name = "torch:ops._xpu_C.gated_delta_rule_non_spec"

    def call(self, step: Step, rows: int, inputs: list[Tensor], states: Tensor, **sequences: Any) -> Tensor:
        op = self.op
        out = inputs[0].new_empty(rows, op.value_heads, op.value_dim)
        self.operator(
            out, *inputs, op.value_heads, op.value_dim,
            A_log=step.tensor("A_log"), dt_bias=step.weights["dt_bias"].data.to(op.dtype), ssm_state=states,
            num_spec_decodes=0, non_spec_token_indx=None, num_actual_tokens=rows, tp_size=1, **sequences,
        )  # fmt: skip
        return out


class DecodeDeltaRule(_DeltaRule, InPlaceDeltaRule):
    limits = DELTA_LIMITS | {"key_dim": (32, 64, 128, 256), "value_dim": range(4, 1025, 4)}

    def indices(self, batch: Batch) -> tuple[np.ndarray, ...]:
        """Even a sequence without rows loads and stores its slot, so padding names one that nothing else writes."""
        targets = batch.states.host_targets
        idle = np.setdiff1d(np.arange(len(targets) + 1), targets)[0]
        return starts_of(real_query_lens(batch)), np.where(targets < 0, idle, targets)

    def update(self, step: Step, ba: Tensor, qkv: Tensor, *indices: Tensor) -> Tensor:
        return self.call(
            step, len(qkv), packed(*self.op.split(qkv), *ba.chunk(2, 1)), step.state.data,
            num_prefills=0, num_decodes=len(qkv), has_initial_state=None,
            non_spec_query_start_loc=indices[0], non_spec_state_indices_tensor=indices[1],
        )  # fmt: skip


class PromptDeltaRule(_DeltaRule, ChunkedDeltaRule):
    """It wants its inputs as the library's own convolution leaves them: each sequence starts a chunk."""

    limits = DELTA_LIMITS | dict.fromkeys(("key_dim", "value_dim"), range(_CHUNK, 257, _CHUNK))

    def describe(self, lengths: np.ndarray) -> tuple[Tensor, dict[str, Any]]:
        """Each row's place among the chunks, and the arguments about sequences."""
        starts, upload = starts_of(lengths), self.platform.upload
        places = np.arange(starts[-1]) + starts_of(-lengths % _CHUNK)[:-1].repeat(lengths)
        return upload(places), {
            "num_prefills": len(lengths),
            "num_decodes": 0,
            "has_initial_state": upload(np.ones(len(lengths), bool)),
            "non_spec_query_start_loc": upload(starts),
            "non_spec_state_indices_tensor": upload(np.arange(len(lengths), dtype=np.int32)),
        }

    def advance(
        self, lengths: tuple[Tensor, dict[str, Any]], step: Step, ba: Tensor, qkv: Tensor, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        op, (places, sequences), (q, k, v), (b, a) = self.op, lengths, self.op.split(qkv), ba.float().chunk(2, 1)

        def spread(x: Tensor) -> Tensor:
            return x.new_zeros(len(x) + len(states) * (_CHUNK - 1), *x.shape[1:]).index_copy_(0, places, x)

        heads = [spread(x.to(op.dtype)) for x in (op.normalised(q) * self.scale, op.normalised(k), v)]
        gates = [spread(x).T.contiguous() for x in (b.sigmoid(), a)]
        return self.call(step, len(qkv), heads + gates, states, **sequences), states


KERNELS = (
    CachedAttention, DenseAttention, Rotate, WriteCache, Normalise, NormaliseHeads, DecodeDeltaRule, PromptDeltaRule,
)  # fmt: skip
