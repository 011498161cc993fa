"""Writing a Lark grammar for a whole turn, whose markers may be special tokens or plain text."""

from collections.abc import Callable

from polyport.grammars import literal

ANY_TEXT = "/(?s:.*)/"


class Rules:
    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id
        self._definitions: dict[tuple[str, str], str] = {}

    def define(self, expression: str, options: str = "") -> str:
        return self._definitions.setdefault((options, expression), f"rule_{len(self._definitions)}")

    def marker(self, text: str) -> str:
        token = self._special_id(text)
        return literal(text) if token is None else f"<[{token}]>"

    def through(self, text: str) -> str:
        """Any text, up to and including the first such marker."""
        if self._special_id(text) is None:
            return self.define(f"{ANY_TEXT} {literal(text)}", "[lazy]")
        return f"{ANY_TEXT} {self.marker(text)}"

    def grammar(self, start: str) -> str:
        rules = (f"{name}{options}: {expression}" for (options, expression), name in self._definitions.items())
        return "\n".join([f"start: {start}", *rules])
