"""The embeddings of a step's image tokens. A tower's outputs are kept by content, across chunks and requests."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from polyport.engine.answer import Answer
from polyport.engine.capacity import KEPT_IMAGE_ROWS
from polyport.engine.schedule import Chunk
from polyport.platform import Platform
from polyport.vision.pictures import Picture
from polyport.vision.tower import Tower

_Key = tuple[bytes, bytes]


class ImageRows:
    def __init__(self, tower: Tower, platform: Platform, max_rows: int, dtype: torch.dtype) -> None:
        self._tower, self._platform = tower, platform
        self.values = torch.empty((max_rows, tower.width), dtype=dtype, device=platform.device)
        self._kept: OrderedDict[_Key, Tensor] = OrderedDict()

    def fill(self, chunks: Sequence[Chunk[Answer]], first_rows: Sequence[int], rows: int) -> np.ndarray:
        """Put the step's embeddings into `values`, and return the mask of the rows that have one."""
        parts, pictures = dict[_Key, list[tuple[slice, np.ndarray]]](), {}
        for (answer, start, stop, _), first_row in zip(chunks, first_rows, strict=False):
            for picture in answer.pictures:
                span = slice(*np.searchsorted(picture.places, (start, stop)).tolist())
                if span.start < span.stop:
                    key = answer.salt, picture.digest
                    pictures[key] = picture
                    parts.setdefault(key, []).append((span, picture.places[span] + (first_row - start)))
        mask = np.zeros((rows, 1), bool)
        for group in self._in_groups(pictures):
            with self._platform.between_kernels():
                for key in group:
                    self._kept.move_to_end(key)
                    for span, targets in parts[key]:
                        self.values.index_copy_(0, self._platform.upload(targets), self._kept[key][span])
                        mask[targets] = True
        return mask

    def _in_groups(self, pictures: dict[_Key, Picture]) -> Iterator[list[_Key]]:
        """Each group is kept until the next is asked for. A step may use a few rows each of more than fit at once."""
        missing = {key: picture for key, picture in pictures.items() if key not in self._kept}
        yield [key for key in pictures if key not in missing]
        group, rows = dict[_Key, Picture](), 0
        for key, picture in missing.items():
            if group and rows + len(picture.places) > KEPT_IMAGE_ROWS:
                yield self._encode(group, rows)
                group, rows = {}, 0
            group[key], rows = picture, rows + len(picture.places)
        if group:
            yield self._encode(group, rows)

    def _encode(self, group: dict[_Key, Picture], rows: int) -> list[_Key]:
        excess = rows + sum(map(len, self._kept.values())) - KEPT_IMAGE_ROWS
        while excess > 0 and self._kept:
            excess -= len(self._kept.popitem(last=False)[1])
        self._kept.update(zip(group, self._tower.encode(list(group.values())), strict=True))
        return list(group)
