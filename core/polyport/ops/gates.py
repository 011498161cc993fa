"""Elementwise products with a gate or a weight."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.ops.base import Op, Step, Tensors
from polyport.ops.norms import rms_norm
from polyport.weights import Shape


@dataclass(frozen=True, kw_only=True)
class Gate(Op):
    """gate, x -> x * activation(gate). The gate's rows may have any stride, and x is contiguous."""

    name = "gate"
    inputs = 2

    heads: int
    head_dim: int
    activation: Literal["sigmoid", "silu"] = "sigmoid"
    eps: float | None = None
    """With this, each head of x is first RMS-normalised and multiplied by `weight`."""

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        gate, x = (each.float() for each in tensors)
        if self.eps is not None:
            x = rms_norm(x.unflatten(1, (self.heads, -1)), step.weights["weight"].data.float(), self.eps).flatten(1)
        return ((x * gate.sigmoid() * (gate if self.activation == "silu" else 1)).to(self.dtype),)

    def weight_shapes(self) -> dict[str, Shape]:
        return {} if self.eps is None else {"weight": (self.head_dim,)}

    def row_shapes(self) -> tuple[Shape, ...]:
        return (self.width,), (self.width,)

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        return self._random_view(batch.rows, self.width, generator), self._random((batch.rows, self.width), generator)

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, heads=4, head_dim=256)
        yield cls(dtype=dtype, heads=20, head_dim=128, activation="silu", eps=1e-6)
        yield cls(dtype=dtype, heads=3, head_dim=40, eps=0.5)


@dataclass(frozen=True, kw_only=True)
class Scale(Op):
    """x -> x * (1 + weight)."""

    name = "scale"

    width: int

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return ((tensors[0] * (1 + step.weights["weight"].data.float())).to(self.dtype),)

    def weight_shapes(self) -> dict[str, Shape]:
        return {"weight": (self.width,)}

    def row_shapes(self) -> tuple[Shape, ...]:
        return ((self.width,),)

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, width=2100)
