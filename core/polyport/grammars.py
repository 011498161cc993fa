"""From a request's `structured_outputs` to a compiled grammar of llguidance."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakSet

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import is_lark_syntax
from llguidance.hf import from_tokenizer

from polyport.errors import RequestError
from polyport.grammar_checks import STACK_BYTES, check_compiles_in_time, lark_from_gbnf
from polyport.sampling_params import StructuredOutputsParams

MAX_GRAMMAR_CHARACTERS = 2**17
_KEPT_GRAMMARS = 16
_MOST_COPIES = 16
_MOST_USES = 256
_MOST_MASK_SECONDS = 0.25
# With free whitespace, a model can go on writing it until its tokens run out.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Any) -> str:
    """A Lark expression for the JSON that a schema accepts."""
    if not isinstance(schema, Mapping):
        raise RequestError("a JSON schema must be an object")
    return "%json " + json.dumps({"x-guidance": _JSON_LAYOUT, **schema}, allow_nan=False, ensure_ascii=False)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark, unlike JSON, takes no raw DEL


def as_lark(asked: StructuredOutputsParams) -> str:
    try:
        lark = _translate(asked)
        lark.encode()
    except Exception as error:  # llguidance raises plain exceptions
        raise RequestError(f"structured_outputs is not valid: {error}") from error
    return _within_limit(lark)


def _translate(asked: StructuredOutputsParams) -> str:
    if asked.grammar is not None:
        text = _within_limit(asked.grammar)
        # Its test takes quadratic time on blank lines.
        return text if is_lark_syntax("\n".join(filter(str.strip, text.split("\n")))) else lark_from_gbnf(text)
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


class _Compiled:
    """Every copy of its matcher shares one lexer, with that lexer's lock, its growing cache and its limits."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.matcher, self.uses_left = matcher, _MOST_USES
        self.users: WeakSet[Grammar] = WeakSet()


class Grammar:
    """One request's hold on a compiled grammar."""

    def __init__(self, compiled: _Compiled) -> None:
        self._compiled, self.lexer = compiled, id(compiled)
        compiled.users.add(self)
        compiled.uses_left -= 1

    def new_matcher(self) -> LLMatcher:
        return self._compiled.matcher.deep_copy()

    def retire(self) -> None:
        """After a failure, which may have spoilt the lexer."""
        self._compiled.uses_left = 0


class Grammars:
    """The compiler for one tokenizer. Compiling lets go of the GIL, so a thread can do it while steps run."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_ids = tokenizer, vocabulary, end_ids
        self._lock = threading.Lock()
        self._copies: Callable[[str], list[_Compiled]] = lru_cache(_KEPT_GRAMMARS)(lambda _: [])

    @cached_property
    def tokens(self) -> LLTokenizer:
        """Takes up to a second."""
        try:
            return from_tokenizer(self._tokenizer, self._vocabulary, sorted(self._end_ids))
        except ValueError as error:
            raise RequestError(f"llguidance cannot read this model's tokenizer: {error}") from error

    def compile(self, lark: str) -> Grammar:
        """Requests that run together get separate copies, up to a limit, so that their masks are made in parallel."""
        copies = self._copies(lark)
        copies[:] = usable = [each for each in copies if each.uses_left > 0]
        chosen = min(usable, key=lambda each: len(each.users), default=None)
        if chosen is None or (chosen.users and len(usable) < _MOST_COPIES):
            copies.append(chosen := _Compiled(self._compile(lark)))
        return Grammar(chosen)

    def _compile(self, lark: str) -> LLMatcher:
        check_compiles_in_time(lark)
        with self._lock, _thread_stacks(STACK_BYTES):
            thread = ThreadPoolExecutor(1)
            compiling = thread.submit(_new_matcher, self.tokens, lark)
        with thread:
            matcher = compiling.result()
        if matcher.is_error():
            raise RequestError(f"the schema or grammar cannot be used: {matcher.get_error().strip():.500}")
        return matcher


def _new_matcher(tokens: LLTokenizer, lark: str) -> LLMatcher:
    matcher = LLMatcher(tokens, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    start = time.thread_time()
    matcher.compute_bitmask()
    if time.thread_time() - start > _MOST_MASK_SECONDS:
        raise RequestError("the schema or grammar is too complex: its masks would hold up other requests")
    return matcher


@contextmanager
def _thread_stacks(size: int) -> Iterator[None]:
    usual = threading.stack_size(size)
    try:
        yield
    finally:
        threading.stack_size(usual)
