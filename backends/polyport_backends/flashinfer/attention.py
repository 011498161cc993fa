"""Attention through FlashInfer's wrappers, which schedule a batch on the host and then run it in every layer."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper, BatchPrefillWithRaggedKVCacheWrapper
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import Attention, PagedAttention, Step, Tensors
from polyport.platform import Fence, Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.flashinfer.kernel import FlashInferKernel
from polyport_backends.nvidia import capability
from polyport_backends.varlen import starts_of

_SCORING = ("causal", "window", "softcap")
_PAGED_CLAIMS = (Claim(PagedAttention, *_SCORING, "layout", "page_size", "cache_dtype"),)
_WRAPPERS = 4
"""Taken in turn by steps that are not replayed. A step with more plans than this plans again in each layer."""
_RECORDED_SCHEDULE_BYTES = 2**20
"""In place of the 8 MiB that a wrapper starts with: there is one for each recorded size."""


@dataclass(eq=False)
class Holder:
    """A wrapper holds one schedule at a time."""

    wrapper: Any
    indices: Tensors = ()
    """What its schedule was made from."""
    uploaded: Fence | None = None


class Plan(NamedTuple):
    holder: Holder
    indices: Tensors


class _Wrapped(FlashInferKernel):
    replans = True

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        op, decodes = self.op, self.kinds == RowKind.DECODE
        # The names are FlashInfer's, for its own two families of kernels. Only `fa2` splits a long context.
        self.family = "fa3" if capability(platform)[0] == 9 and self.kinds & RowKind.PROMPT else "fa2"
        self.settings = {
            "num_qo_heads": op.heads,
            "num_kv_heads": op.kv_heads,
            "head_dim_qk": op.head_dim,
            "causal": op.causal and not decodes,
            "sm_scale": op.scale,
            "window_left": op.reach[0] if op.window else -1,
            "logits_soft_cap": op.softcap,
            "q_data_type": op.dtype,
        }
        self._holders: deque[Holder] = deque()
        self._buffers: dict[torch.dtype, Tensor] = {}

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        if ops[0].window and not ops[0].causal:
            yield "has windows only under a causal mask"

    def indices(self, batch: Batch) -> Tensors:
        """The leading arguments of the wrapper's `plan`. Those that it reads are on the host."""
        raise NotImplementedError

    def new_wrapper(self, workspace: Tensor, recorded: Batch | None) -> Any:
        raise NotImplementedError

    def attend(self, wrapper: Any, step: Step, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        raise NotImplementedError

    def plan(self, batch: Batch) -> Plan:
        if len(self._holders) < _WRAPPERS:
            self._holders.appendleft(Holder(self.new_wrapper(self._workspace(None), None)))
        self._holders.rotate(-1)
        return self._schedule(Plan(self._holders[-1], self.indices(batch)))

    def replan(self, batch: Batch, recorded: Plan | None) -> Plan:
        holder = recorded.holder if recorded else self._recording_holder(batch)
        return self._schedule(Plan(holder, self.indices(batch)))

    def run(self, plan: Plan, steps: Steps, *tensors: Tensor) -> Tensors:
        q, k, v = tensors
        if plan.holder.indices is not plan.indices:
            self._schedule(plan)
        out = q.new_empty(q.shape)  # its own would be zeroed first
        self.attend(plan.holder.wrapper, steps[0], q, k, v, out)
        return (out.flatten(1),)

    def _recording_holder(self, batch: Batch) -> Holder:
        workspace = self._workspace(batch)
        wrapper = self.new_wrapper(workspace, batch)
        wrapper.reset_workspace_buffer(workspace, workspace.new_empty(_RECORDED_SCHEDULE_BYTES))
        return Holder(wrapper)

    def _schedule(self, plan: Plan) -> Plan:
        holder = plan.holder
        if holder.uploaded:
            # It writes each schedule to one pinned buffer, whether or not the device has copied the last.
            holder.uploaded.synchronize()
        holder.wrapper.plan(*plan.indices, **self.settings)
        holder.indices, holder.uploaded = plan.indices, self.platform.fence()
        return plan

    def _workspace(self, recorded: Batch | None) -> Tensor:
        """Room for the partial results of split contexts, as FlashInfer 0.6 reckons it. Later versions need less."""
        op, group = self.op, self.op.heads // self.op.kv_heads
        tile = 128 if self.kinds != RowKind.DECODE else 16 if group <= 16 else 64
        tiles = 2 * self.platform.parallelism // op.kv_heads
        if recorded:
            tiles = max(tiles, recorded.rows * group // tile + recorded.sequences)
        return self.shared_buffer(4 * op.heads * (tiles + 1) * tile * (op.head_dim + 1), torch.uint8)

    def shared_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        """Wrappers never run at the same time. Recordings come largest first, so this seldom grows."""
        if dtype not in self._buffers or len(self._buffers[dtype]) < size:
            self._buffers[dtype] = torch.zeros(size, dtype=dtype, device=self.platform.device)
        return self._buffers[dtype]


def _on_host(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32))


class PromptAttention(_Wrapped):
    claims = _PAGED_CLAIMS
    kinds = RowKind.PROMPT

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.settings |= {"page_size": self.op.page_size, "kv_data_type": self.op.cache_dtype}
        if self.op.cache_dtype:  # `fa3` would want the queries in FP8 too
            self.family = "fa2"

    def indices(self, batch: Batch) -> Tensors:
        size, table, contexts = self.op.page_size, batch.page_table, batch.host_context_lens
        counts = -(-contexts // size)
        starts, in_last_page = starts_of(counts), contexts - np.maximum(counts - 1, 0) * size
        # It wants the used pages end to end. Only the device knows them, and the host knows how many there are.
        total, gaps = int(starts[-1]), np.arange(len(counts)) * table.shape[1] - starts[:-1]
        device_gaps, device_counts = self.platform.upload(np.stack([gaps, counts]))
        places = device_gaps.repeat_interleave(device_counts, output_size=total)
        pages = table.take(places + torch.arange(total, device=table.device))
        return _on_host(batch.host_query_starts), _on_host(starts), pages, _on_host(in_last_page)

    def new_wrapper(self, workspace: Tensor, recorded: Batch | None) -> Any:
        fixed = {}
        if recorded:
            fixed = {
                "qo_indptr_buf": torch.empty_like(recorded.query_starts),
                "paged_kv_indptr_buf": torch.empty_like(recorded.query_starts),
                "paged_kv_indices_buf": self.shared_buffer(recorded.page_table.numel(), torch.int32),
                "paged_kv_last_page_len_buf": torch.empty_like(recorded.context_lens),
            }
        return BatchPrefillWithPagedKVCacheWrapper(workspace, use_cuda_graph=bool(fixed), backend=self.family, **fixed)

    def attend(self, wrapper: Any, step: Step, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        cache = step.cache
        k_scale, v_scale = cache.host_scales if cache.stored_dtype else (None, None)
        wrapper.run(q, (cache.keys, cache.values), k_scale=k_scale, v_scale=v_scale, out=out)


class DecodeAttention(PromptAttention):
    """The same kernel as FlashInfer's decode wrapper runs on tensor cores. Its other one has few group sizes."""

    kinds = RowKind.DECODE

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.settings["max_token_per_sequence"] = 1  # or it looks at each sequence in Python


class VerifyAttention(PromptAttention):
    """A few rows after a long context, so it uses the family that splits."""

    kinds = RowKind.VERIFY


class DenseAttention(_Wrapped):
    claims = (Claim(Attention, *_SCORING),)

    def indices(self, batch: Batch) -> Tensors:
        return _on_host(batch.host_query_starts), _on_host(starts_of(batch.host_context_lens))

    def new_wrapper(self, workspace: Tensor, recorded: Batch | None) -> Any:
        names = ("qo_indptr_buf", "kv_indptr_buf")
        fixed = {name: torch.empty_like(recorded.query_starts) for name in names} if recorded else {}
        return BatchPrefillWithRaggedKVCacheWrapper(workspace, use_cuda_graph=bool(fixed), backend=self.family, **fixed)

    def attend(self, wrapper: Any, step: Step, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        wrapper.run(q, k, v, out=out)


class FreshAttention(DenseAttention):
    """A fresh prompt's keys are all among its inputs, which load faster than pages do."""

    claims = _PAGED_CLAIMS
    kinds = RowKind.FRESH
