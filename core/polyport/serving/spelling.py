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
        self._added_texts = {token: text for text, token in self._added.items()}
        """The grammars' tokens are the base model's, and lack an adapter's."""
        with suppress(RequestError):  # now, and not while requests wait
            _ = self._tokenizer and self._grammars.tokens

    def bytes(self, token: int) -> bytes:
        if token in self._added_texts:
            return self._added_texts[token].encode()
        is_known = self._tokenizer and token < self._grammars.tokens.vocab_size
        return self._grammars.tokens.decode_bytes([token]) if is_known else b"token_id:%d" % token

    def text(self, token: int) -> str:
        """Part of a character is written as OpenAI writes it."""
        data = self.bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def special_id(self, text: str) -> int | None:
        """The token for a marker, if a grammar cannot reach that token by its text."""
        tokens = self._grammars.tokens
        token = self._added.get(text, tokens.vocab_size)
        return token if token < tokens.vocab_size and tokens.is_special_token(token) else None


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
