"""The gated delta rule. Its state is bfloat16 on A2 and A3, float32 on A5, and float16 on the 310P."""

from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import DeltaRule, Step
from polyport.platform import Platform
from polyport.registry.kernel import Limits, Ops, unless_in
from polyport_backends.ascend.kernel import AscendKernel
from polyport_backends.delta_rule import ChunkedDeltaRule, InPlaceDeltaRule, LibraryDeltaRule, real_query_lens
from polyport_backends.varlen import starts_of
from polyport_platforms.npu import Chip, NpuPlatform

_STATE_DTYPES = {Chip.A2: torch.bfloat16, Chip.A3: torch.bfloat16, Chip.A5: torch.float32, Chip.P310: torch.float16}
_MOST_ROWS = 8
"""Of one sequence, in the recurrent operator."""
_STRONG_DECAY = -40.0


class _DeltaRule(AscendKernel, LibraryDeltaRule):
    """Unless a subclass says otherwise, it calls the recurrent operator."""

    chips: ClassVar[tuple[Chip, ...]] = (Chip.A2, Chip.A3)
    operator_name = "torch_npu:npu_recurrent_gated_delta_rule"
    scale_name: ClassVar[str] = "scale"
    unused: ClassVar[dict[str, None]] = {}
    limits: ClassVar[Limits] = {
        "dtype": (torch.bfloat16,),
        "state_layout": ("VK",),
        "value_heads": range(1, 257),
        "key_dim": range(1, 513),
        "value_dim": range(1, 513),
    }

    @classmethod
    def further_objections(cls, op: DeltaRule, chip: Chip) -> Iterator[str]:
        return unless_in(op, "state_dtype", (_STATE_DTYPES[chip],))

    def prepared(self, step: Step, ba: Tensor, qkv: Tensor) -> dict[str, Tensor]:
        op, (q, k, v), (g, beta) = self.op, self.op.split(qkv), self.op.gates(step, ba)
        halves = {"query": op.normalised(q), "key": op.normalised(k), "value": v, "beta": beta}
        return {name: x.to(op.dtype).contiguous() for name, x in halves.items()} | {"g": g}

    def call(self, **arguments: Tensor) -> Any:
        return self.operator(**arguments, **{self.scale_name: self.scale}, **self.unused)


class _On310P(_DeltaRule):
    """CANN has no such operator for this chip. Huawei builds one into vllm-ascend."""

    chips = (Chip.P310,)
    operator_name = "torch:ops._C_ascend.npu_recurrent_gated_delta_rule_310"
    scale_name = "scale_value"
    unused: ClassVar[dict[str, None]] = {"gk": None, "num_accepted_tokens": None}
    limits = _DeltaRule.limits | {"dtype": (torch.float16,)}

    @classmethod
    def further_objections(cls, op: DeltaRule, chip: Chip) -> Iterator[str]:
        yield from super().further_objections(op, chip)
        try:
            if not import_module("vllm_ascend.utils").enable_custom_op():
                yield "vllm-ascend cannot load its operators"
        except Exception as error:
            yield f"needs vllm-ascend's build for the 310P: {error}"


class RecurrentDeltaRule(_DeltaRule, InPlaceDeltaRule):
    kinds = RowKind.DECODE | RowKind.VERIFY
    rows = range(1, _MOST_ROWS + 1)

    def indices(self, batch: Batch) -> tuple[np.ndarray, ...]:
        return real_query_lens(batch), batch.states.host_targets.clip(0)

    def update(self, step: Step, ba: Tensor, qkv: Tensor, *indices: Tensor) -> Tensor:
        lengths, slots = indices
        inputs = self.prepared(step, ba, qkv)
        return self.call(**inputs, state=step.state.data, actual_seq_lengths=lengths, ssm_state_indices=slots)


class ChunkDeltaRule(_DeltaRule, ChunkedDeltaRule):
    """It takes every kind of row, since the A5 has no recurrent operator."""

    chips = (Chip.A2, Chip.A3, Chip.A5)
    operator_name = "torch_npu:npu_chunk_gated_delta_rule"
    kinds = RowKind.ANY
    limits = _DeltaRule.limits | {"value_heads": range(1, 65), "key_dim": range(1, 129), "value_dim": range(1, 129)}
    recorded_by = frozenset()

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        if cast(NpuPlatform, platform).chip in cls.chips and ops[0].dtype in cls.limits["dtype"]:
            yield from cls._unless_strong_decay_works(platform)

    @classmethod
    def _unless_strong_decay_works(cls, platform: Platform) -> Iterator[str]:
        """Huawei documents that it may overflow, yet its own engine relies on it. So the installed CANN is asked."""

        def full(value: float, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
            return torch.full(shape, value, dtype=dtype, device=platform.device)

        size = 128
        try:
            out, _ = resolve_name(cls.operator_name)(
                *[full(size**-0.5, size, 1, size)] * 3,
                beta=full(0.5, size, 1),
                initial_state=full(0, 1, 1, size, size),
                actual_seq_lengths=full(size, 1, dtype=torch.int32),
                scale=1.0,
                g=full(_STRONG_DECAY, size, 1, dtype=torch.float32),
            )
            if not out.isfinite().all():
                yield "overflows where the log of the decay is below -1, as documented, and real models go far below"
        except (AttributeError, RuntimeError) as error:
            yield f"this CANN cannot run it: {error}"

    def describe(self, lengths: np.ndarray) -> Tensor:
        return self.platform.upload(lengths.astype(np.int32))

    def advance(self, lengths: Tensor, step: Step, ba: Tensor, qkv: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.call(**self.prepared(step, ba, qkv), initial_state=states, actual_seq_lengths=lengths)


class StepwiseDeltaRule(_DeltaRule, ChunkedDeltaRule):
    """Longer sequences through the recurrent operator, a few rows at a time."""

    kinds = RowKind.PROMPT | RowKind.VERIFY
    recorded_by = frozenset()

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._counts = torch.arange(2 * _MOST_ROWS, dtype=torch.int32, device=platform.device)
        self._ring = self._counts % _MOST_ROWS

    def describe(self, lengths: np.ndarray) -> list[int]:
        return starts_of(lengths).tolist()

    def advance(self, lengths: list[int], step: Step, ba: Tensor, qkv: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each row of a call needs a slot of its own. They form a ring, so a call starts where the last one ended."""
        inputs, ring, outputs = self.prepared(step, ba, qkv), states.new_empty(_MOST_ROWS, *states.shape[1:]), []
        for state, (start, stop) in zip(states, pairwise(lengths), strict=True):
            ring[0], slot = state, 0
            for first in range(start, stop, _MOST_ROWS):
                count = min(_MOST_ROWS, stop - first)
                own = {name: x[first : first + count] for name, x in inputs.items()}
                own["actual_seq_lengths"] = self._counts[count : count + 1]
                outputs.append(self.call(**own, state=ring, ssm_state_indices=self._ring[slot : slot + count]))
                slot = (slot + count - 1) % _MOST_ROWS
            state.copy_(ring[slot])
        return torch.cat(outputs), states


class RecurrentDeltaRule310P(_On310P, RecurrentDeltaRule):
    pass


class StepwiseDeltaRule310P(_On310P, StepwiseDeltaRule):
    pass
