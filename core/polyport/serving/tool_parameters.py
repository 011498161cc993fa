"""Arguments written as `<parameter=KEY>VALUE</parameter>`. A string has no quotes, so its schema must tell its type."""

from collections.abc import Mapping
from typing import Any

import msgspec
import regex

from polyport.errors import RequestError
from polyport.grammars import json_rule, literal
from polyport.serving.message import Message
from polyport.serving.rules import Rules
from polyport.serving.scanner import Parser

_OPENING = regex.compile(r"\s*<parameter=([^<>\n]+)>\n?")
_CLOSING = regex.compile(r"\n?</parameter>")
_REMARKS = {"title", "description", "default", "examples", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
_ENFORCED = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_REMARKS}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""As the templates write them."""
_TYPES = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"}}


def read_parameters(message: Message, schema: Mapping[str, Any]) -> Parser[None]:
    emit, before = message.add_arguments, ""
    emit("{")
    while opening := (yield from message.match(_OPENING)):
        emit(f"{before}{literal(opening[1])}: ")
        own, before = _properties(schema).get(opening[1]), ", "
        if _is_bare(own):
            emit('"')
            is_closed = yield from message.until(_CLOSING, lambda text: emit(literal(text)[1:-1]))
            emit('"' * bool(is_closed))
        else:
            pieces: list[str] = []
            is_closed = yield from message.until(_CLOSING, pieces.append)
            emit(_as_json("".join(pieces), own))
        if not is_closed:  # a call that was cut short must not look whole
            return
    emit("}")


def parameters_rule(rules: Rules, schema: Mapping[str, Any]) -> str:
    properties, required = _properties(schema), schema.get("required", [])
    if others := schema.keys() - _ENFORCED:
        raise RequestError(f"this model's format of tool calls cannot enforce {min(others)!r:.80} on the parameters")
    if not isinstance(required, list) or not all(isinstance(name, str) and name in properties for name in required):
        raise RequestError("a tool's required parameters must be among its properties")
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    closing, expressions = "\n</parameter>", []
    for name, own in properties.items():
        if not _is_bare(own):
            value = f"{json_rule(definitions | own if isinstance(own, dict) else {})} {literal(closing)}"
        elif "enum" in own:
            value = "(" + " | ".join(literal(each + closing) for each in own["enum"]) + ")"
        else:
            value = rules.through(closing)
        opening = literal(f"<parameter={name}>\n")
        expressions.append(rf'({opening} {value} "\n")' + "?" * (name not in required))
    return " ".join(expressions)


def _properties(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _is_bare(schema: Any) -> bool:
    """Is it a string that a grammar can enforce without quotes? Any other is enforced as JSON."""
    if not (
        isinstance(schema, dict) and schema.get("type") == "string" and schema.keys() <= {"type", "enum", *_REMARKS}
    ):
        return False
    choices = schema.get("enum", [""])
    return isinstance(choices, list) and bool(choices) and all(isinstance(each, str) for each in choices)


def _as_json(text: str, schema: Any) -> str:
    written = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = msgspec.json.decode(written)
    except (ValueError, RecursionError):
        return literal(text)
    allowed = _types(schema)
    fits = isinstance(value, str) or not allowed.isdisjoint(_TYPES.get(type(value), {"null"}))
    return written if fits or "string" not in allowed or "any" in allowed else literal(text)


def _types(schema: Any) -> set[str]:
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"type": list(names)}:
            return set(map(str, names))
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return set().union(*map(_types, options))
    return {"any"}
