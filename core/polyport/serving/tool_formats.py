"""The ways in which model families write tool calls: for each, a parser and a grammar."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

import msgspec
import regex

from polyport.grammars import json_rule, literal
from polyport.serving.message import Message
from polyport.serving.rules import ANY_TEXT, Rules
from polyport.serving.scanner import Parser
from polyport.serving.tool_parameters import parameters_rule, read_parameters

_SPACE = regex.compile(r"\s*")
_OBJECT = regex.compile(r"\s*(?=\{)")
_NAME_FIRST = regex.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


class ToolFormat:
    """Calls come after any content, and each begins with the first of the markers."""

    markers: ClassVar[tuple[str, ...]]
    separator: ClassVar[str] = ""

    def read_call(self, message: Message) -> Parser[bool]:
        """What follows that marker. If it is no call, it stays unread."""
        raise NotImplementedError

    def call_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        """The same as a Lark expression."""
        raise NotImplementedError

    @cached_property
    def _opening(self) -> Any:
        return regex.compile(r"\n{0,2}" + regex.escape(self.markers[0]))

    def read(self, message: Message) -> Parser[None]:
        while opening := (yield from message.until(self._opening, message.add_content)):
            if (yield from self.read_call(message)):
                yield from message.match(_SPACE)
            else:
                message.add_content(opening[0])

    def rule(self, rules: Rules, tools: Mapping[str, Any], several: bool, after_text: bool) -> str:
        """With `after_text`, text may come before the calls or instead of them."""
        call = rules.define(" | ".join(self.call_rule(rules, *tool) for tool in tools.items()))
        calls = self._calls_rule(rules, call, several)
        if after_text:
            return f"({ANY_TEXT} | {rules.through(self.markers[0])} {calls})"
        return f"{rules.marker(self.markers[0])} {calls}"

    def _calls_rule(self, rules: Rules, call: str, several: bool) -> str:
        """A model that writes the separator after its last call must still be able to stop."""
        separator = self.separator and literal(self.separator)
        more = f" ({separator} {rules.marker(self.markers[0])} {call})*"
        return call + more * several + f" {separator}?" * bool(separator)


class Hermes(ToolFormat):
    """Qwen2, Qwen3 and Qwen3-Next: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

    markers, separator = ("<tool_call>", "</tool_call>"), "\n"
    _closing = regex.compile(r"\s*</tool_call>")

    def read_call(self, message: Message) -> Parser[bool]:
        if is_call := (yield from self._read_inside(message)):
            yield from message.match(self._closing)
        return is_call

    def call_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        return rf'"\n" {self._inside_rule(rules, name, schema)} "\n" {rules.marker(self.markers[1])}'

    def _read_inside(self, message: Message) -> Parser[bool]:
        return _read_json_call(message)

    def _inside_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        return _open_json_rule(name, schema) + ' "}"'


class FunctionTags(Hermes):
    """Qwen3.5: inside the same markers, `<function=NAME><parameter=KEY>VALUE</parameter></function>`."""

    _function, _end = regex.compile(r"\s*<function=([^<>\n]+)>"), regex.compile(r"\s*</function>")

    def _read_inside(self, message: Message) -> Parser[bool]:
        if function := (yield from message.match(self._function)):
            message.add_call(function[1])
            yield from read_parameters(message, message.tools.get(function[1], {}))
            yield from message.match(self._end)
        return bool(function)

    def _inside_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        return rf'{literal(f"<function={name}>")} "\n" {parameters_rule(rules, schema)} "</function>"'


class MistralList(ToolFormat):
    """`[TOOL_CALLS][{"name": ..., "arguments": ..., "id": ...}, ...]`."""

    markers = ("[TOOL_CALLS]",)
    _first, _next, _end = regex.compile(r"\s*\[(?=\s*\{)"), regex.compile(r"\s*,"), regex.compile(r"\s*\]")

    def read_call(self, message: Message) -> Parser[bool]:
        count, before = message.call_count, (yield from message.match(self._first))
        while before and (yield from _read_json_call(message)):
            before = yield from message.match(self._next)
        if before:
            message.text = before[0] + message.text
        else:
            yield from message.match(self._end)
        return message.call_count > count

    def call_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        return _open_json_rule(name, schema) + r' /(, "id": "[a-zA-Z0-9]{9}")?\}/'

    def _calls_rule(self, rules: Rules, call: str, several: bool) -> str:
        return f"/ ?\\[/ {call}" + f' (", " {call})*' * several + ' "]"'


class MistralNames(ToolFormat):
    """Later Mistrals: `[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}`, with or without the id."""

    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    _head = regex.compile(r"\s*([^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)")

    def read_call(self, message: Message) -> Parser[bool]:
        if head := (yield from message.match(self._head)):
            message.add_call(head[1])
            yield from message.json(message.add_arguments)
        return bool(head)

    def call_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        call_id, arguments = map(rules.marker, self.markers[1:])
        return f"{literal(name)} ({call_id} /[a-zA-Z0-9]{{9}}/)? {arguments} {json_rule(schema)}"


class Llama(ToolFormat):
    """The whole answer is `{"name": ..., "parameters": ...}`. Other JSON is content."""

    markers = ()
    _between = regex.compile(r"[\s;]*")

    def read(self, message: Message) -> Parser[None]:
        while head := (yield from message.match(_NAME_FIRST)):
            if head[1] not in message.tools:
                message.text = head[0] + message.text
                break
            yield from _read_arguments(message, head[1])
            yield from message.match(self._between)
        yield from message.rest(message.add_content)

    def rule(self, rules: Rules, tools: Mapping[str, Any], several: bool, after_text: bool) -> str:
        """One call, since its template takes no more back."""
        calls = [self.call_rule(rules, *tool) for tool in tools.items()]
        return rules.define(" | ".join(calls + [r"/\s*[^\s{](?s:.*)/"] * after_text))

    def call_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        """All JSON, so that it can stay undecided beside a JSON answer. The `$id` keeps references inside."""
        fields = {"name": {"const": name}, "parameters": {"$id": "parameters", **schema}}
        return json_rule({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})


FORMATS = (Hermes(), FunctionTags(), MistralList(), MistralNames(), Llama())


def _open_json_rule(name: str, schema: Mapping[str, Any]) -> str:
    return literal(f'{{"name": {literal(name)}, "arguments": ') + " " + json_rule(schema)


def _read_arguments(message: Message, name: str) -> Parser[None]:
    message.add_call(name)
    yield from message.json(message.add_arguments)
    yield from message.json(lambda _: None, depth=1)


def _read_json_call(message: Message) -> Parser[bool]:
    """Arguments stream if the name comes first, as it nearly always does."""
    if head := (yield from message.match(_NAME_FIRST)):
        yield from _read_arguments(message, head[1])
        return True
    if not (space := (yield from message.match(_OBJECT))):
        return False
    pieces = [space[0]]
    yield from message.json(pieces.append)
    with suppress(ValueError, RecursionError):
        call = msgspec.json.decode("".join(pieces))
        if isinstance(call.get("name"), str):
            arguments = call.get("arguments") or {}
            message.add_call(call["name"])
            message.add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
            return True
    message.text = "".join(pieces) + message.text
    return False
