"""Ops that arrange the stack: the residual connection, and views."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.errors import OptionError
from polyport.ops.base import Op, Step, Tensors
from polyport.weights import Shape


@dataclass(frozen=True, kw_only=True)
class Keep(Op):
    """x -> residual, x. Both are the same tensor."""

    name = "keep"
    outputs = 2
    free = True

    width: int

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return tensors * 2

    def row_shapes(self) -> tuple[Shape, ...]:
        return ((self.width,),)


@dataclass(frozen=True, kw_only=True)
class Swap(Op):
    """x, y -> y, x."""

    name = "swap"
    inputs = 2
    outputs = 2
    free = True

    width: int

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return tensors[::-1]

    def row_shapes(self) -> tuple[Shape, ...]:
        return (self.width,), (self.width,)


@dataclass(frozen=True, kw_only=True)
class Split(Op):
    """x -> its first columns, the rest. Both are views."""

    name = "split_columns"
    outputs = 2
    free = True

    first: int
    rest: int

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return tensors[0].split_with_sizes((self.first, self.rest), 1)

    def row_shapes(self) -> tuple[Shape, ...]:
        return ((self.first + self.rest,),)


@dataclass(frozen=True, kw_only=True)
class Add(Op):
    """residual, x -> their sum. A kernel may overwrite the residual."""

    name = "add"
    in_place = True
    inputs = 2

    width: int

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        residual, x = tensors
        return (residual + x,)

    def row_shapes(self) -> tuple[Shape, ...]:
        return (self.width,), (self.width,)

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, width=200)


@dataclass(frozen=True, kw_only=True)
class HeadsOp(Op):
    """An op on q, k and v, each [rows, heads, channels]. Channels are adjacent; the other strides may be anything."""

    inputs = 3
    outputs = 3

    heads: int
    kv_heads: int
    head_dim: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.heads, self.kv_heads, self.head_dim) < 1 or self.heads % self.kv_heads:
            raise OptionError(f"{self.heads} heads of {self.head_dim} are not a multiple of {self.kv_heads} KV heads")

    def row_shapes(self) -> tuple[Shape, ...]:
        return tuple((heads, self.head_dim) for heads in (self.heads, self.kv_heads, self.kv_heads))

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        return self._split(self._random((batch.rows, self.packed_width), generator))

    @property
    def sizes(self) -> dict[str, Any]:
        """What the other ops on the same heads take."""
        return {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}

    @property
    def packed_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    def _split(self, packed: Tensor) -> Tensors:
        return packed.unflatten(1, (-1, self.head_dim)).split_with_sizes((self.heads, self.kv_heads, self.kv_heads), 1)


@dataclass(frozen=True, kw_only=True)
class SplitHeads(HeadsOp):
    """A fused projection's output -> q, k, v, as views of it."""

    name = "split"
    inputs = 1
    free = True

    strided: bool = False
    """Its input is some columns of a wider tensor."""
    only: Literal["q", "kv"] | None = None
    """The input holds just these. Views of them stand in for the rest, which nothing may then use."""

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        if self.only is None:
            return self._split(tensors[0])
        heads = tensors[0].unflatten(1, (-1, self.head_dim))
        first, last = heads[:, : self.kv_heads], heads[:, -self.kv_heads :]
        return (heads, first, first) if self.only == "q" else (first, first, last)

    def row_shapes(self) -> tuple[Shape, ...]:
        heads = {"q": self.heads, "kv": 2 * self.kv_heads, None: self.heads + 2 * self.kv_heads}[self.only]
        return ((heads * self.head_dim,),)

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        [(width,)] = self.row_shapes()
        view = self._random_view(batch.rows, width, generator)
        return (view if self.strided else view.contiguous(),)
