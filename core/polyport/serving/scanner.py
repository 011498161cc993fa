"""Reading text that arrives in pieces. A parser is a generator, which yields whenever it needs more.

So a streamed answer and a whole one go through the same code, and come out the same.
"""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

import regex

T = TypeVar("T")
Parser = Generator[None, None, T]
Emit = Callable[[str], object]
_NOTHING = regex.compile("(?!)")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and is not yet read."""
        self.ended = False

    def match(self, pattern: Any) -> Parser[Any]:
        """Read the pattern if it comes next."""
        while (found := pattern.match(self.text, partial=not self.ended)) and not self.ended:
            if not found.partial and found.end() < len(self.text):
                break
            yield
        if found:
            self.text = self.text[found.end() :]
        return found

    def until(self, pattern: Any, emit: Emit) -> Parser[Any]:
        """Emit what comes before the pattern, then read that. Only text that could begin it is held back."""
        while True:
            found = pattern.search(self.text, partial=not self.ended)
            cut = found.start() if found else len(self.text)
            emit(self.text[:cut])
            if found and not found.partial:
                self.text = self.text[found.end() :]
                return found
            self.text = self.text[cut:]
            if self.ended:
                return None
            yield

    def rest(self, emit: Emit) -> Parser[None]:
        yield from self.until(_NOTHING, emit)

    def json(self, emit: Emit, depth: int = 0) -> Parser[None]:
        """Emit the JSON object that comes next, or the rest of one that is already open."""
        in_string = escaped = False
        while True:
            text = self.text
            for at, character in enumerate(text, 1):
                if in_string:
                    in_string, escaped = escaped or character != '"', character == "\\" and not escaped
                elif character == '"':
                    in_string = True
                elif character in "{[":
                    depth += 1
                elif character in "}]" and not (depth := depth - 1):
                    self.text = text[at:]
                    emit(text[:at])
                    return
            self.text = ""
            emit(text)
            if self.ended:
                return
            yield
