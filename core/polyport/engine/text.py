"""Turning an answer's tokens into text as they come, and cutting it at a stop string."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

_INCOMPLETE = "\ufffd"
_MOST_CONTEXT = 8


class TextStream:
    """Decodes new tokens behind a few old ones: how a token is spelt can depend on what precedes it."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], skip_special: bool, stops: Sequence[str]) -> None:
        self._tokenizer, self._skip_special, self._stops = tokenizer, skip_special, stops
        self._held_back = max(map(len, stops), default=1) - 1
        self._context: list[int] = []
        self._context_text = ""
        self._pending: list[int] = []
        self._text = ""
        for count in range(1, min(len(prompt), _MOST_CONTEXT) + 1):
            text = self._decode(prompt[-count:])
            if text and _INCOMPLETE not in text:
                self._context, self._context_text = list(prompt[-count:]), text
                break

    @property
    def settled(self) -> str:
        """The text that no later token can take back."""
        return self._text[: max(len(self._text) - self._held_back, 0)]

    def push(self, token: int, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, after cutting the text there."""
        self._pending.append(token)
        piece = self._pending_text()
        if may_stop and self._stops:
            start = max(len(self._text) - self._held_back, 0)
            if stop := self._cut_at_stop(start, piece.rstrip(_INCOMPLETE)):
                return stop
        if not piece:  # a skipped special token
            self._pending.clear()
        elif not piece.endswith(_INCOMPLETE):
            self._text += piece
            self._context, self._pending = self._pending, []
            self._context_text = self._decode(self._context)
        return None

    def finish(self, tokens: Sequence[int] = ()) -> str:
        """The whole text, after any tokens that were not pushed."""
        self._pending += tokens
        return self._text + self._pending_text()

    def _cut_at_stop(self, start: int, piece: str) -> str | None:
        old = len(self._text) - start
        tail = self._text[start:] + piece
        found = [(at, stop) for stop in self._stops if (at := tail.find(stop, max(old - len(stop) + 1, 0))) >= 0]
        if not found:
            return None
        at, stop = min(found)
        self._text, self._pending = self._text[:start] + tail[:at], []
        return stop

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        return text[len(commonprefix([text, self._context_text])) :]  # noqa: RUF071 (not paths)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, self._skip_special, clean_up_tokenization_spaces=False)
