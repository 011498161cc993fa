"""Intel's vllm-xpu-kernels. Its attention accepts softcap and ALiBi and reads neither, so they are not claimed."""

from typing import Any

import torch
import vllm_xpu_kernels._C  # noqa: F401 (registers the operators)
from torch import Tensor
from vllm_xpu_kernels import flash_attn_interface

from polyport.batch import RowKind
from polyport.errors import BindingError
from polyport.ops import Attention, CacheWrite, HeadNorm, PagedAttention, Step, Tensors
from polyport.registry.kernel import Claim, Limits
from polyport_backends.per_token import RmsNorm, SlotWrite, TableRope
from polyport_backends.varlen import HALF_TYPES, Lengths, VarlenAttention

if not flash_attn_interface.FA2_AVAILABLE:  # the module imports even when its extension does not
    raise ImportError(flash_attn_interface.FA2_UNAVAILABLE_REASON)

_ATTENTION_LIMITS: Limits = {"dtype": HALF_TYPES, "head_dim": range(8, 513, 8), "page_size": (16, 32, 64, 128, 256)}


class _Attention(VarlenAttention):
    limits = _ATTENTION_LIMITS

    def keys(self, lengths: Lengths) -> dict[str, Any]:
        """The arguments that say where each sequence's keys are."""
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
            **self.keys(lengths),
        )
        if not_built:
            raise BindingError(f"this build of vllm-xpu-kernels lacks the kernel: {not_built.pop()}")
        return out


class CachedAttention(_Attention):
    claims = (Claim(PagedAttention, "causal", "window", "sinks", "page_size"),)
    needs_clean_pages = True  # that it masks the rest of a page is unconfirmed

    def keys(self, lengths: Lengths) -> dict[str, Any]:
        batch = lengths.batch
        mixed = RowKind.DECODE in batch.kind  # otherwise it would launch its decode kernel for nothing
        return {"seqused_k": batch.context_lens, "block_table": batch.page_table, "is_mix_batch": mixed}


class DenseAttention(_Attention):
    claims = (Claim(Attention, "causal", "window", "sinks"),)

    def keys(self, lengths: Lengths) -> dict[str, Any]:
        return {"cu_seqlens_k": lengths.key_starts}


class Rotate(TableRope):
    def rotate(self, positions: Tensor, q: Tensor, k: Tensor) -> None:
        torch.ops._C.rotary_embedding(positions, q, k, self.head_dim, *self.tables, self.pairs_halves)


class WriteCache(SlotWrite):
    claims = (Claim(CacheWrite, "page_size"),)

    def write(self, k: Tensor, v: Tensor, pools: Tensors, slots: Tensor) -> None:
        torch.ops._C_cache_ops.reshape_and_cache_flash(k, v, *pools, slots, "auto", self.unit_scale, self.unit_scale)


class Normalise(RmsNorm):
    def normalise(self, x: Tensor, weight: Tensor) -> Tensor:
        out = torch.empty_like(x)
        torch.ops._C.rms_norm(out, x, weight, self.ops[0].eps)
        return out


class NormaliseHeads(Normalise):
    claims = (Claim(HeadNorm),)


KERNELS = (CachedAttention, DenseAttention, Rotate, WriteCache, Normalise, NormaliseHeads)
