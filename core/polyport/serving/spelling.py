"""Single tokens as text, for log-probabilities and for a grammar's markers."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from polyport.errors import RequestError
from polyport.intake import Intake
from polyport.results import Logprob

_LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for what JSON cannot say."""


class Spelling:
    def __init__(self, intake: Intake) -> None:
        self._tokenizer, self._grammars = intake.tokenizer, intake.grammars
        self._added: dict[str, int] = self._tokenizer.get_added_vocab() if self._tokenizer else {}
        with suppress(RequestError):  # now, and not while requests wait
            self.bytes(0)

    def bytes(self, token: int) -> bytes:
        return self._grammars.tokens.decode_bytes([token]) if self._tokenizer else b"token_id:%d" % token

    def text(self, token: int) -> str:
        """Part of a character is written as OpenAI writes it."""
        data = self.bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def special_id(self, text: str) -> int | None:
        """The token for a marker, if a grammar cannot reach that token by its text."""
        token = self._added.get(text)
        return token if token is not None and self._grammars.tokens.is_special_token(token) else None


class KeepingMarkers:
    """Decodes as the tokenizer does, but keeps some special tokens when it skips the rest."""

    def __init__(self, tokenizer: Any, markers: Iterable[str]) -> None:
        special = {each.content: token for token, each in tokenizer.added_tokens_decoder.items() if each.special}
        self._tokenizer, self._skipped = tokenizer, {special[text] for text in special.keys() - {*markers}}

    def decode(self, tokens: Sequence[int], skip_special: bool, **options: Any) -> str:
        kept = [token for token in tokens if not (skip_special and token in self._skipped)]
        return self._tokenizer.decode(kept, False, **options)


def finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
