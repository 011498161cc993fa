"""From what users pass as a prompt to checked token ids."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from PIL import Image

from polyport.checkpoint.files import reporting
from polyport.errors import RequestError
from polyport.fields import is_integer
from polyport.vision.decoding import read_data_url
from polyport.vision.pictures import Picture
from polyport.vision.reader import ImageReader

Prompt = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Part = dict[str, str]
MAX_CHARACTERS_PER_TOKEN = 100
"""Text longer than this many times the context is refused without being tokenised."""
_USUAL_CHARACTERS_PER_TOKEN = 6
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data")
_ONLY_TEXT = "this model takes only text: it has no vision tower, or no preprocessor_config.json"


class Tokenized(NamedTuple):
    text: str | None
    token_ids: list[int]
    salt: str | None = None
    pictures: tuple[Picture, ...] = ()
    positions: np.ndarray | None = None
    """int64 [3, tokens], if images make them differ from the indices. The answer resumes past the largest."""


class PromptReader:
    def __init__(self, tokenizer: Any, vocabulary: int, max_len: int, images: ImageReader | None = None) -> None:
        self._images = images
        self._shows = lru_cache(maxsize=16)(self._template_shows)
        self._tokenizer, self._vocabulary, self._max_len = tokenizer, vocabulary, max_len
        ids = list[Annotated[int, msgspec.Meta(ge=0, lt=vocabulary)]]
        self._in_range: Any = msgspec.defstruct(
            "Ids", [("ids", ids)], array_like=True
        )  # a struct is analysed only once

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise RequestError("this model has no tokenizer files: pass `tokenizer`, or use only token ids")
        return self._tokenizer

    def read(self, prompt: Prompt) -> Tokenized:
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        if not isinstance(prompt, Mapping):
            raise RequestError(f"a prompt must be a string or a dict, not {type(prompt).__name__}")
        if unknown := [key for key in prompt if key not in _PROMPT_KEYS]:
            raise RequestError(f"a prompt has the unknown key {unknown[0]!r}: the keys are {', '.join(_PROMPT_KEYS)}")
        images = _images_of(prompt.get("multi_modal_data"))
        text, ids, salt = prompt.get("prompt"), prompt.get("prompt_token_ids"), prompt.get("cache_salt")
        if not (isinstance(text, str | None) and isinstance(salt, str | None)) or (text is None and ids is None):
            raise RequestError(
                "a prompt dict needs a string `prompt` or `prompt_token_ids`, and any `cache_salt` is a string"
            )
        if ids is None:
            return self._with_images(text, self._encode(text or "", add_special_tokens=True), salt, images)
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, Sequence) or isinstance(ids, str):
            raise RequestError("prompt_token_ids must be a list of integers")
        return self._with_images(text, self._checked(ids), salt, images)

    def read_chat(self, messages: Conversation, variables: Any = None, salt: Any = None, **options: Any) -> Tokenized:
        """`variables` are the template's own, and `options` those of `apply_chat_template`.

        Images come from the messages themselves: no file is read, and nothing is fetched.
        """
        if not isinstance(salt, str | None):
            raise RequestError("cache_salt must be a string")
        if not isinstance(variables, Mapping | None):
            raise RequestError("chat_template_kwargs must be a dict")
        options = {"add_generation_prompt": True, **options, **(variables or {})}
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list with at least one message")
        images: list[Any] = []
        plain = [_without_images(message, images) for message in messages]
        if self._images and not options.get("chat_template"):
            options["chat_template"] = self._images.chat_template
        if not (self.tokenizer.chat_template or options.get("chat_template")):
            raise RequestError("this model has no chat template: use generate, or pass chat_template")
        if (tools := options.get("tools")) and "tools" not in self._template(options.get("chat_template"), tools):
            raise RequestError("this model's chat template has no place for tools")
        if images and not self._images:
            raise RequestError(_ONLY_TEXT)
        try:
            plain = [message | {"content": self._content(message["content"], options)} for message in plain]
            text = self.tokenizer.apply_chat_template(plain, tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            raise RequestError(f"the chat template refused the messages: {error}") from error
        return self._with_images(text, self._encode(text, add_special_tokens=False), salt, images)

    def check_token_ids(self, ids: Sequence[Any], owner: str) -> None:
        for token in ids:
            if not (type(token) is int or is_integer(token)) or not 0 <= token < self._vocabulary:
                raise RequestError(
                    f"token id {token!r:.40} in {owner} is out of range: ids are 0 to {self._vocabulary - 1}"
                )

    def _template(self, given: Any, tools: Any) -> str:
        with reporting("cannot choose a chat template", RequestError):
            return str(self.tokenizer.get_chat_template(given, tools))

    def _with_images(self, text: str | None, ids: list[int], salt: str | None, images: Sequence[Any]) -> Tokenized:
        if self._images is None and images:
            raise RequestError(_ONLY_TEXT)
        if self._images is None or not (images or self._images.placeholder in ids):
            return Tokenized(text, ids, salt)
        ids, pictures = self._images.expand(ids, images, self._max_len, salt)
        return Tokenized(text, self._checked(ids), salt, pictures, self._images.positions(len(ids), pictures))

    def _content(self, content: str | list[Part], options: Mapping[str, Any]) -> str | list[Part]:
        """Templates of text models expect a string, and some of vision models would drop one."""
        template = options.get("chat_template")
        if isinstance(content, list):
            if self._images and self._shows(template, in_parts=True):
                return content
            if any(part["type"] == "image" for part in content):
                raise RequestError("it has no place for images")
            content = "\n".join(part["text"] for part in content)
        needs_parts = not self._shows(template, in_parts=False) and self._shows(template, in_parts=True)
        return [{"type": "text", "text": content}] if needs_parts else content

    def _template_shows(self, template: str | None, in_parts: bool) -> bool:
        parts = [{"type": "text", "text": "a sample"}]
        messages = [{"role": "user", "content": parts if in_parts else "a sample"}]
        with suppress(Exception):
            text = self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
            return "a sample" in text and str(parts) not in text
        return False

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._max_len:
            raise RequestError(f"the prompt is too long: {len(text)} characters, and max_model_len is {self._max_len}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode at character {error.start}") from error
        encode = partial(self.tokenizer.encode, add_special_tokens=add_special_tokens, verbose=False)
        # Tokenising takes a hundred bytes for each character, so a beginning that is plainly too long settles it.
        beginning = _USUAL_CHARACTERS_PER_TOKEN * self._max_len
        while 2 * beginning < len(text):
            if len(encode(text[:beginning])) > self._max_len + MAX_CHARACTERS_PER_TOKEN:  # the cut may split a token
                raise RequestError(
                    f"the prompt is too long: its first {beginning} characters leave no room for an answer, "
                    f"since max_model_len is {self._max_len}"
                )
            beginning *= 2
        return self._checked(encode(text) if text else [])

    def _checked(self, ids: Sequence[Any]) -> list[int]:
        if not ids:
            raise RequestError("the prompt is empty")
        if len(ids) >= self._max_len:
            raise RequestError(
                f"the prompt is too long: its {len(ids)} tokens leave no room for an answer, "
                f"since max_model_len is {self._max_len}"
            )
        with suppress(msgspec.ValidationError):  # ten times as fast, but it takes only Python's own integers
            return msgspec.convert([ids], self._in_range).ids
        self.check_token_ids(ids, "the prompt")
        return list(map(int, ids))


def _images_of(data: Any) -> Sequence[Any]:
    if not isinstance(data, Mapping | None):
        raise RequestError('multi_modal_data must be a dict such as {"image": ...}')
    if others := [key for key, value in (data or {}).items() if key != "image" and value is not None]:
        raise RequestError(f"multi_modal_data has {others[0]!r:.40}, which is not supported: only images are")
    images = (data or {}).get("image")
    return () if images is None else images if isinstance(images, list | tuple) else [images]


def _without_images(message: Any, images: list[Any]) -> dict[str, Any]:
    """The checked message. Its images move to `images`, and each leaves the part that templates look for."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"a message must be a dict with a role and content, not {message!r:.80}")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str | list):
        raise RequestError(f"the content of a message must be a string or a list of parts, not {content!r:.80}")
    parts = content if isinstance(content, str) else [_read_part(part, images) for part in content]
    return {**message, "content": parts or ""}


def _read_part(part: Any, images: list[Any]) -> Part:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            images.append(read_data_url(url))
        case {"type": "image_pil", "image_pil": Image.Image() as image}:
            images.append(image)
        case {"type": "image", "image": Image.Image() | bytes() as image}:
            images.append(image)
        case {"type": "video" | "video_url"}:
            raise RequestError("videos are not supported")
        case _:
            raise RequestError(f"a message takes only text parts, and image_url or image_pil ones, not {part!r:.80}")
    return {"type": "image"}
