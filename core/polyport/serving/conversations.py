"""From a chat request to its prompt."""

from contextlib import suppress
from typing import Any

import msgspec

from polyport.prompts import Tokenized
from polyport.serving.bodies import Chat
from polyport.serving.catalogue import Served
from polyport.serving.dialect import Dialect
from polyport.serving.refusals import Refusal

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_conversation(body: Chat, served: Served) -> Tokenized:
    tools = msgspec.to_builtins(body.tools) if body.tools and body.tool_choice != "none" else None
    opens_turn = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    return served.intake.prompts.read_chat(
        list(map(_for_templates, body.messages)),
        _variables(body, served.dialect),
        salt=body.cache_salt,
        chat_template=served.template,
        tools=tools,
        add_generation_prompt=opens_turn,
        continue_final_message=body.continue_final_message,
    )


def _variables(body: Chat, dialect: Dialect) -> dict[str, Any]:
    if reserved := body.chat_template_kwargs.keys() & dialect.reserved_names:
        raise Refusal(f"chat_template_kwargs cannot set {min(reserved)}", param="chat_template_kwargs")
    effort, variables = body.reasoning_effort, dict[str, Any]()
    if effort and "reasoning_effort" in dialect.source:
        variables["reasoning_effort"] = effort
    elif effort == "none" and "enable_thinking" in dialect.source:
        variables["enable_thinking"] = False
    elif effort and (effort != "none" or dialect.thinking_after("")):
        raise Refusal(f"this model's chat template has no reasoning_effort {effort!r:.40}", param="reasoning_effort")
    return variables | body.chat_template_kwargs


def _for_templates(given: dict[str, Any]) -> dict[str, Any]:
    """Clients send replies back with their empty fields, whose mere presence some templates act on."""
    message = {key: value for key, value in given.items() if value is not None and value != []}
    if (role := message.get("role")) not in _ROLES:
        raise Refusal(f"a message's role must be one of {', '.join(_ROLES)}, not {role!r:.40}", param="messages")
    if role == "developer":
        message["role"] = "system"
    if role == "assistant":
        message.setdefault("content", "")
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
    if "tool_calls" in message:
        calls = message["tool_calls"]
        message["tool_calls"] = list(map(_with_parsed_arguments, calls if isinstance(calls, list) else [None]))
    return message


def _with_parsed_arguments(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), "arguments": str() | dict() as arguments}}:
            with suppress(ValueError, RecursionError):  # a model may have written anything
                arguments = msgspec.json.decode(arguments or "{}") if isinstance(arguments, str) else arguments
            return {**call, "function": {"name": name, "arguments": arguments}}
    raise Refusal("tool_calls must be a list, and each needs a function with a name and arguments", param="messages")
