"""How a model marks its reasoning and its tool calls. Both are learnt from its chat template."""

import inspect
from collections.abc import Mapping
from functools import partial
from os.path import commonprefix
from typing import Any, NamedTuple

import regex
from jinja2 import TemplateSyntaxError

from polyport.errors import OptionError
from polyport.serving.message import Message
from polyport.serving.rules import Rules
from polyport.serving.scanner import Parser
from polyport.serving.spelling import KeepingMarkers
from polyport.serving.tool_formats import FORMATS, ToolFormat

_THINKING_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_NEWLINES = regex.compile(r"\n*")
_SAMPLE_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "sample", "description": "A tool.", "parameters": _SAMPLE_SCHEMA},
}
_SAMPLE_CALL = {"id": "123456789", "type": "function", "function": {"name": "sample", "arguments": {"key": "value"}}}


class Thinking(NamedTuple):
    opening: str
    closing: str
    is_open: bool = False
    """The prompt has opened it, so the answer begins inside."""

    def read(self, message: Message) -> Parser[None]:
        if self.is_open or (yield from message.match(regex.compile(r"\s*" + regex.escape(self.opening)))):
            yield from message.match(_NEWLINES)
            yield from message.until(regex.compile(r"\n{0,2}" + regex.escape(self.closing)), message.add_reasoning)
            yield from message.match(_NEWLINES)

    def rule(self, rules: Rules) -> str:
        inside = rules.through(self.closing) + r" /\n{1,2}/?"
        return inside if self.is_open else f"({rules.marker(self.opening)} {inside})?"


class Dialect:
    def __init__(self, tokenizer: Any, template: str | None) -> None:
        self.source = str(template or tokenizer.chat_template)
        self.tools = _tool_format(tokenizer, template)
        self._thinking = next((Thinking(*pair) for pair in _THINKING_MARKERS if pair[1] in self.source), None)
        if "<think>" in self.source:  # some only open it
            self._thinking = Thinking(*_THINKING_MARKERS[0])
        markers = (*(self.tools.markers if self.tools else ()), *(self._thinking or ())[:2])
        self.decoder = KeepingMarkers(tokenizer, markers)
        self.reserved_names = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "self"}
        """Not variables of the template: through these a client could, for one, run a template of its own."""
        self.reserved_names.remove("documents")

    def thinking_after(self, prompt: str) -> Thinking | None:
        """None if the model does not think, or if the prompt has ended its thinking."""
        tail = prompt[-64:].rstrip()
        if not self._thinking or tail.endswith(self._thinking.closing):
            return None
        return self._thinking._replace(is_open=tail.endswith(self._thinking.opening))


def new_message(
    thinking: Thinking | None, form: ToolFormat | None, tools: Mapping[str, Any], several: bool = True
) -> Message:
    return Message(partial(_read, thinking, form), tools, 2**31 if several else 1)


def _read(thinking: Thinking | None, form: ToolFormat | None, message: Message) -> Parser[None]:
    if thinking:
        yield from thinking.read(message)
    yield from form.read(message) if form else message.rest(message.add_content)


def _tool_format(tokenizer: Any, template: str | None) -> ToolFormat | None:
    """The one that reads back a call which the template has written."""
    render = partial(tokenizer.apply_chat_template, tools=[_SAMPLE_TOOL], chat_template=template, tokenize=False)
    question, turns = [{"role": "user", "content": "Hello"}], []
    try:
        whole = render([*question, {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL]}])
        prompts = [render(question, add_generation_prompt=flag) for flag in (True, False)]
        turns = [whole[len(commonprefix([whole, prompt])) :] for prompt in prompts]  # noqa: RUF071 (not paths)
    except Exception as error:  # a template can raise anything
        if template and isinstance(error, TemplateSyntaxError):
            raise OptionError(f"the chat template is not valid at line {error.lineno}: {error.message}") from error
    for form in FORMATS:
        for turn in turns:
            match new_message(None, form, {"sample": _SAMPLE_SCHEMA}).feed(turn, is_last=True):
                case {"tool_calls": [{"function": {"name": "sample", "arguments": arguments}}]} if "value" in arguments:
                    return form
    return None
