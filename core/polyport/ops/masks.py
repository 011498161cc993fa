"""Ruling tokens out before sampling."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.ops.base import Op, Step, Tensors
from polyport.weights import Shape


@dataclass(frozen=True, kw_only=True)
class TokenMask(Op):
    """float32 logits, int64 index of each row's mask, int32 masks -> the logits, which may be overwritten.

    Token t is allowed if bit t % 32 of word t // 32 is set, and otherwise gets -inf. A row of index -1 has no mask.
    """

    name = "token_mask"
    inputs = 3
    in_place = True

    vocabulary: int

    @property
    def words(self) -> int:
        return -(-self.vocabulary // 32)

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        logits, indices, masks = tensors
        bits = (masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device)) & 1
        banned = (bits == 0).flatten(1)[indices.clamp(min=0), : self.vocabulary]
        return (logits.masked_fill(banned & (indices >= 0)[:, None], -torch.inf),)

    @property
    def tolerance(self) -> float:
        return 0.0

    def row_shapes(self) -> tuple[Shape, ...]:
        return (self.vocabulary,), (), (self.words,)

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        device = generator.device
        masks = torch.randint(-(2**31), 2**31, (3, self.words), generator=generator, device=device).int()
        masks[:, 1::3], masks[:, 2::5] = -1, 0
        logits = torch.randn(batch.rows, self.vocabulary, generator=generator, device=device)
        return logits, 2 - torch.arange(batch.rows, device=device) % 4, masks

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, vocabulary=101)
        yield cls(dtype=dtype, vocabulary=9000)
