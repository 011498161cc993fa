"""Margins around a kernel's tensors, to show writes that stray."""

import torch
from torch import Tensor

_MARGIN = 4096
"""Elements. A power of two keeps each tensor's alignment."""


class Guards:
    """Floats are guarded by NaN, which also spoils a result that depends on a stray read."""

    def __init__(self) -> None:
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}

    def enclose(self, tensor: Tensor) -> Tensor:
        """A copy with the same strides. Views of one tensor stay views of one."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._buffers:
            whole = tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            margin = tensor.new_full((_MARGIN,), torch.nan if tensor.is_floating_point() else 0)
            # The original is kept, so that no other tensor takes its address.
            self._buffers[storage.data_ptr()] = torch.cat([margin, whole, margin]), whole
        buffer, _ = self._buffers[storage.data_ptr()]
        return buffer.as_strided(tensor.shape, tensor.stride(), _MARGIN + tensor.storage_offset())

    def intact(self) -> bool:
        margins = (margin for buffer, _ in self._buffers.values() for margin in (buffer[:_MARGIN], buffer[-_MARGIN:]))
        return all((margin.isnan() if margin.is_floating_point() else margin == 0).all() for margin in margins)
