"""Embedding, linear layers and activations. Their inputs are contiguous."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from polyport.batch import Batch
from polyport.ops.base import MatrixOp, Op, Step, Tensors
from polyport.quantization import CASES
from polyport.weights import Shape

Activation = Literal["silu", "gelu", "gelu_tanh"]
ACTIVATIONS = {
    "silu": partial(functional.silu),
    "gelu": partial(functional.gelu),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def _fewer(rows: int) -> int:
    """Keeps the remainder, so that a probe meets the same ragged last tile as the model will."""
    return min(rows, 4096 + rows % 256)


@dataclass(frozen=True, kw_only=True)
class Embedding(MatrixOp):
    """int64 token ids -> rows of the table."""

    name = "embedding"

    vocabulary: int
    width: int

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return (step.weights["weight"].rows(tensors[0]),)

    def weight_shapes(self) -> dict[str, Shape]:
        return {"weight": (self.vocabulary, self.width)}

    def row_shapes(self) -> tuple[Shape, ...]:
        return ((),)

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        return (torch.randint(self.vocabulary, (batch.rows,), generator=generator, device=generator.device),)

    def shrunk(self) -> Self:
        return replace(self, vocabulary=_fewer(self.vocabulary))

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, vocabulary=512, width=128)
        yield cls(dtype=dtype, vocabulary=77, width=50)
        yield from (cls(dtype=dtype, vocabulary=77, width=200, quantization=each) for each in CASES[:3])


@dataclass(frozen=True, kw_only=True)
class Linear(MatrixOp):
    """x -> (x @ weight.T + bias) * scale."""

    name = "linear"

    in_features: int
    out_features: int
    bias: bool = False
    scale: float = 1.0
    float32_output: bool = False
    """For logits, which 16 bits would round by as much as 0.1."""

    @property
    def output_dtype(self) -> torch.dtype:
        return torch.float32 if self.float32_output else self.dtype

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        y = functional.linear(tensors[0], step.weights["weight"].dense(), step.tensor("bias")).to(self.output_dtype)
        return (y if self.scale == 1 else y * self.scale,)

    def weight_shapes(self) -> dict[str, Shape]:
        return {"weight": (self.out_features, self.in_features)} | ({"bias": (self.out_features,)} if self.bias else {})

    def row_shapes(self) -> tuple[Shape, ...]:
        return ((self.in_features,),)

    def shrunk(self) -> Self:
        return replace(self, out_features=_fewer(self.out_features))

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, in_features=256, out_features=128)
        yield cls(dtype=dtype, in_features=2100, out_features=70, bias=True)
        yield cls(dtype=dtype, in_features=33, out_features=131, scale=0.25, float32_output=True)
        for each in CASES:
            yield cls(dtype=dtype, in_features=384, out_features=144, bias=True, quantization=each)
        for each in CASES[:3]:
            yield cls(dtype=dtype, in_features=150, out_features=70, scale=0.5, float32_output=True, quantization=each)


@dataclass(frozen=True, kw_only=True)
class GatedActivation(Op):
    """[gate, up] side by side -> activation(gate) * up."""

    name = "activation"

    width: int
    """Of the output."""
    activation: Activation = "silu"

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        gate, up = tensors[0].float().chunk(2, dim=1)
        return ((ACTIVATIONS[self.activation](gate) * up).to(self.dtype),)

    def row_shapes(self) -> tuple[Shape, ...]:
        return ((2 * self.width,),)

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, width=1100)
        yield cls(dtype=dtype, width=64, activation="gelu")
        yield cls(dtype=dtype, width=75, activation="gelu_tanh")


@dataclass(frozen=True, kw_only=True)
class PlainActivation(Op):
    """x -> activation(x)."""

    name = "plain_activation"

    width: int
    activation: Activation = "silu"

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return (ACTIVATIONS[self.activation](tensors[0].float()).to(self.dtype),)

    def row_shapes(self) -> tuple[Shape, ...]:
        return ((self.width,),)

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, width=2100, activation="gelu_tanh")
        yield cls(dtype=dtype, width=75, activation="gelu")
