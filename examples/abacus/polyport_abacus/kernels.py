"""Two kernels: one claims a run of steps, and one reads the paged cache. The reference runs the rest."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from polyport.ops import Linear, Norm, PagedAttention
from polyport.plugin import Batch, Claim, Kernel, Limits, RowKind, Steps


class NormedProduct(Kernel):
    # A field that is not named here, such as the norm's offset, is an objection whenever it is set.
    claims = (Claim(Norm, optional=True), Claim(Linear, "bias", "float32_output"))

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> tuple[Tensor, ...]:
        (norm, linear), x = steps, tensors[0].numpy()
        if norm:
            x = x / np.sqrt((x * x).mean(1, keepdims=True) + norm.op.eps) * norm.tensor("weight").numpy()
        y = torch.from_numpy(x @ linear.tensor("weight").numpy().T)
        return (y + linear.tensor("bias") if linear.op.bias else y,)


class DecodeAttention(Kernel):
    claims = (Claim(PagedAttention, "page_size"),)
    kinds = RowKind.DECODE
    limits: ClassVar[Limits] = {"page_size": (32,)}  # binding then chooses it for all kernels that share the cache

    def plan(self, batch: Batch) -> list[tuple[np.ndarray, int]]:
        """Once per step, not once per layer."""
        return list(zip(batch.page_table.numpy(), batch.host_context_lens.tolist(), strict=True))

    def run(self, plan: list[tuple[np.ndarray, int]], steps: Steps, *tensors: Tensor) -> tuple[Tensor, ...]:
        [op], cache = self.ops, steps[0].cache
        q = tensors[0].numpy().reshape(len(plan), op.kv_heads, -1, op.head_dim)
        out = np.zeros_like(q)
        for row, (pages, length) in enumerate(plan):
            if length:  # 0 marks a padding row
                at = np.arange(length)
                k, v = (pool.numpy()[pages[at // 32], at % 32] for pool in (cache.keys, cache.values))
                scores = np.einsum("hgd,thd->hgt", q[row], k) * op.scale
                weights = np.exp(scores - scores.max(2, keepdims=True))
                out[row] = np.einsum("hgt,thd->hgd", weights / weights.sum(2, keepdims=True), v)
        return (torch.from_numpy(out).flatten(1),)


KERNELS = (NormedProduct, DecodeAttention)
