"""A whole vision tower on every rank of a stage, each taking some of a step's images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from polyport.group import Group
from polyport.platform import Platform
from polyport.vision.pictures import Picture
from polyport.vision.tower import Tower


class TowerByImages(Tower):
    def __init__(self, tower: Tower, group: Group, dtype: torch.dtype) -> None:
        super().__init__()
        self.whole, self._group, self._dtype = tower, group, dtype
        self.width, self.working_memory = tower.width, tower.working_memory

    def start(self, platform: Platform, replay: bool) -> None:
        self._device = platform.device
        self.whole.start(platform, replay)

    def encode(self, pictures: Sequence[Picture]) -> list[Tensor]:
        """The largest goes first, each to the rank with the least work so far."""
        work, owners = [0] * self._group.size, dict[Picture, int]()
        for picture in sorted(pictures, key=lambda each: -each.pixels.size):
            owners[picture] = work.index(min(work))
            work[owners[picture]] += picture.pixels.size
        own = [picture for picture in pictures if owners[picture] == self._group.rank]
        outputs = dict(zip(own, self.whole.encode(own), strict=True))
        for picture in (each for each in pictures if each not in outputs):
            outputs[picture] = torch.empty((len(picture.places), self.width), dtype=self._dtype, device=self._device)
        return [self._group.broadcast(outputs[picture], owners[picture]) for picture in pictures]
