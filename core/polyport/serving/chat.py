"""`/v1/chat/completions`."""

from typing import Any

from polyport.grammars import as_lark
from polyport.remote.job import Job
from polyport.results import Logprob, TokenLogprobs
from polyport.sampling_params import StructuredOutputsParams
from polyport.serving.bodies import Chat, Tool
from polyport.serving.catalogue import Served
from polyport.serving.conversations import read_conversation
from polyport.serving.dialect import Thinking, new_message
from polyport.serving.refusals import Refusal
from polyport.serving.reply import Piece, Reply
from polyport.serving.rules import Rules
from polyport.serving.spelling import finite

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class ChatReply(Reply):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: Chat, model: str, served: Served) -> None:
        intake, dialect, self._spelling, self._rivals = (
            served.intake,
            served.dialect,
            served.spelling,
            body.top_logprobs,
        )
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
        tools, prompt = _callable_tools(body), read_conversation(body, served)
        if tools and not dialect.tools:
            raise Refusal(
                "this model's chat template writes tool calls in a format that is not supported", param="tools"
            )
        thinking, form = dialect.thinking_after(prompt.text or ""), dialect.tools if tools else None
        params = body.sampling(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            structured_outputs=_structure(body, served, thinking, tools),
        )
        decoder = dialect.decoder if thinking or form else intake.tokenizer
        super().__init__(body, model, Job([intake.request(prompt, intake.complete(params))], decoder, body.stream))
        count = body.n if thinking or form else 0
        self._messages = [new_message(thinking, form, tools, body.parallel_tool_calls) for _ in range(count)]

    def choice(self, piece: Piece) -> dict[str, Any] | None:
        choice: dict[str, Any] = {}
        if self._messages:
            message = self._messages[piece.choice]
            delta = message.feed(piece.text, piece.finish_reason is not None)
            if message.call_count and piece.finish_reason == "stop":
                choice["finish_reason"] = "tool_calls"
        else:
            delta = {"content": piece.text} if piece.text else {}
        if not (delta or self._has_news(piece)):
            return None
        if piece.logprobs:
            entries = list(map(self._entry, piece.token_ids, piece.logprobs))
            choice["logprobs"] = {"content": entries, "refusal": None}
        if self.is_streamed:
            choice["delta"] = {"role": "assistant", "content": "", **delta} if piece.is_first else delta
        else:
            for call in delta.get("tool_calls", ()):
                del call["index"]
            choice["message"] = {"role": "assistant", "content": None if delta else "", "refusal": None, **delta}
        return choice

    def _entry(self, token: int, scores: TokenLogprobs) -> dict[str, Any]:
        likeliest = sorted(scores.items(), key=lambda item: item[1].rank)[: self._rivals]
        return self._scored(token, scores[token]) | {"top_logprobs": [self._scored(*item) for item in likeliest]}

    def _scored(self, token: int, entry: Logprob) -> dict[str, Any]:
        spelling = self._spelling
        return {"token": spelling.text(token), "logprob": finite(entry), "bytes": list(spelling.bytes(token))}


def _callable_tools(body: Chat) -> dict[str, Any]:
    """The schema of each one's arguments."""
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    tools = {each.name: {"type": "object"} | (each.parameters or _NO_ARGUMENTS) for each in functions}
    if len(tools) < len(functions):
        raise Refusal("two tools have the same name", param="tools")
    if any(schema["type"] != "object" for schema in tools.values()):
        raise Refusal("a tool's parameters must be of the type object", param="tools")
    if isinstance(choice, Tool):
        tools = {name: schema for name, schema in tools.items() if name == choice.function.name}
    if not tools and choice not in ("none", "auto"):
        raise Refusal("tool_choice asks for a tool that is not in tools", param="tool_choice")
    return {} if choice == "none" else tools


def _structure(
    body: Chat, served: Served, thinking: Thinking | None, tools: dict[str, Any]
) -> StructuredOutputsParams | None:
    """What the whole turn must match. Reasoning stays free."""
    answer, form, must_call = body.structure(), served.dialect.tools, body.tool_choice not in ("none", "auto")
    is_strict = tools and any(tool.function.strict for tool in body.tools)
    if not (must_call or is_strict or (answer and (thinking or tools))):
        return answer
    rules, options = Rules(served.spelling.special_id), []
    if form and tools:
        several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
        options.append(form.rule(rules, tools, several, after_text=not (must_call or answer)))
    if answer and not must_call:
        options.append(rules.define(f"%lark {{\n{as_lark(answer)}\n}}"))
    start = f"{thinking.rule(rules) if thinking else ''} ({' | '.join(options)})"
    return StructuredOutputsParams(grammar=rules.grammar(start))
