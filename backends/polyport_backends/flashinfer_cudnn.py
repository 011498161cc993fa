"""Cache-less attention in cuDNN, through FlashInfer: a ragged batch in one call."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import torch
from flashinfer.cudnn import cudnn_batch_prefill_with_kv_cache
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Attention, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Kernel, Limits, Ops, Steps
from polyport_backends.nvidia import unless_chip_in
from polyport_backends.varlen import HALF_TYPES

import_module("cudnn")  # without it FlashInfer turns to downloaded kernels, with other limits

_WORKSPACE_BYTES = 128 * 2**20
_SHORTEST_BOUND = 256
_variants: dict[tuple[float, tuple[int, ...]], int] = {}
"""A number for each scale and set of strides. FlashInfer 0.6 keeps cuDNN's graphs, for the whole process, under a key
that lacks both. The bound on the keys' length is in the key and costs nothing, so the number is added to that."""


def _power_of_two(number: int) -> int:
    return 1 << (int(number) - 1).bit_length()


class Plan:
    """cuDNN builds a graph for each count of sequences and each bound on their lengths, so these are rounded up."""

    def __init__(self, batch: Batch, platform: Platform, op: Attention) -> None:
        self._platform, self._op = platform, op
        empty = _power_of_two(batch.sequences) - batch.sequences
        self._queries, self._keys = (np.pad(x, (0, empty)) for x in (batch.host_query_lens, batch.host_context_lens))
        self._arguments: dict[tuple[int, ...], dict[str, Any]] = {}

    def arguments(self, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
        strides = q.stride() + k.stride() + v.stride()
        if strides not in self._arguments:
            queries, keys = self._queries, self._keys
            variant = _variants.setdefault((self._op.scale, strides), len(_variants) + 1)
            query_bound = _power_of_two(max(queries.max(), _SHORTEST_BOUND))
            self._arguments[strides] = {
                "max_token_per_sequence": query_bound,
                "max_sequence_kv": _power_of_two(max(keys.max(), query_bound)) + variant,
                "actual_seq_lens_q": self._upload(queries.tolist()).view(-1, 1, 1, 1),
                "actual_seq_lens_kv": self._upload(keys.tolist()).view(-1, 1, 1, 1),
                "batch_offsets_q": self._offsets(queries, q.stride(0)),
                "batch_offsets_k": self._offsets(keys, k.stride(0)),
                "batch_offsets_v": self._offsets(keys, v.stride(0)),
                "batch_offsets_o": self._offsets(queries, self._op.heads * self._op.head_dim),
            }
        return self._arguments[strides]

    def _offsets(self, lengths: np.ndarray, stride: int) -> Tensor:
        """In elements, not tokens."""
        return self._upload([0, *(lengths.cumsum(dtype=np.int64) * stride).tolist()])

    def _upload(self, numbers: list[int]) -> Tensor:
        """From a list, so that a number beyond 32 bits raises instead of wrapping."""
        return self._platform.upload(np.array(numbers, np.int32))


class DenseCudnn(Kernel):
    claims = (Claim(Attention, "causal"),)
    limits: ClassVar[Limits] = {"dtype": HALF_TYPES, "head_dim": range(8, 129, 8)}

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        [self.op] = ops
        self._workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=platform.device)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from unless_chip_in(platform, range(9, 11))
        yield from super().objections(ops, platform)

    def plan(self, batch: Batch) -> Plan:
        return Plan(batch, self.platform, self.op)

    def run(self, plan: Plan, steps: Steps, *tensors: Tensor) -> Tensors:
        out, _ = cudnn_batch_prefill_with_kv_cache(
            *tensors,
            scale=self.op.scale,
            workspace_buffer=self._workspace,
            causal=self.op.causal,
            return_lse=False,
            **plan.arguments(*tensors),
        )
        return (out.flatten(1),)


KERNELS = (DenseCudnn,)
