"""An op is a frozen spec with its reference, its cases and its tolerance. A step is an op with its tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from polyport.adapters import Bank
from polyport.batch import Batch
from polyport.kv_cache import KVCache
from polyport.quantization import Quantization
from polyport.state import State
from polyport.weights import Shape, Weight

if TYPE_CHECKING:
    from polyport.group import Group
    from polyport.lora.vocabulary import TokenPatch

ROLES = ("decoder", "vision", "draft")
Tensors = tuple[Tensor, ...]


@dataclass(frozen=True, kw_only=True)
class Op:
    """What is known of an operation at load. A field with a default is an option that a kernel must claim.

    Ops work on a stack of tensors: each takes `inputs` from the top and leaves `outputs` there.
    """

    name: ClassVar[str]
    """What a pin calls it."""
    inputs: ClassVar[int] = 1
    outputs: ClassVar[int] = 1
    free: ClassVar[bool] = False
    """It only makes views, so it needs no kernel."""
    needs_kernel: ClassVar[bool] = True
    """Otherwise its reference is as fast as it needs to be."""
    collective: ClassVar[bool] = False
    """It talks to other ranks."""
    in_place: ClassVar[bool] = False
    """A kernel may overwrite the inputs that the docstring names."""
    per_sequence: ClassVar[bool] = False
    """Rows see other rows of their sequence. Each sequence may then go to its own kernel."""
    reference_waits: ClassVar[bool] = False
    """The reference moves data to or from the host, so a device graph cannot hold it."""

    dtype: torch.dtype
    role: str = "decoder"

    def __post_init__(self) -> None:
        for each in fields(self):
            if isinstance(value := getattr(self, each.name), list):  # a spec is a key
                object.__setattr__(self, each.name, tuple(value))

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        """The definition of the op, in plain PyTorch."""
        raise NotImplementedError

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        """Specs that every backend faces."""
        raise NotImplementedError

    @property
    def tolerance(self) -> float:
        """The largest error of a row, relative to that row's size."""
        return {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}[self.dtype]

    def row_shapes(self) -> tuple[Shape, ...]:
        """The shape of one row of each input."""
        raise NotImplementedError

    def weight_shapes(self) -> dict[str, Shape]:
        return {}

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.dtype

    def declare_weights(self) -> dict[str, Weight]:
        return {name: Weight(shape, self.weight_dtype) for name, shape in self.weight_shapes().items()}

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        return tuple(self._random((batch.rows, *shape), generator) for shape in self.row_shapes())

    def input_rows(self, batch: Batch, first: int, stop: int) -> tuple[slice, ...]:
        """The rows of each input that belong to sequences `first` up to `stop`."""
        return (slice(batch.host_query_starts[first], batch.host_query_starts[stop]),) * self.inputs

    def shrunk(self) -> Self:
        """A spec that is cheap to probe: a whole vocabulary is not, nor hundreds of experts."""
        return self

    def _random(self, shape: Shape, generator: torch.Generator) -> Tensor:
        return torch.randn(shape, generator=generator, device=generator.device).to(self.dtype)

    def _random_view(self, rows: int, width: int, generator: torch.Generator) -> Tensor:
        """Some columns of a wider tensor."""
        return self._random((rows, width + 48), generator)[:, 16 : 16 + width]


@dataclass(frozen=True, kw_only=True)
class MatrixOp(Op):
    """An op whose matrices may be kept in 8 bits. It is defined on the values that they stand for."""

    quantization: Quantization | None = None

    @property
    def tolerance(self) -> float:
        return math.hypot(super().tolerance, self.quantization.tolerance if self.quantization else 0)

    def declare_weights(self) -> dict[str, Weight]:
        weights = super().declare_weights()
        for weight in weights.values():
            weight.quantization = self.quantization if len(weight.shape) > 1 else None
        return weights


@dataclass(eq=False)
class Step:
    """An op at one place in a model, with the weights and the memory that it uses there."""

    op: Any
    weights: dict[str, Weight] = field(default_factory=dict)
    cache: KVCache = None  # type: ignore[assignment]  # only cache ops read it, and they always have one
    state: State = None  # type: ignore[assignment]  # the same, for recurrent ops
    bank: Bank = None  # type: ignore[assignment]  # and for LoRA
    group: Group = None  # type: ignore[assignment]  # and for collectives
    patches: Sequence[TokenPatch | None] = ()
    """By adapter slot."""

    def tensor(self, name: str) -> Tensor | None:
        """A weight's data in its agreed layout, or None if this op has no such weight."""
        return self.weights[name].data if name in self.weights else None
