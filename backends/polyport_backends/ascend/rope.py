"""Rotary embedding. No one operator serves every chip and style."""

from collections.abc import Iterator
from typing import ClassVar

import torch
import torch_npu
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Rope, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Limits, Ops
from polyport_backends.ascend.kernel import AscendKernel
from polyport_backends.per_token import ANY_ROPE, PairRope, table_positions
from polyport_platforms.npu import Chip

_ALIGNED = range(32, 1025, 32)


class _FromTable(AscendKernel, PairRope):
    """The operator looks positions up for itself, in rows that hold cos and then sin."""

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._table = torch.cat(self.op.table(platform.device), 1).to(self.op.dtype)

    def plan(self, batch: Batch) -> Tensor:
        return table_positions(self.op, batch)


class TableRope(_FromTable):
    claims = (ANY_ROPE,)
    chips = (Chip.A2, Chip.A3)
    limits: ClassVar[Limits] = {
        "head_dim": _ALIGNED,
        "sections": (None, (16, 24, 24), (24, 20, 20), (8, 12, 12)),
    }

    @classmethod
    def further_objections(cls, op: Rope, chip: Chip) -> Iterator[str]:
        if 2 * op.pairs not in _ALIGNED:
            yield "rotates only multiples of 32 channels"

    def turn(self, plan: Tensor, q: Tensor, k: Tensor) -> Tensors:
        op = self.op
        new_q, new_k = torch_npu.npu_mrope(
            plan,
            q.flatten(1),
            k.flatten(1),
            self._table,
            op.head_dim,
            mrope_section=list(op.sections or (0, 0, 0)),
            rotary_mode="interleaved" if op.interleaved else "half",
            cache_mode="interleave" if op.sections and op.interleaved_sections else "default",
        )
        return new_q.view(q.shape), new_k.view(k.shape)


class Rope310P(_FromTable):
    claims = (Claim(Rope, "interleaved", "scaling", "only"),)
    chips = (Chip.P310,)
    limits: ClassVar[Limits] = {"head_dim": _ALIGNED}

    def turn(self, plan: Tensor, q: Tensor, k: Tensor) -> Tensors:
        op, q, k = self.op, q.contiguous(), k.contiguous()
        torch_npu._npu_rotary_embedding(plan, q.flatten(1), k.flatten(1), op.head_dim, self._table, not op.interleaved)
        return q, k


class GatheredRope(AscendKernel, PairRope):
    """Each row's cos and sin are looked up once per step, so any sections will do."""

    claims = (ANY_ROPE,)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        op = self.op
        pairs = torch.arange(op.pairs)
        pair_of_channel = pairs.repeat_interleave(2) if op.interleaved else pairs.repeat(2)
        self._axes = op.axes()[pair_of_channel].to(platform.device)
        columns = pair_of_channel.to(platform.device)
        self._tables = [table.to(op.dtype).index_select(1, columns) for table in op.table(platform.device)]

    @classmethod
    def further_objections(cls, op: Rope, chip: Chip) -> Iterator[str]:
        if chip is Chip.A5:
            if op.pairs > 512:
                yield "rotates at most 1024 channels"
        elif op.interleaved or op.pairs not in (32, 64):
            yield "rotates only 64 or 128 channels, not interleaved, on this chip"

    def plan(self, batch: Batch) -> list[Tensor]:
        positions = torch.atleast_2d(batch.positions).T.index_select(1, self._axes)
        return [table.gather(0, positions)[None, :, None] for table in self._tables]

    def turn(self, plan: list[Tensor], q: Tensor, k: Tensor) -> Tensors:
        op = self.op
        width = 2 * op.pairs
        new_q, new_k = torch_npu.npu_apply_rotary_pos_emb(
            *(x[None, ..., :width].contiguous() for x in (q, k)),
            *plan,
            layout="BSND",
            rotary_mode="interleave" if op.interleaved else "half",  # not the word that npu_mrope takes
        )
        if width == op.head_dim:
            return new_q[0], new_k[0]
        q[..., :width], k[..., :width] = new_q[0], new_k[0]
        return q, k
