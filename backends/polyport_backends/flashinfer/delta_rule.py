"""The gated delta rule. Its call for drafts wants as many rows of every sequence, so those go elsewhere."""

from collections.abc import Iterator

import torch
from torch import Tensor

from polyport.ops import Step
from polyport.platform import Platform
from polyport.registry.kernel import Ops
from polyport_backends.delta_rule import ONLY_128, ChunkedDeltaRule, InPlaceDeltaRule, packed
from polyport_backends.nvidia import unless_chip_in


class PromptDeltaRule(ChunkedDeltaRule):
    operator_name = "flashinfer.gdn_prefill:chunk_gated_delta_rule"
    limits = ONLY_128

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from unless_chip_in(platform, range(9, 11))
        yield from super().objections(ops, platform)

    def advance(self, lengths: Tensor, step: Step, ba: Tensor, qkv: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        op, (q, k, v), (g, beta) = self.op, self.op.split(qkv), self.op.gates(step, ba)
        q, k = (op.normalised(x).to(op.dtype) for x in (q, k))  # 0.6 ignores its own option for this
        return self.operator(
            q, k, *packed(v),
            g=g.exp(), beta=beta, scale=self.scale, initial_state=states, output_final_state=True, cu_seqlens=lengths,
        )  # fmt: skip


class DecodeDeltaRule(InPlaceDeltaRule):
    operator_name = "flashinfer.gdn_decode:gated_delta_rule_decode_pretranspose"
    limits = ONLY_128 | {"dtype": (torch.bfloat16,)}  # it rounds its output to that, whatever the inputs

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from unless_chip_in(platform, range(9, 13))
        yield from super().objections(ops, platform)

    def update(self, step: Step, ba: Tensor, qkv: Tensor, *indices: Tensor) -> Tensor:
        pool = {"state": None, "initial_state": step.state.data, "initial_state_indices": indices[0]}
        return self.operator(**self.single_rows(step, ba, qkv), **pool, scale=self.scale, use_qk_l2norm=True)[0]
