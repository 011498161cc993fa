"""From a request's `structured_outputs` to a compiled grammar of llguidance."""

import json
import threading
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from llguidance.hf import from_tokenizer

from polyport.errors import RequestError
from polyport.sampling_params import StructuredOutputsParams

MAX_GRAMMAR_CHARACTERS = 2**17
_KEPT_GRAMMARS = 32
# With free whitespace, a model can go on writing it until its tokens run out.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Any) -> str:
    """A Lark expression for the JSON that a schema accepts."""
    if not isinstance(schema, Mapping):
        raise RequestError("a JSON schema must be an object")
    return "%json " + json.dumps({"x-guidance": _JSON_LAYOUT, **schema}, allow_nan=False, ensure_ascii=False)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_lark(asked: StructuredOutputsParams) -> str:
    try:
        lark = _translate(asked)
        lark.encode()
    except Exception as error:  # the reader of GBNF raises plain exceptions
        raise RequestError(f"structured_outputs is not valid: {error}") from error
    return _within_limit(lark)


def _translate(asked: StructuredOutputsParams) -> str:
    if asked.grammar is not None:
        return any_to_lark(_within_limit(asked.grammar))
    if asked.regex is not None:
        return json.loads(LLMatcher.grammar_from_regex(asked.regex))["grammars"][0]["lark_grammar"]
    if asked.choice is not None:
        return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, asked.choice))
    schema = {"type": "object"} if asked.json_object else asked.json
    return "start: " + json_rule(json.loads(schema) if isinstance(schema, str) else schema)


def _within_limit(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"the schema or grammar has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
        )
    return text


class Grammars:
    """The compiler for one tokenizer. Compiling lets go of the GIL, so a thread can do it while steps run."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_ids = tokenizer, vocabulary, end_ids
        self._lock = threading.Lock()
        self.compile = lru_cache(_KEPT_GRAMMARS)(self._compile)

    @cached_property
    def _tokens(self) -> LLTokenizer:
        """Takes up to a second."""
        try:
            return from_tokenizer(self._tokenizer, self._vocabulary, sorted(self._end_ids))
        except ValueError as error:
            raise RequestError(f"structured_outputs cannot work with this model's tokenizer: {error}") from error

    def _compile(self, lark: str) -> LLMatcher:
        """The result is shared: each answer advances a copy."""
        with self._lock:
            tokens = self._tokens
        matcher = LLMatcher(tokens, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"the schema or grammar cannot be used: {matcher.get_error().strip():.500}")
        return matcher
