"""Pillow's work on a large image, cut into strips for several threads. The results are Pillow's own, to the bit."""

import hashlib
import os
import random
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image

Size = tuple[int, int]
"""Width and height."""

_THREADS = min(os.cpu_count() or 1, 16)
_STRIP_PIXELS = 2**17


def resize(image: Image.Image, size: Size, resample: Image.Resampling) -> Image.Image:
    """Pillow scales one axis and then the other, and rounds in between. So each pass can be cut along the other."""
    if image.height > 100 * image.width or resample is Image.Resampling.NEAREST:  # its versions differ on these
        return image.resize(size, resample)
    lost_width, lost_height = image.width - size[0], image.height - size[1]
    for axis in (1, 0) if lost_height > max(2 * lost_width, 0) and _may_scale_height_first() else (0, 1):
        if image.size[axis] != size[axis]:
            image = _scale_axis(image, axis, size[axis], resample)
    return image


def cut_frames(images: Sequence[Image.Image], frame: Size) -> np.ndarray:
    """uint8 [frames, height, width, 3]: the frames of each image, row by row."""
    width, height = frame
    corners = [
        (each, x, y) for each in images for y in range(0, each.height, height) for x in range(0, each.width, width)
    ]
    frames = np.empty((len(corners), height, width, 3), np.uint8)

    def copy(index: int, top: int, bottom: int) -> None:
        image, x, y = corners[index]
        frames[index, top:bottom] = np.asarray(image.crop((x, y + top, x + width, y + bottom)))

    strips = _strips(height, width * height // (2 * _STRIP_PIXELS))
    _each(copy, [(index, *strip) for index in range(len(corners)) for strip in strips])
    return frames


def digest_pixels(image: Image.Image) -> bytes:
    def digest(top: int, bottom: int) -> bytes:
        return hashlib.sha256(image.crop((0, top, image.width, bottom)).tobytes()).digest()

    parts = _each(digest, _strips(image.height, image.width * image.height // (2 * _STRIP_PIXELS)))
    return hashlib.sha256(b"".join([repr(image.size).encode(), *parts])).digest()


def _scale_axis(image: Image.Image, axis: int, length: int, resample: Image.Resampling) -> Image.Image:
    across = image.size[1 - axis]

    def along(scaled: int, other: int) -> Size:
        return (other, scaled) if axis else (scaled, other)

    result = Image.new(image.mode, along(length, across), None)

    def scale(start: int, stop: int) -> None:
        strip = image.crop((*along(0, start), *along(image.size[axis], stop)))
        result.paste(strip.resize(along(length, stop - start), resample), along(0, start))

    # Each strip works the filter's weights out again, so there are no more of them than threads.
    _each(scale, _strips(across, min(across * max(length, image.size[axis]) // _STRIP_PIXELS, _THREADS)))
    return result


@cache
def _may_scale_height_first() -> bool:
    """Newer versions of Pillow do, where the height shrinks more than twice as much as the width."""
    noise = Image.frombytes("L", (16, 64), random.Random(0).randbytes(16 * 64))
    return noise.resize((15, 16)) != noise.resize((15, 64)).resize((15, 16))


def _strips(length: int, count: int) -> list[tuple[int, int]]:
    count = min(max(count, 1), length)
    return list(pairwise(length * index // count for index in range(count + 1)))


def _each(function: Callable[..., Any], arguments: Sequence[Iterable[int]]) -> list[Any]:
    run = _threads(os.getpid()).map if len(arguments) > 1 else map
    return list(run(function, *zip(*arguments, strict=True)))


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since a fork leaves the threads behind."""
    return ThreadPoolExecutor(_THREADS, "polyport-images")
