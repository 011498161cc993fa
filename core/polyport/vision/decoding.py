"""From an image as users have it to upright RGB pixels. Limits are checked on the header, before any decoding."""

import base64
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from polyport.errors import RequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_BYTES = 2**26
MAX_PIXELS = 2**26
MAX_ASPECT_RATIO = 200
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""Not `exif_transpose`, which also rewrites the other tags, and fails on the odd ones that cameras leave."""


def open_image(source: Any) -> Image.Image:
    """A PIL image, a uint8 array, a file's bytes, a data URL or a path."""
    if isinstance(source, str | os.PathLike):
        source = read_data_url(source) if isinstance(source, str) and _is_url(source) else read_file(source)
    with _reporting_damage():
        if isinstance(source, bytes | bytearray):
            _check_bytes(len(source))
            source = Image.open(io.BytesIO(source), formats=FORMATS)
        elif isinstance(source, np.ndarray | torch.Tensor):
            source = _from_array(source)
    if not isinstance(source, Image.Image):
        raise RequestError(
            f"an image must be a PIL image, a uint8 array, bytes, a data URL or a path, not {type(source).__name__}"
        )
    _check_size(*source.size)
    return source


def decode(image: Image.Image) -> Image.Image:
    """What is transparent becomes white. An RGB image that needs nothing is returned itself."""
    with _reporting_damage():
        image.load()
        turn = None
        with suppress(Exception):  # damaged tags do not spoil the pixels
            turn = _UPRIGHTING.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        if image.mode.startswith("I"):  # `convert` would clip 16 bits
            values = np.asarray(image).clip(0, 65535)
            clear = values == image.info.get("transparency", -1)
            is_deep = image.mode.startswith("I;16") or values.max() > 255  # plain I does not state its range
            image = Image.fromarray(np.where(clear, 255, values >> 8 if is_deep else values).astype(np.uint8))
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != "RGB":
            image = image.convert("RGB")
        if turn is not None:
            image = image.transpose(turn)
            image.info.clear()  # or it would be turned again
        return image


def read_data_url(url: str) -> bytes:
    header, comma, _ = url[:256].lower().partition(",")
    if not (comma and header.startswith("data:") and header.endswith(";base64")):
        raise RequestError(
            f"an image's URL must begin like data:image/png;base64, since nothing is fetched. This is {url[:60]!r}"
        )
    _check_bytes((len(url) - len(header)) * 3 // 4 - 3)
    try:
        return base64.b64decode(url[len(header) + 1 :] + "==")
    except ValueError as error:
        raise RequestError(f"the image's data URL is not valid base64: {error}") from error


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise RequestError(f"cannot read the image {os.fspath(path)!r:.200}: {reason}") from error
    _check_bytes(len(data))
    return data


def _is_url(text: str) -> bool:
    return text[:8].lower().startswith(("data:", "http://", "https://", "file://"))


def _from_array(array: np.ndarray | torch.Tensor) -> Image.Image:
    channels_first = array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4)
    shape = (*array.shape[1:], array.shape[0]) if channels_first else tuple(array.shape)
    if array.dtype not in (np.uint8, torch.uint8) or len(shape) < 2 or shape[2:] not in ((), (1,), (3,), (4,)):
        raise RequestError(
            "an image array must be uint8 [height, width] with 1, 3 or 4 channels, "
            f"not {array.dtype} {list(array.shape)}"
        )
    _check_size(shape[1], shape[0])
    values = array.numpy(force=True) if isinstance(array, torch.Tensor) else array
    values = np.moveaxis(values, 0, 2) if channels_first else values
    return Image.fromarray(values[..., 0] if shape[2:] == (1,) else values)


def _check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise RequestError(f"the image's file is too large: the limit is {MAX_BYTES // 2**20} MiB")


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise RequestError(f"the image is too large: it is {width} x {height}, and the limit is {MAX_PIXELS} pixels")
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(
            f"the image is too thin: it is {width} x {height}, and the limit of the aspect ratio is {MAX_ASPECT_RATIO}"
        )


@contextmanager
def _reporting_damage() -> Iterator[None]:
    """Pillow's decoders raise errors of every kind."""
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError as error:
        raise RequestError(f"the image is damaged, or is none of {', '.join(FORMATS)}") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise RequestError(f"the image is too large: the limit is {MAX_PIXELS} pixels") from error
    except Exception as error:
        raise RequestError(f"the image is damaged: {error}") from error
