"""Cache write, rope and norms."""

from collections.abc import Iterator

import torch
from flashinfer import append_paged_kv_cache, apply_rope_with_cos_sin_cache_inplace, gemma_rmsnorm, rmsnorm
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import CacheWrite, HeadNorm, Norm, Rope, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.flashinfer.kernel import FlashInferKernel
from polyport_backends.per_token import PairRope

_CHANNELS_PER_THREAD = 8
_MOST_THREADS = 1024


class Append(FlashInferKernel):
    """It writes every row that it is given, so it takes only fresh prompts: no other step is free of padding."""

    claims = (Claim(CacheWrite, "layout", "page_size"),)
    kinds = RowKind.FRESH

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        most = _MOST_THREADS * _CHANNELS_PER_THREAD
        if ops[0].kv_heads * ops[0].head_dim > most:
            yield f"writes at most {most} channels for a token"

    def plan(self, batch: Batch) -> dict[str, Tensor]:
        """It knows no slots, so each row poses as a sequence of one page."""
        rows = torch.arange(batch.rows + 1, dtype=torch.int32, device=self.platform.device)
        offsets = (batch.slots % self.op.page_size).int()
        return {
            "batch_indices": rows[:-1],
            "positions": offsets,
            "kv_indices": (batch.slots // self.op.page_size).int(),
            "kv_indptr": rows,
            "kv_last_page_len": offsets + 1,
        }

    def run(self, plan: dict[str, Tensor], steps: Steps, *tensors: Tensor) -> Tensors:
        cache = steps[0].cache
        append_paged_kv_cache(*tensors[1:], paged_kv_cache=(cache.keys, cache.values), **plan)
        return tensors


class Rotate(FlashInferKernel, PairRope):
    claims = (Claim(Rope, "rotary_dim", "interleaved", "scaling", "only"),)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._table = torch.cat(self.op.table(platform.device), 1)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        if ops[0].pairs % _CHANNELS_PER_THREAD:
            yield f"needs rotary_dim to be a multiple of {2 * _CHANNELS_PER_THREAD}"

    def turn(self, plan: Batch, q: Tensor, k: Tensor) -> Tensors:
        flat_q, flat_k = q.flatten(1), k.flatten(1)
        apply_rope_with_cos_sin_cache_inplace(
            plan.positions, flat_q, flat_k, self.op.head_dim, self._table, is_neox=not self.op.interleaved
        )
        return flat_q.view(q.shape), flat_k.view(k.shape)


class RmsNorm(FlashInferKernel):
    claims = (Claim(Norm, "offset"),)
    limits = FlashInferKernel.limits | {"offset": (0, 1)}

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        norm = gemma_rmsnorm if self.op.offset else rmsnorm
        return (norm(tensors[0], steps[0].tensor("weight"), eps=self.op.eps),)


class HeadRmsNorm(FlashInferKernel):
    claims = (Claim(HeadNorm),)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        q, k = (rmsnorm(x, steps[0].tensor(name), eps=self.op.eps) for name, x in zip("qk", tensors, strict=False))
        return q, k, tensors[2]
