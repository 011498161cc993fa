"""Ops that arrange the stack: the residual connection, and the split into heads."""

from collections.abc import Iterator
from dataclasses import dataclass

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

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return self._split(tensors[0])

    def row_shapes(self) -> tuple[Shape, ...]:
        return ((self.packed_width,),)

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        return Op.example_inputs(self, batch, generator)
