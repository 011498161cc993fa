"""Getting a step's arrays to the device: in one copy, and always to the same addresses."""

from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from polyport.platform import Platform

_ALIGNMENT = 64
Signature = tuple[tuple[np.dtype, tuple[int, ...]], ...]


class Staging:
    def __init__(self, platform: Platform, capacity: int) -> None:
        self._platform = platform
        self._buffer = torch.empty(capacity, dtype=torch.uint8, device=platform.device)
        self._places = lru_cache(maxsize=1024)(self._find_places)

    @classmethod
    def send_once(cls, platform: Platform, arrays: list[np.ndarray]) -> list[Tensor]:
        """To new memory, of any size."""
        return cls(platform, sum(array.nbytes + _ALIGNMENT for array in arrays)).send(*arrays)

    def send(self, *arrays: np.ndarray) -> list[Tensor]:
        """Arrays of the same shapes land in the same tensors, which is what a recording reads.

        The device copies in order, so the step in flight is done with the old values before they change.
        """
        offsets, target, tensors = self._places(tuple((array.dtype, array.shape) for array in arrays))
        host = self._platform.host_buffer(offsets[-1])
        memory = host.numpy().data
        for array, offset in zip(arrays, offsets, strict=False):
            memory[offset : offset + array.nbytes] = array.tobytes()
        target.copy_(host, non_blocking=True)
        return tensors

    def _find_places(self, signature: Signature) -> tuple[list[int], Tensor, list[Tensor]]:
        models = [torch.from_numpy(np.zeros(shape, dtype)) for dtype, shape in signature]
        offsets = [0, *accumulate(-(-model.nbytes // _ALIGNMENT) * _ALIGNMENT for model in models)]
        tensors = [
            self._buffer[offset : offset + model.nbytes].view(model.dtype).view(model.shape)
            for model, offset in zip(models, offsets, strict=False)
        ]
        return offsets, self._buffer[: offsets[-1]], tensors
