"""An assistant's message as it is parsed: its reasoning, its content and its tool calls."""

import random
import string
from collections.abc import Callable, Mapping
from typing import Any

from polyport.serving.scanner import Parser, Scanner

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9
"""Mistral's templates take back no other kind of id."""


class Message(Scanner):
    def __init__(self, parse: Callable[["Message"], Parser[None]], tools: Mapping[str, Any], most_calls: int) -> None:
        """`tools` has the schema of each one's arguments."""
        super().__init__()
        self.tools, self._most_calls = tools, most_calls
        self.call_count = 0
        self._parser = parse(self)
        self._delta: dict[str, Any] = {}

    def feed(self, text: str, is_last: bool) -> dict[str, Any]:
        """What the text adds, as a delta of OpenAI's."""
        self.text, self.ended, self._delta = self.text + text, is_last, {}
        next(self._parser, None)
        if "reasoning" in self._delta:  # clients know it by either name
            self._delta["reasoning_content"] = self._delta["reasoning"]
        return self._delta

    def add_content(self, text: str) -> None:
        self._add("content", text)

    def add_reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def add_call(self, name: str) -> None:
        self.call_count += 1
        if self.call_count <= self._most_calls:
            call = self._current_call()
            call["id"], call["type"] = "".join(random.choices(_ID_CHARACTERS, k=_ID_LENGTH)), "function"
            call["function"]["name"] = name

    def add_arguments(self, text: str) -> None:
        if text and self.call_count <= self._most_calls:
            self._current_call()["function"]["arguments"] += text

    def _add(self, field: str, text: str) -> None:
        if text:
            self._delta[field] = self._delta.get(field, "") + text

    def _current_call(self) -> dict[str, Any]:
        calls = self._delta.setdefault("tool_calls", [])
        if not calls or calls[-1]["index"] != self.call_count - 1:
            calls.append({"index": self.call_count - 1, "function": {"arguments": ""}})
        return calls[-1]
