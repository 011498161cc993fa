"""Attention through torch's `scaled_dot_product_attention`, one sequence at a time. On NVIDIA GPUs that is cuDNN."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from polyport.batch import Batch, RowKind
from polyport.ops import Attention, PagedAttention, Step, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Kernel, Ops, Steps

_PREFERRED = [
    SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE,
    SDPBackend.MATH,
]  # fmt: skip
_LENGTH_STEP = 512
"""cuDNN builds a plan for each shape, so long prompts are padded to a multiple of this."""
_MASKED_QUERIES = 256


class _Sdpa(Kernel):
    def keys_and_values(self, batch: Batch, step: Step, sequence: int, k: Tensor, v: Tensor) -> Tensors:
        raise NotImplementedError

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        *masks, q, k, v = tensors
        attend = self._attend_masked if masks else self._attend
        outputs = [
            attend(q[rows], *self.keys_and_values(plan, steps[0], index, k, v), *(mask[rows] for mask in masks))
            if context
            else q[rows]
            for index, (rows, context) in enumerate(plan.spans())
        ]
        return ((torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()).flatten(1),)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        [op], rows = self.ops, len(q)
        left, right = op.reach
        if left < len(k) - 1 or not (right >= rows - 1 or (right == 0 and rows == len(k))):
            return self._attend_masked(q, k, v)
        if right >= rows - 1 or rows < _LENGTH_STEP:
            return self._call(q, k, v, is_causal=right < rows - 1)
        if padding := -rows % _LENGTH_STEP:  # under a causal mask, no real query sees it
            q, k, v = (functional.pad(x, (0, 0, 0, 0, 0, padding)) for x in (q, k, v))
        with sdpa_kernel(_PREFERRED, set_priority=True):
            return self._call(q, k, v, is_causal=True)[:rows]

    def _attend_masked(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """A few queries at a time, so that the mask stays small."""
        left, right = self.ops[0].reach
        outputs = []
        for index, queries in enumerate(q.split(_MASKED_QUERIES)):
            first = len(k) - len(q) + index * _MASKED_QUERIES
            keys = slice(max(first - left, 0), min(first + len(queries) + right, len(k)))
            query_at = torch.arange(first, first + len(queries), device=q.device)
            distance = query_at[:, None] - torch.arange(keys.start, keys.stop, device=q.device)
            seen = (distance <= left) & (distance >= -right)
            if mask is not None:
                seen &= mask[index * _MASKED_QUERIES : (index + 1) * _MASKED_QUERIES, keys]
            out = self._call(queries, k[keys], v[keys], attn_mask=seen)
            outputs.append(out if mask is None else out.masked_fill(~seen.any(1)[:, None, None], 0))
        return torch.cat(outputs)

    def _call(self, *qkv: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        q, k, v = (x[None].transpose(1, 2) for x in qkv)
        out = functional.scaled_dot_product_attention(
            q, k, v, attn_mask, is_causal=is_causal, scale=self.ops[0].scale, enable_gqa=True
        )
        return out[0].transpose(0, 1)


class DenseSdpa(_Sdpa):
    claims = (Claim(Attention, "causal", "window", "masked"),)

    def keys_and_values(self, batch: Batch, step: Step, sequence: int, k: Tensor, v: Tensor) -> Tensors:
        keys = step.op.input_rows(batch, sequence, sequence + 1)[-1]
        return k[keys], v[keys]


class PagedSdpa(_Sdpa):
    """A fresh prompt's keys are all among its inputs. Any other sequence's are first copied out of their pages."""

    claims = (Claim(PagedAttention, "causal", "window", "layout", "page_size", "cache_dtype"),)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        if ops[0].cache_dtype and platform.fp8_cache_dtype is None:
            yield "this device has no FP8 type"

    def keys_and_values(self, batch: Batch, step: Step, sequence: int, k: Tensor, v: Tensor) -> Tensors:
        if batch.kinds[sequence] == RowKind.FRESH:
            rows = step.op.input_rows(batch, sequence, sequence + 1)[1]
            return k[rows], v[rows]
        return step.cache.read(batch.page_table[sequence], int(batch.host_context_lens[sequence]))


KERNELS = (PagedSdpa, DenseSdpa)
