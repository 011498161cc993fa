"""Pillow's work on a large image, cut into strips for several threads. The results are Pillow's own, to the bit."""

import hashlib
import math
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
_MOST_WHOLE_STRIPS = 8


def resize(image: Image.Image, size: Size, resample: Image.Resampling) -> Image.Image:
    """Pillow scales one axis and then the other, and rounds in between, so the two passes can be made apart."""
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
    """Pillow holds the GIL while it works out the filter's weights, which are as many as the axis is long.

    So it is best to cut that axis itself. That changes no weight if the scale is a binary fraction, with no rounding.
    """
    before, across = image.size[axis], image.size[1 - axis]

    def size(scaled: Any, other: int) -> Size:
        return (other, scaled) if axis else (scaled, other)

    def scale_part(start: int, stop: int) -> None:
        box = *size(start * before / length, 0), *size(stop * before / length, across)
        result.paste(image.resize(size(stop - start, across), resample, box), size(start, 0))

    def scale_strip(start: int, stop: int) -> None:
        strip = image.crop((*size(0, start), *size(before, stop)))
        result.paste(strip.resize(size(length, stop - start), resample), size(0, start))

    result = Image.new(image.mode, size(length, across), None)
    count = min(across * max(length, before) // _STRIP_PIXELS, _THREADS)
    denominator = length // math.gcd(length, before)
    if denominator.bit_count() == 1 and before * denominator < 2**24:  # a box is float32
        _each(scale_part, _strips(length, count))
    else:
        _each(scale_strip, _strips(across, min(count, _MOST_WHOLE_STRIPS)))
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
