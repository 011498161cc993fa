"""A weight, and the one layout in which its kernels agreed to read it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]
Sources = Mapping[str, int | Shape]
"""Checkpoint tensors that are laid end to end, each with its row count, or with its shape if its rows differ."""


@dataclass(frozen=True)
class WeightLayout:
    """Row-major, as checkpoints store it. A backend subclasses this to pack matrices its own way."""

    def staging(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Where the dense weight is put together before it is packed."""
        return torch.empty(shape, dtype=dtype, device=device)

    def pack(self, dense: Tensor) -> Tensor:
        return dense

    def unpack(self, packed: Tensor, shape: Shape) -> Tensor:
        return packed

    def rows(self, packed: Tensor, shape: Shape, indices: Tensor) -> Tensor:
        """Some rows of the dense matrix, for a tied embedding."""
        return packed.index_select(0, indices)


PLAIN = WeightLayout()


@dataclass(eq=False)
class Weight:
    """Declared with the model, given a layout by binding, and filled last."""

    shape: Shape
    dtype: torch.dtype
    sources: Sources = field(default_factory=dict)
    other_sources: Sources | None = None
    """Another way in which checkpoints store it."""
    take: Any = None
    """An index into the stacked sources, where the weight reorders their rows or is only a part of them."""
    layout: WeightLayout = PLAIN
    data: Tensor = field(init=False, repr=False)

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def stored_shapes(self, sources: Sources) -> dict[str, Shape]:
        return {name: (size, *self.shape[1:]) if isinstance(size, int) else size for name, size in sources.items()}

    def fill(self, dense: Tensor) -> None:
        self.data = self.layout.pack(dense)

    def fill_randomly(self, generator: torch.Generator) -> None:
        """Values that keep activations near 1: matrices scaled by their width, and vectors around 1."""
        mean, spread = (0.0, self.shape[-1] ** -0.5) if len(self.shape) > 1 else (1.0, 0.2)
        dense = self.layout.staging(self.shape, self.dtype, generator.device)
        self.fill(dense.normal_(mean, spread, generator=generator))

    def dense(self) -> Tensor:
        return self.layout.unpack(self.data, self.shape)

    def rows(self, indices: Tensor) -> Tensor:
        return self.layout.rows(self.data, self.shape, indices)

    def blocks(self, rows: range) -> Iterator[tuple[slice, Tensor]]:
        """These rows, a few at a time, each block with its place among them. Past the end, the last row repeats."""
        count = max(2**22 // self.shape[1], 1)
        for first in range(0, len(rows), count):
            own = rows[first : first + count]
            indices = torch.arange(own.start, own.stop, device=self.data.device).clamp(max=self.shape[0] - 1)
            yield slice(first, first + len(own)), self.rows(indices)
