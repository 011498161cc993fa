"""Putting images into a prompt: each placeholder grows into its image's tokens. This needs no weights or device."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from hashlib import sha256
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from polyport.checkpoint.files import ModelFiles, reporting
from polyport.errors import CheckpointError, RequestError
from polyport.fields import is_integer
from polyport.vision.decoding import MAX_PIXELS, decode, open_image
from polyport.vision.patch_tower import Patching
from polyport.vision.pictures import Picture
from polyport.vision.strips import Size, digest_pixels

MAX_IMAGES = 64
MAX_PIXELS_IN_ALL = 4 * MAX_PIXELS
_KEPT_BYTES = 2**27
"""Of resized images: a conversation sends its own again with every turn."""


def processor_settings(files: ModelFiles) -> dict[str, Any] | None:
    """Those of the checkpoint's image processor, or None if it has none."""
    whole = files.read_json("processor_config.json") if files.has("processor_config.json") else {}
    if isinstance(whole.get("image_processor"), dict):
        return whole | whole["image_processor"]
    return whole | files.read_json("preprocessor_config.json") if files.has("preprocessor_config.json") else None


def processor_template(files: ModelFiles) -> str | None:
    """Its chat template, if that is in the older file, which tokenizers do not read."""
    if files.has("chat_template.json") and not files.has("chat_template.jinja"):
        return files.read_json("chat_template.json").get("chat_template")
    return None


class ImageReader:
    """A model's subclass says how its processor in transformers resizes an image. Threads may share one."""

    defaults: ClassVar[Mapping[str, Any]]
    """That processor's own, with `resample`, `image_mean` and `image_std` among them."""

    def __init__(self, files: ModelFiles, patching: Patching, placeholder: int, tokenizer: Any) -> None:
        self.patching, self.placeholder, self.tokenizer = patching, placeholder, tokenizer
        self.chat_template = processor_template(files)
        """The processor's, which comes before the tokenizer's."""
        self._follow(files)
        self._kept: OrderedDict[tuple[str | None, bytes], np.ndarray] = OrderedDict()
        self._lock = threading.Lock()

    def for_adapter(self, files: ModelFiles, tokenizer: Any) -> "ImageReader":
        """The same, with any settings and template that the adapter has. The two share their resized images."""
        own = copy(self)
        if processor_settings(files) is not None:
            own._follow(files)
        # Trainers often save a plain copy of the tokenizer, which says nothing of the processor's template.
        is_copy = getattr(tokenizer, "chat_template", None) == getattr(self.tokenizer, "chat_template", None)
        own.chat_template = processor_template(files) or (self.chat_template if is_copy else None)
        return own

    def _follow(self, files: ModelFiles) -> None:
        given = {name: value for name, value in (processor_settings(files) or {}).items() if value is not None}
        settings = {"rescale_factor": 1 / 255, **self.defaults, **given}
        with reporting(f"the image processor of {files.name} cannot be followed"):
            require(settings, do_resize=True)
            self.resample = Image.Resampling(settings["resample"])
            self._levels = _read_levels(settings)
            self.configure(settings)
        self._settings_digest = sha256(json.dumps(settings, sort_keys=True).encode()).digest()

    def configure(self, settings: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def tokens(self, size: Size) -> list[int]:
        """What an image's placeholder becomes. The placeholders among these take its embeddings."""
        raise NotImplementedError

    def frames(self, image: Image.Image) -> np.ndarray:
        """An RGB image's `Picture.pixels`."""
        raise NotImplementedError

    def positions(self, length: int, pictures: Sequence[Picture]) -> np.ndarray | None:
        """The prompt's `Tokenized.positions`."""
        return None

    def expand(
        self, ids: list[int], sources: Sequence[Any], max_len: int, salt: str | None = None
    ) -> tuple[list[int], tuple[Picture, ...]]:
        """`ids` has one placeholder for each image."""
        if len(sources) > MAX_IMAGES:
            raise RequestError(f"the prompt has {len(sources)} images, and the limit is {MAX_IMAGES}")
        if (count := ids.count(self.placeholder)) != len(sources):
            name = self.tokenizer.decode([self.placeholder]) if self.tokenizer else f"token {self.placeholder}"
            raise RequestError(
                f"the prompt has {count} of the placeholder {name} and {len(sources)} images: each image needs one"
            )
        expanded, pictures, done = list[int](), [], 0
        for index, opened in enumerate(self._open_all(sources, max_len - len(ids) + count)):
            with _naming(index, count):
                digest, pixels, size = self._prepare(opened, salt)
            at = ids.index(self.placeholder, done)
            expanded += ids[done:at]
            tokens = self.tokens(size)
            places = len(expanded) + np.flatnonzero(np.array(tokens) == self.placeholder)
            pictures.append(Picture(digest, pixels, places, self._levels))
            expanded += tokens
            done = at + 1
        return expanded + ids[done:], tuple(pictures)

    def _open_all(self, sources: Sequence[Any], room: int) -> Iterator[Image.Image]:
        """Every header is checked first. Each image is then let go once it has been used."""
        waiting, pixels, embeddings = [], 0, 0
        for index, source in enumerate(sources):
            with _naming(index, len(sources)):
                waiting.append(opened := open_image(source))
                own = self.tokens(opened.size).count(self.placeholder)  # the same if it is to be turned
            pixels, embeddings = pixels + opened.width * opened.height, embeddings + own
            if pixels > MAX_PIXELS_IN_ALL:
                raise RequestError(f"the images are too large: the limit is {MAX_PIXELS_IN_ALL} pixels in one prompt")
            if embeddings >= room:
                raise RequestError(
                    f"the prompt is too long: its images need {embeddings} tokens or more, "
                    f"and max_model_len leaves them {room - 1}"
                )
        while waiting:
            yield waiting.pop(0)

    def _prepare(self, opened: Image.Image, salt: str | None) -> tuple[bytes, np.ndarray, Size]:
        image = decode(opened)
        digest = sha256(self._settings_digest + digest_pixels(image)).digest()
        with self._lock:
            pixels = self._kept.pop((salt, digest), None)
        if pixels is None:
            pixels = self.frames(image)
        with self._lock:
            self._kept[salt, digest] = pixels
            while sum(each.nbytes for each in self._kept.values()) > _KEPT_BYTES or len(self._kept) > MAX_IMAGES:
                self._kept.popitem(last=False)
        return digest, pixels, image.size


def require(settings: Mapping[str, Any], **expected: Any) -> None:
    for name, value in expected.items():
        if settings.get(name, value) != value:
            raise CheckpointError(f"the image processor has {name}={settings[name]!r:.80}, and only {value} will do")


def read_count(settings: Mapping[str, Any], name: str, key: str) -> int:
    value = settings[name].get(key) if isinstance(settings[name], Mapping) else None
    if not (value and is_integer(value) and value > 0):
        raise CheckpointError(f"the image processor has {name}={settings[name]!r:.80}, and needs a positive {key}")
    return value


def _read_levels(settings: Mapping[str, Any]) -> np.ndarray:
    scale = settings["rescale_factor"] if settings.get("do_rescale", True) else 1
    normal = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0, 1)
    mean, spread = (np.broadcast_to(np.array(each, float), 3) for each in normal)
    with np.errstate(all="raise"):
        return np.array([scale / spread, -mean / spread], np.float32)


@contextmanager
def _naming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"image {index + 1}: {error}" if count > 1 else str(error)) from None
