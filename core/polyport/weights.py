"""A weight, and the one layout in which its kernels agreed to read it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from polyport.quantization import Quantization

Shape = tuple[int, ...]
Sources = Mapping[str, int | Shape]
"""Checkpoint tensors that are laid end to end, each with its row count, or with its shape if its rows differ."""


class Selection(NamedTuple):
    """Indices into a matrix, or into a vector by its rows. None takes all, and -1 takes zeros."""

    rows: Tensor | None = None
    columns: Tensor | None = None

    def within(self, outer: "Selection") -> "Selection":
        """The same, as indices into what `outer` selects from."""
        return Selection(*(_within(own, other) for own, other in zip(self, outer, strict=True)))


def _within(own: Tensor | None, outer: Tensor | None) -> Tensor | None:
    if own is None or outer is None:
        return outer if own is None else own
    return outer[own].where(own >= 0, -1)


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

    def pack_scales(self, scales: Tensor) -> Tensor:
        """Those of a matrix in 8 bits, from [rows, blocks]."""
        return scales

    def scale_rows(self, packed: Tensor, shape: Shape, indices: Tensor) -> Tensor:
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
    take: Selection = Selection()
    """Of the stacked sources, where the weight reorders their rows or has only some of their columns."""
    whole: "Weight | None" = None
    """If this is one rank's part of a weight: that weight, and which `share` of it."""
    share: Selection = Selection()
    layout: WeightLayout = PLAIN
    quantization: Quantization | None = None
    """If so, `data` has its type, and `dtype` is that of `dense` and `rows`."""
    data: Tensor = field(init=False, repr=False)
    scales: Tensor | None = field(default=None, init=False, repr=False)
    """As the layout packs them."""

    @property
    def nbytes(self) -> int:
        if self.quantization:
            scale_bytes = self.quantization.blocks(self.shape[1]) * self.quantization.scale_dtype.itemsize
            return self.shape[0] * (self.shape[1] + scale_bytes)
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def shared(self, share: Selection) -> "Weight":
        shape = tuple(size if own is None else len(own) for size, own in zip(self.shape, share, strict=False))
        return Weight(shape, self.dtype, whole=self, share=share, quantization=self.quantization)

    def stored_shapes(self, sources: Sources) -> dict[str, Shape]:
        return {name: (size, *self.shape[1:]) if isinstance(size, int) else size for name, size in sources.items()}

    def fill(self, dense: Tensor) -> None:
        if self.quantization:
            self.fill_encoded(*self.quantization.encode(dense))
        else:
            self.data = self.layout.pack(dense)

    def fill_encoded(self, values: Tensor, scales: Tensor) -> None:
        self.data, self.scales = self.layout.pack(values), self.layout.pack_scales(scales)

    def fill_randomly(self, generator: torch.Generator) -> None:
        self.fill(randomise(self.layout.staging(self.shape, self.dtype, generator.device), generator))

    def dense(self) -> Tensor:
        return self._decoded(self.layout.unpack(self.data, self.shape))

    def rows(self, indices: Tensor) -> Tensor:
        return self._decoded(self.layout.rows(self.data, self.shape, indices), indices)

    def _decoded(self, values: Tensor, rows: Tensor | None = None) -> Tensor:
        if self.quantization is None or self.scales is None:
            return values
        rows = torch.arange(self.shape[0], device=values.device) if rows is None else rows
        return self.quantization.decode(values, self.layout.scale_rows(self.scales, self.shape, rows), self.dtype)

    def blocks(self, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """These rows, a few at a time, each block with its place among them. Any outside the matrix is clamped."""
        count = max(2**22 // self.shape[1], 1)
        for first in range(0, len(rows), count):
            own = rows[first : first + count].clamp(0, self.shape[0] - 1)
            yield slice(first, first + len(own)), self.rows(own.to(self.data.device))


def randomise(dense: Tensor, generator: torch.Generator) -> Tensor:
    """Values that keep activations near 1: matrices scaled by their width, and vectors around 1."""
    mean, spread = (0.0, dense.shape[-1] ** -0.5) if dense.ndim > 1 else (1.0, 0.2)
    return dense.normal_(mean, spread, generator=generator)
