"""Matrices kept in 8 bits: each value times the scale of its block."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Quantization:
    """Scales are [rows, blocks]. Any that a checkpoint shares among rows are repeated, so rows can move freely."""

    dtype: torch.dtype
    block: int | None = None
    """The columns that share a scale, or None for a whole row. The last block may be short."""
    rounds_inputs: bool = True
    """A kernel may round its inputs to the same type, with scales that it finds from their values."""
    scale_dtype: torch.dtype = torch.float32

    @property
    def tolerance(self) -> float:
        """The error of a product that comes from rounding its inputs."""
        return (0.06 if self.dtype.is_floating_point else 0.02) * self.rounds_inputs

    def blocks(self, columns: int) -> int:
        return -(-columns // (self.block or columns))

    def encode(self, dense: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest values, under scales that make each block's largest just fit."""
        (rows, columns), is_float = dense.shape, self.dtype.is_floating_point
        largest = torch.finfo(self.dtype).max if is_float else torch.iinfo(self.dtype).max
        values = torch.empty_like(dense, dtype=self.dtype)
        scales = dense.new_empty((rows, self.blocks(columns)), dtype=self.scale_dtype)
        for own, own_values, own_scales in zip(*_in_pieces(dense, values, scales), strict=True):
            blocks = self._in_blocks(own)  # a copy, changed in place: more of them would fragment the heap
            own_scales.copy_(blocks.amax(2).maximum(-blocks.amin(2)).clamp(min=1e-30) / largest)
            exact = blocks.div_(own_scales[:, :, None]).clamp_(-largest, largest).flatten(1)[:, :columns]
            own_values.copy_(exact if is_float else exact.round_())
        return values, scales

    def decode(self, values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        dense = torch.empty_like(values, dtype=dtype)
        for own_values, own_scales, own in zip(*_in_pieces(values, scales, dense), strict=True):
            own.copy_((self._in_blocks(own_values) * own_scales[:, :, None]).flatten(1)[:, : values.shape[1]])
        return dense

    def _in_blocks(self, matrix: Tensor) -> Tensor:
        block = self.block or matrix.shape[1]
        padded = matrix.new_zeros((len(matrix), self.blocks(matrix.shape[1]) * block), dtype=torch.float32)
        padded[:, : matrix.shape[1]] = matrix
        return padded.unflatten(1, (-1, block))


def _in_pieces(*matrices: Tensor) -> list[tuple[Tensor, ...]]:
    """A few rows at a time, since float32 copies of a whole matrix would be large."""
    return [matrix.split(max(_VALUES_AT_ONCE // matrices[0].shape[1], 1)) for matrix in matrices]


SCHEMES = {"fp8": Quantization(FP8), "int8": Quantization(torch.int8, block=32, scale_dtype=torch.bfloat16)}
"""What the option `quantization` makes of 16-bit weights."""
CASES = (*SCHEMES.values(), Quantization(FP8, block=128), Quantization(FP8, rounds_inputs=False))
