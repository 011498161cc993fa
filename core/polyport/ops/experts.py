"""A mixture of gated MLPs, of which each row takes a few."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.errors import OptionError
from polyport.ops.base import MatrixOp, Op, Step, Tensors
from polyport.ops.dense import ACTIVATIONS, Activation
from polyport.quantization import CASES
from polyport.weights import Shape


@dataclass(frozen=True, kw_only=True)
class Experts(MatrixOp):
    """[the shared expert's output,] x, float32 router logits -> the weighted sum of the experts' outputs.

    Inputs are contiguous. A row takes the `top_k` experts with the largest logits, the lowest index among equals, and
    weights them by the softmax of the logits. Even NaN must choose experts that exist.
    `gate_up` holds each expert's gate rows and then its up rows, and `down` each expert's rows.
    """

    name = "experts"
    reference_waits = True

    width: int
    inner: int
    experts: int
    top_k: int
    activation: Activation = "silu"
    renormalise: bool = True
    """The chosen experts' weights add up to 1."""
    shared: bool = False
    """One more logit comes last. Its sigmoid weights the shared expert's output."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k > self.experts:
            raise OptionError(f"a token cannot take {self.top_k} of {self.experts} experts")

    @property
    def inputs(self) -> int:  # type: ignore[override]
        return 2 + self.shared

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        x, logits = tensors[-2:]
        routed = logits[:, : self.experts]
        chosen = routed.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
        shares = routed.gather(1, chosen).softmax(1) if self.renormalise else routed.softmax(1).gather(1, chosen)
        y = tensors[0] * logits[:, -1:].sigmoid() if self.shared else x.new_zeros(x.shape, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            gate_up, down = (
                step.weights[name].rows(torch.arange(expert * count, (expert + 1) * count, device=x.device))
                for name, count in (("gate_up", 2 * self.inner), ("down", self.width))
            )
            rows, places = (chosen == expert).nonzero().T
            gate, up = (x[rows] @ gate_up.T).float().chunk(2, dim=1)
            y[rows] += ((ACTIVATIONS[self.activation](gate) * up).to(self.dtype) @ down.T) * shares[rows, places, None]
        return (y.to(self.dtype),)

    def weight_shapes(self) -> dict[str, Shape]:
        return {"gate_up": (self.experts * 2 * self.inner, self.width), "down": (self.experts * self.width, self.inner)}

    def row_shapes(self) -> tuple[Shape, ...]:
        return *[(self.width,)] * (1 + self.shared), (self.experts + self.shared,)

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        *rest, logits = super().example_inputs(batch, generator)
        logits = (4 * logits.float()).round() / 2  # with ties
        logits[:, 1] += 4  # one expert is busy, and one idle
        logits[:, 0] -= 30
        return *rest, logits

    def shrunk(self) -> Self:
        return replace(self, experts=min(self.experts, self.top_k + 8))

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, width=128, inner=64, experts=8, top_k=2)
        yield cls(dtype=dtype, width=64, inner=96, experts=20, top_k=4, shared=True)
        yield cls(dtype=dtype, width=50, inner=21, experts=5, top_k=3, activation="gelu_tanh", renormalise=False)
        yield from (cls(dtype=dtype, width=256, inner=160, experts=4, top_k=2, quantization=each) for each in CASES[:3])
