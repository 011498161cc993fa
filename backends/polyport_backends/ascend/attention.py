"""Attention and the cache write on A2, A3 and A5. The operators take lengths as lists on the host."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import torch
import torch_npu
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import Attention, CacheWrite, PagedAttention, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Limits, Ops, Steps
from polyport_backends.ascend.kernel import AscendKernel, each_layer, future_mask, real_runs
from polyport_backends.varlen import HALF_TYPES
from polyport_platforms.npu import Chip

_CHIPS = (Chip.A2, Chip.A3, Chip.A5)
_NO_MASK, _CAUSAL, _BAND = 0, 3, 4
"""Values of `sparse_mode`. Both masks align bottom-right."""
_MOST_PAGED_SEQUENCES, _MOST_DENSE_SEQUENCES = 4096, 1024
_V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
}


def _query_ends(batch: Batch, first: int, stop: int) -> list[int]:
    return (batch.host_query_starts[first + 1 : stop + 1] - batch.host_query_starts[first]).tolist()


def _joined(outputs: list[Tensor]) -> Tensors:
    return ((torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1),)


class _PagedCall(NamedTuple):
    rows: slice
    page_table: Tensor
    lengths: dict[str, list[int]]


class FusedAttention(AscendKernel):
    """No window: the vendor's documents say that decoding ignores it, and sources differ by one on its size."""

    claims = (Claim(PagedAttention, "causal", "sinks", "page_size"),)
    chips = _CHIPS
    limits: ClassVar[Limits] = {
        "dtype": HALF_TYPES,
        "head_dim": (64, 128, 256),
        "page_size": (128,),
    }
    needs_clean_pages = True

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        op = self.op
        self._options = self._named(
            input_layout="TND",
            num_heads=op.heads,
            num_key_value_heads=op.kv_heads,
            scale=op.scale,
            block_size=op.page_size,
            sparse_mode=_CAUSAL if op.causal else _NO_MASK,
            atten_mask=future_mask(platform.device).to(torch.int8) if op.causal else None,
        )
        if op.sinks:
            self._operator = torch_npu.npu_fused_infer_attention_score_v2
            self._workspace = torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace
        else:
            self._operator = torch_npu.npu_fused_infer_attention_score
            self._workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace

    @classmethod
    def further_objections(cls, op: PagedAttention, chip: Chip) -> Iterator[str]:
        if op.heads > min(64 * op.kv_heads, 256):
            yield "takes at most 256 query heads, and 64 for each KV head"
        if op.sinks and (op.dtype != torch.bfloat16 or op.head_dim > 128):
            yield "takes sinks only in bfloat16, with head_dim up to 128"

    def _named(self, **arguments: Any) -> dict[str, Any]:
        return {_V2_NAMES.get(name, name): value for name, value in arguments.items()} if self.op.sinks else arguments

    def plan(self, batch: Batch) -> list[_PagedCall]:
        cuts = {*range(0, batch.sequences, _MOST_PAGED_SEQUENCES), batch.sequences}
        if self.platform.chip is Chip.A5:  # there Huawei's own engine never mixes decoding and prompts in a call
            cuts.add(sum(kind not in RowKind.PROMPT for kind in batch.kinds))
        # A recording's batch is all padding, for which the operator might launch nothing that could be updated.
        contexts = batch.host_context_lens.clip(1 if batch.recording else 0).tolist()
        return [
            _PagedCall(
                self.op.input_rows(batch, first, stop)[0],
                batch.page_table[first:stop],
                self._named(
                    actual_seq_lengths=_query_ends(batch, first, stop), actual_seq_lengths_kv=contexts[first:stop]
                ),
            )
            for first, stop in pairwise(sorted(cuts))
        ]

    def run(self, plan: list[_PagedCall], steps: Steps, *tensors: Tensor) -> Tensors:
        [step], q = steps, tensors[0].contiguous()
        shared = {"key": step.cache.keys.flatten(2), "value": step.cache.values.flatten(2), **self._options}
        if self.op.sinks:
            shared["learnable_sink"] = step.tensor("sinks")
        outputs = []
        for index, call in enumerate(plan):
            arguments = {"query": q[call.rows], "block_table": call.page_table, **shared}
            if self.platform.capturing:
                outputs.append(self._capture(arguments, call, index))
            else:
                outputs.append(self._operator(**arguments, **call.lengths)[0])
        return _joined(outputs)

    def _capture(self, arguments: dict[str, Any], call: _PagedCall, index: int) -> Tensor:
        """An update may not allocate, so the outputs and a workspace for any lengths are fixed here."""
        assert self.platform.capturing
        q = arguments["query"]
        out, unused_lse, workspace = torch.empty_like(q), q.new_empty(1), self._workspace(**arguments, **call.lengths)
        # The graph's pool keeps these addresses valid. Owning them would stop later layers from reusing the memory.
        weak = torch_npu._C._weak_ref_tensor
        fixed = arguments | {"query": weak(q), "workspace": weak(workspace), "out": [weak(out), weak(unused_lse)]}
        with self.platform.capturing.updatable(
            lambda batch: self._operator.out(**fixed, **batch.plan(self)[index].lengths)
        ):
            self._operator.out(**fixed, **call.lengths)
        return out


class _DenseCall(NamedTuple):
    rows: tuple[slice, ...]
    """Of q, k and v."""
    query_ends: list[int]
    key_ends: list[int]


class DenseAttention(AscendKernel):
    """The training operator, which unlike the fused one takes any head size and documents its window."""

    claims = (Claim(Attention, "causal", "window"),)
    chips = _CHIPS
    limits: ClassVar[Limits] = {"head_dim": range(1, 769), "heads": range(1, 257)}
    recorded_by = frozenset()

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        op = self.op
        self._options = {"head_num": op.heads, "input_layout": "TND", "scale": op.scale}
        if op.causal or op.window:
            self._options |= {"atten_mask": future_mask(platform.device), "sparse_mode": _CAUSAL}
        if op.window:
            self._options |= {"sparse_mode": _BAND, "pre_tockens": op.reach[0], "next_tockens": op.reach[1]}  # sic

    def plan(self, batch: Batch) -> list[_DenseCall]:
        return [
            _DenseCall(
                self.op.input_rows(batch, first, stop),
                _query_ends(batch, first, stop),
                batch.host_context_lens[first:stop].cumsum().tolist(),
            )
            for first, stop in real_runs(batch, _MOST_DENSE_SEQUENCES)
        ]

    def run(self, plan: list[_DenseCall], steps: Steps, *tensors: Tensor) -> Tensors:
        q = tensors[0]
        outputs = [self._attend(call, tensors) for call in plan]
        if sum(map(len, outputs)) == len(q):
            return _joined(outputs)
        padded = q.new_zeros(q.shape)
        for call, output in zip(plan, outputs, strict=True):
            padded[call.rows[0]] = output
        return (padded.flatten(1),)

    def _attend(self, call: _DenseCall, tensors: Tensors) -> Tensor:
        q, k, v = (x[rows].contiguous() for x, rows in zip(tensors, call.rows, strict=True))
        return torch_npu.npu_fusion_attention(
            q, k, v, actual_seq_qlen=call.query_ends, actual_seq_kvlen=call.key_ends, **self._options
        )[0]


class ScatterWrite(AscendKernel):
    claims = (Claim(CacheWrite, "page_size", "layers"),)
    chips = _CHIPS

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        for rows_and_pools in each_layer(steps[0], *tensors[1:]):
            # The default mode would write tiles, without complaint.
            torch_npu.npu_scatter_pa_kv_cache(*rows_and_pools, plan.slots, cache_mode="Norm")
        return tensors
