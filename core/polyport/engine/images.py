"""The embeddings of a step's image tokens. A tower's outputs are kept by content, across chunks and requests."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from polyport.engine.answer import Answer
from polyport.engine.capacity import KEPT_IMAGE_ROWS
from polyport.engine.scheduler import Chunk
from polyport.platform import Platform
from polyport.vision.tower import Tower


class ImageRows:
    def __init__(self, tower: Tower, platform: Platform, max_rows: int, dtype: torch.dtype) -> None:
        self._tower, self._platform = tower, platform
        self.values = torch.empty((max_rows, tower.width), dtype=dtype, device=platform.device)
        self._kept: OrderedDict[tuple[bytes, bytes], Tensor] = OrderedDict()
        self._kept_rows = 0

    def fill(self, chunks: Sequence[Chunk[Answer]], first_rows: Sequence[int], rows: int) -> np.ndarray:
        """Put the step's embeddings into `values`, and return the mask of the rows that have one."""
        parts, pictures = [], {}
        for (answer, start, stop, _), first_row in zip(chunks, first_rows, strict=False):
            for picture in answer.pictures:
                span = slice(*np.searchsorted(picture.places, (start, stop)).tolist())
                if span.start < span.stop:
                    key = answer.salt, picture.digest
                    pictures[key] = picture
                    parts.append((key, span, picture.places[span] + (first_row - start)))
        if missing := [key for key in pictures if key not in self._kept]:
            encoded = self._tower.encode([pictures[key] for key in missing])
            self._kept.update(zip(missing, encoded, strict=True))
            self._kept_rows += sum(map(len, encoded))
        mask = np.zeros((rows, 1), bool)
        with self._platform.between_kernels():
            for key, span, targets in parts:
                self._kept.move_to_end(key)
                self.values.index_copy_(0, self._platform.upload(targets), self._kept[key][span])
                mask[targets] = True
        while pictures and self._kept_rows > KEPT_IMAGE_ROWS and next(iter(self._kept)) not in pictures:
            self._kept_rows -= len(self._kept.popitem(last=False)[1])
        return mask
