"""What passes from a prompt's images to the engine."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Picture:
    """One image of a prompt, as its model's tower takes it."""

    digest: bytes
    """Of everything that shapes its embeddings."""
    pixels: np.ndarray
    """uint8 [frames, height, width, 3]. Attention stays within a frame."""
    places: np.ndarray
    """int64, ascending: the prompt's tokens that its embeddings replace."""
    levels: np.ndarray
    """float32 [2, 3]: each channel is multiplied by the first row, and the second is added."""
