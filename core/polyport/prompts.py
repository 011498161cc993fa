"""From what users pass as a prompt to checked token ids."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyport.errors import RequestError
from polyport.fields import is_integer
from polyport.vision.pictures import Picture

Prompt = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
MAX_CHARACTERS_PER_TOKEN = 100
"""Text longer than this many times the context is refused without being tokenised."""
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data")


class Tokenized(NamedTuple):
    text: str | None
    token_ids: list[int]
    salt: str | None = None
    pictures: tuple[Picture, ...] = ()
    positions: np.ndarray | None = None
    """int64 [3, tokens], if images make them differ from the indices. The answer resumes past the largest."""


class PromptReader:
    def __init__(self, tokenizer: Any, vocabulary: int, max_len: int, images: Any = None) -> None:
        self._images = images
        self._tokenizer, self._vocabulary, self._max_len = tokenizer, vocabulary, max_len

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise RequestError("this model has no tokenizer files: pass `tokenizer`, or use only token ids")
        return self._tokenizer

    def read(self, prompt: Prompt) -> Tokenized:
        if isinstance(prompt, str):
            return self._encode(prompt, add_special_tokens=True)
        if not isinstance(prompt, Mapping):
            raise RequestError(f"a prompt must be a string or a dict, not {type(prompt).__name__}")
        if unknown := [key for key in prompt if key not in _PROMPT_KEYS]:
            raise RequestError(f"a prompt has the unknown key {unknown[0]!r}: the keys are {', '.join(_PROMPT_KEYS)}")
        if prompt.get("multi_modal_data"):
            raise RequestError("this model takes only text, not multi_modal_data")
        text, ids, salt = prompt.get("prompt"), prompt.get("prompt_token_ids"), prompt.get("cache_salt")
        if not (isinstance(text, str | None) and isinstance(salt, str | None)) or (text is None and ids is None):
            raise RequestError(
                "a prompt dict needs a string `prompt` or `prompt_token_ids`, and any `cache_salt` is a string"
            )
        if ids is None:
            return self.read(text or "")._replace(salt=salt)
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, Sequence) or isinstance(ids, str):
            raise RequestError("prompt_token_ids must be a list of integers")
        return Tokenized(text, self._checked(ids), salt)

    def read_chat(self, messages: Conversation, variables: Any = None, **options: Any) -> Tokenized:
        """`variables` are the template's own, and `options` those of `apply_chat_template`."""
        if not isinstance(variables, Mapping | None):
            raise RequestError("chat_template_kwargs must be a dict")
        options = {"add_generation_prompt": True, **options, **(variables or {})}
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list with at least one message")
        plain = [_with_plain_content(message) for message in messages]
        if not (self.tokenizer.chat_template or options.get("chat_template")):
            raise RequestError("this model has no chat template: use generate, or pass chat_template")
        tools = options.get("tools")
        if tools and "tools" not in self.tokenizer.get_chat_template(options.get("chat_template"), tools):
            raise RequestError("this model's chat template has no place for tools")
        try:
            text = self.tokenizer.apply_chat_template(plain, tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            raise RequestError(f"the chat template refused the messages: {error}") from error
        return self._encode(text, add_special_tokens=False)

    def check_token_ids(self, ids: Sequence[Any], owner: str) -> None:
        for token in ids:
            if not (type(token) is int or is_integer(token)) or not 0 <= token < self._vocabulary:
                raise RequestError(
                    f"token id {token!r:.40} in {owner} is out of range: ids are 0 to {self._vocabulary - 1}"
                )

    def _encode(self, text: str, add_special_tokens: bool) -> Tokenized:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._max_len:
            raise RequestError(f"the prompt is too long: {len(text)} characters, and max_model_len is {self._max_len}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode at character {error.start}") from error
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False) if text else []
        return Tokenized(text, self._checked(ids))

    def _checked(self, ids: Sequence[Any]) -> list[int]:
        if not ids:
            raise RequestError("the prompt is empty")
        if len(ids) >= self._max_len:
            raise RequestError(
                f"the prompt is too long: its {len(ids)} tokens leave no room for an answer, "
                f"since max_model_len is {self._max_len}"
            )
        self.check_token_ids(ids, "the prompt")
        return list(map(int, ids))


def _with_plain_content(message: Any) -> dict[str, Any]:
    """Templates of text models expect a string where OpenAI's format allows a list of parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"a message must be a dict with a role and content, not {message!r:.80}")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        for part in content:
            if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise RequestError(f"this model takes only text parts, not {part!r:.80}")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError(f"the content of a message must be a string or a list of parts, not {content!r:.80}")
    return {**message, "content": content}
