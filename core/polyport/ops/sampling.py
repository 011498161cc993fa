"""Choosing the next token."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.ops.base import Op, Step, Tensors
from polyport.weights import Shape

MIX_FIRST, MIX_SECOND = 0x21F0AAAD, 0x735A2D97
"""The multipliers of the 32-bit hash behind the noise."""
_EXAMPLE_SETTINGS = (
    (0.7, 20, 0.8, 0), (0, 0, 1, 0), (1, 0, 1, 0), (2, 5, 1, 0), (1.5, 0, 0.4, 0), (3, 0, 1, 0.3), (1, 1, 1, 0),
    (1, 1e9, 1e-6, 0), (0, 3, 0.5, 0.1), (1e-4, 0, 1, 1), (4, 90, 0.9, 0.05),
)  # fmt: skip


def _mix(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * MIX_FIRST & 0xFFFFFFFF
    x = (x ^ x >> 15) * MIX_SECOND & 0xFFFFFFFF
    return x ^ x >> 15


def gumbel_noise(keys: Tensor, vocabulary: int) -> Tensor:
    """[rows, vocabulary], a function of the row's key and the token alone. It lies between -2.8 and 22.9."""
    tokens = torch.arange(vocabulary, device=keys.device)
    low, high = keys[:, None] & 0xFFFFFFFF, keys[:, None] >> 32 & 0xFFFFFFFF
    uniform = ((_mix(_mix(tokens ^ low) ^ high).float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-23)
    # Winners come from the uniforms nearest 0, where float32 is finest.
    return -torch.log(-torch.log1p(-uniform))


@dataclass(frozen=True, kw_only=True)
class Sample(Op):
    """float32 logits, float32 settings, int64 keys -> int64 token ids.

    A row's settings are (temperature, top_k, top_p, min_p), applied in that order; 0, 0, 1 and 0 switch each off.
    Each filter keeps tokens that tie with the last one it keeps. The winner has the largest logit / temperature plus
    `gumbel_noise`, and the lowest id among equals. So a draw depends on nothing but its own row and key, and a small
    change in the logits seldom changes it. Logits may be -inf. Even NaN must give an id inside the vocabulary.
    """

    name = "sample"
    inputs = 3

    vocabulary: int

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        logits, settings, keys = tensors
        temperature, top_k, top_p, min_p = settings.T[:, :, None]
        scores = (logits - logits.amax(1, keepdim=True)) / temperature.where(temperature > 0, 1.0)
        ranked = scores.sort(descending=True).values
        kth = ranked.gather(1, top_k.where(top_k > 0, self.vocabulary).clamp(max=self.vocabulary).long() - 1)
        shares = ranked.masked_fill(ranked < kth, -torch.inf).softmax(1)
        in_nucleus = (shares.cumsum(1) - shares < top_p) | (top_p >= 1)
        floor = torch.stack([kth, ranked.masked_fill(~in_nucleus, torch.inf).amin(1, keepdim=True), min_p.log()])
        noise = gumbel_noise(keys, self.vocabulary) * (temperature > 0)
        return ((scores + noise).masked_fill(scores < floor.amax(0), -torch.inf).argmax(1),)

    @property
    def tolerance(self) -> float:
        return 0.0

    def row_shapes(self) -> tuple[Shape, ...]:
        return (self.vocabulary,), (4,), ()

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        device = generator.device
        settings = torch.tensor(
            [_EXAMPLE_SETTINGS[row % len(_EXAMPLE_SETTINGS)] for row in range(batch.rows)], device=device
        )
        logits = 2 * torch.randn(batch.rows, self.vocabulary, generator=generator, device=device)
        logits[:, 1::7] = -torch.inf
        return logits, settings, torch.randint(-(2**62), 2**62, (batch.rows,), generator=generator, device=device)

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, vocabulary=101)
        yield cls(dtype=dtype, vocabulary=9000)
