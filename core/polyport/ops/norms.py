"""Normalisation, computed in float32."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.ops.base import Op, Step, Tensors
from polyport.ops.stack import HeadsOp
from polyport.weights import Shape


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


@dataclass(frozen=True, kw_only=True)
class Norm(Op):
    """x -> x / rms(x) * (weight + offset) + bias. With `subtract_mean`, this is layer norm."""

    name = "norm"

    width: int
    eps: float
    offset: float = 0.0
    """1 for weights stored around zero. Adding it to a 16-bit weight at load would lose precision."""
    subtract_mean: bool = False
    bias: bool = False

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        x = tensors[0].float()
        if self.subtract_mean:
            x = x - x.mean(-1, keepdim=True)
        y = rms_norm(x, step.weights["weight"].data.float() + self.offset, self.eps)
        return ((y + step.weights["bias"].data if self.bias else y).to(self.dtype),)

    def weight_shapes(self) -> dict[str, Shape]:
        return dict.fromkeys(("weight", "bias") if self.bias else ("weight",), (self.width,))

    def row_shapes(self) -> tuple[Shape, ...]:
        return ((self.width,),)

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, width=576, eps=1e-5)
        yield cls(dtype=dtype, width=50, eps=0.5, offset=1.0)
        yield cls(dtype=dtype, width=24, eps=1e-6, subtract_mean=True, bias=True)


@dataclass(frozen=True, kw_only=True)
class HeadNorm(HeadsOp):
    """q, k, v -> the same, with each head of q and k RMS-normalised. A kernel may overwrite q and k."""

    name = "head_norm"
    in_place = True

    eps: float
    offset: float = 0.0
    whole: bool = False
    """All of a row's heads are normalised as one, and each has gains of its own."""

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        def normalise(x: Tensor, gain: Tensor) -> Tensor:
            y = rms_norm(x.float().flatten(1 if self.whole else 2), gain.float() + self.offset, self.eps)
            return y.to(self.dtype).view(x.shape)

        q, k, v = tensors
        return normalise(q, step.weights["q"].data), normalise(k, step.weights["k"].data), v

    def weight_shapes(self) -> dict[str, Shape]:
        if self.whole:
            return {"q": (self.heads * self.head_dim,), "k": (self.kv_heads * self.head_dim,)}
        return {"q": (self.head_dim,), "k": (self.head_dim,)}

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, heads=4, kv_heads=2, head_dim=128, eps=1e-6)
        yield cls(dtype=dtype, heads=3, kv_heads=1, head_dim=72, eps=0.5, offset=1.0)
        yield cls(dtype=dtype, heads=4, kv_heads=2, head_dim=64, eps=1e-6, whole=True)
