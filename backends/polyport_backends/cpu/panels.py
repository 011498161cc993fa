"""Matrices packed in panels of 32 rows, and what native code knows of one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor
from torch.nn import functional

from polyport.platform import Platform
from polyport.quantization import FP8, SCHEMES
from polyport.weights import Shape, Weight, WeightLayout
from polyport_backends.cpu.kernel import ELEMENTS, address, stored_dtype
from polyport_backends.cpu.operands import BYTE_BIAS, MOST_BYTES, MOST_WORDS, operand_element, panel_group
from polyport_backends.cpu.vectors import LANES
from polyport_platforms.cpu import CpuPlatform
from polyport_platforms.cpu.arena import Arena, mapped

PANEL = 2 * LANES
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Panels(WeightLayout):
    """[panel, depth / group, 32 rows of the weight, group], padded with zeros. Scales are [panel, block, 32 rows]."""

    arena: Arena = field(compare=False, repr=False)
    group: int

    @classmethod
    def of(cls, op: Any, platform: Platform, *more: Any) -> Self:
        return cls(cast(CpuPlatform, platform).arena, panel_group(*_elements(op)), *more)

    def staging(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.from_numpy(mapped(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    def pack(self, dense: Tensor) -> Tensor:
        bits = dense.view(_WORDS[dense.itemsize])
        packed = self._in_panels(bits, _padded_depth(dense.shape[1], dense.dtype), self.group)
        return (packed.bitwise_xor_(-BYTE_BIAS) if self.group == 4 else packed).view(dense.dtype)

    def pack_scales(self, scales: Tensor) -> Tensor:
        return self._in_panels(scales, scales.shape[1], 1)

    def _in_panels(self, matrix: Tensor, depth: int, group: int) -> Tensor:
        padding = (0, depth - matrix.shape[1], 0, -matrix.shape[0] % PANEL)
        padded = functional.pad(matrix, padding) if any(padding) else matrix.contiguous()
        panels = padded.view(_WORDS[group * matrix.itemsize]).unflatten(0, (-1, PANEL)).transpose(1, 2)
        return self.arena.empty(panels.shape, panels.dtype).copy_(panels).unsqueeze(3).view(matrix.dtype)

    def unpack(self, packed: Tensor, shape: Shape) -> Tensor:
        return self._unbiased(packed.transpose(1, 2).flatten(2).flatten(0, 1)[: shape[0], : shape[1]])

    def rows(self, packed: Tensor, shape: Shape, indices: Tensor) -> Tensor:
        return self._unbiased(self.scale_rows(packed, shape, indices)[:, : shape[1]].contiguous())

    def scale_rows(self, packed: Tensor, shape: Shape, indices: Tensor) -> Tensor:
        return packed[indices // PANEL, :, indices % PANEL].flatten(1)

    def _unbiased(self, values: Tensor) -> Tensor:
        return values ^ -BYTE_BIAS if self.group == 4 else values


def _elements(op: Any) -> tuple[Any, Any]:
    return ELEMENTS[op.dtype], ELEMENTS.get(stored_dtype(op), ELEMENTS[FP8])


def _padded_depth(depth: int, dtype: torch.dtype) -> int:
    return depth + -depth % (PANEL if dtype.itemsize == 1 else 2 if dtype == torch.bfloat16 else 1)


def quantization_objections(op: Any) -> Iterator[str]:
    scheme = op.quantization
    if scheme and scheme.dtype == FP8:
        block = scheme.block or PANEL
        if scheme.scale_dtype != torch.float32 or block % LANES or math.lcm(block, PANEL) > MOST_WORDS:
            yield f"needs float32 scales, for whole rows or for short blocks of a multiple of {LANES} columns"
    elif scheme not in (None, SCHEMES["int8"]):
        yield f"takes integers only as {SCHEMES['int8']}"


class Matrix(NamedTuple):
    """A packed weight. Its depth is multiplied a stretch at a time, which is what one row of an operand holds."""

    values: int
    scales: int
    depth: int
    """With its padding."""
    stretch: int
    block: int
    """The columns that share a scale."""
    blocks: int
    scale_bytes: int
    """Of one block of a panel."""

    @classmethod
    def shaped(cls, op: Any, depth: int) -> Self:
        """All but the addresses, which differ among layers."""
        scheme, padded, element = (
            op.quantization,
            _padded_depth(depth, stored_dtype(op)),
            operand_element(*_elements(op)),
        )
        most = min(MOST_WORDS * 32 // element.bitwidth, MOST_BYTES)
        stretch = even_share(padded, most, math.lcm((scheme and scheme.block) or 1, PANEL))
        if scheme is None:
            return cls(0, 0, padded, stretch, padded, 0, 0)
        return cls(
            0, 0, padded, stretch, scheme.block or padded, scheme.blocks(depth), PANEL * scheme.scale_dtype.itemsize
        )

    def holding(self, weight: Weight) -> tuple[int, ...]:
        return weight.data.data_ptr(), address(weight.scales), *self[2:]

    @property
    def stretches(self) -> int:
        return -(-self.depth // self.stretch)


def even_share(total: int, most: int, multiple: int) -> int:
    """The size that cuts `total` into the fewest, nearly equal parts."""
    parts = -(-total // (most - most % multiple))
    return -(-total // (parts * multiple)) * multiple
