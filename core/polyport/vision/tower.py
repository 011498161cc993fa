"""What the engine needs of a vision tower."""

from collections.abc import Sequence

from torch import Tensor, nn

from polyport.platform import Platform
from polyport.vision.pictures import Picture


class Tower(nn.Module):
    width: int
    """Of its embeddings."""
    working_memory: int
    """An upper estimate of the bytes that `encode` allocates."""

    def start(self, platform: Platform, replay: bool) -> None:
        """Called once, with the weights loaded."""
        raise NotImplementedError

    def encode(self, pictures: Sequence[Picture]) -> list[Tensor]:
        """For each, a tensor of its own with one row for each of its places. It does not wait on the device."""
        raise NotImplementedError
