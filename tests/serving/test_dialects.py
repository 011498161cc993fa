"""Reasoning and tool calls: what a template writes is read back, and what a grammar allows is a valid call."""

import json
import pickle

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polyport import LLM, PolyportError
from polyport.serving.bodies import Chat
from polyport.serving.catalogue import Served
from polyport.serving.chat import ChatReply
from support.chat_templates import CALLS, MARKERS, chat_template
from support.servers import events
from support.tiny_models import END, byte_tokenizer

QUESTION = [{"role": "user", "content": "Hi"}]
PARAMETERS = {
    "$defs": {"Count": {"type": "integer", "minimum": 1, "maximum": 5}},
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["C", "F"]},
        "days": {"$ref": "#/$defs/Count"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "wet": {"type": "boolean"},
    },
    "required": ["unit", "days", "code"],
    "additionalProperties": False,
}
NOTE = {"properties": {"text": {"type": "string"}, "tags": {"type": "array"}, "or": {"type": ["string", "null"]}}}
WEATHER, CLOCK, WRITE = (
    {"type": "function", "function": {"name": name, "parameters": parameters}}
    for name, parameters in (("weather", PARAMETERS), ("clock", None), ("write", NOTE))
)
MAY_THINK, THINKS, HAS_THOUGHT = "{# </think> #}", "<think>\n", "<think>\n\n</think>\n\n"


@pytest.fixture(scope="module", params=["plain markers", "special markers"])
def llm(request, checkpoints, tmp_path_factory):
    folder = checkpoints.edited(tmp_path_factory.mktemp("dialects"), vocab_size=288, max_position_embeddings=2048)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(MARKERS if request.param == "special markers" else [], special_tokens=True)
    tokenizer.save_pretrained(folder)
    with LLM(folder, device="cpu", load_format="dummy", seed=0, max_num_seqs=8) as llm:
        yield llm


def new_reply(llm, family, opening="", **body):
    served = Served(llm.intake, chat_template(family, opening))
    return ChatReply(msgspec.convert({"messages": QUESTION} | body, Chat, str_keys=True), "model", served)


def written(reply):
    return reply.write(reply.take_pieces(), is_last=not reply.job.unfinished).decode()


def read(llm, text, family="Hermes", opening="", **body):
    """The reply, if the model says this text. It must be the same when streamed a token at a time."""
    tokens = [*llm.get_tokenizer().encode(text), END]
    whole, streamed = (new_reply(llm, family, opening, stream=flag, **body) for flag in (False, True))
    whole.job.take(0, tokens, None, None)
    [choice] = json.loads(written(whole))["choices"]
    chunks = events("".join(streamed.job.take(0, [token], None, None) * written(streamed) for token in tokens))
    deltas, message = [chunk["choices"][0]["delta"] for chunk in chunks], choice["message"]
    for field in ("content", "reasoning", "reasoning_content"):
        assert "".join(delta.get(field, "") for delta in deltas) == (message.get(field) or "")
    calls = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        assert ("id" in call) == (call["index"] not in calls)
        calls.setdefault(call["index"], call["function"] | {"arguments": ""})["arguments"] += call["function"][
            "arguments"
        ]
    assert list(calls.values()) == [call["function"] for call in message.get("tool_calls", ())]
    assert chunks[-1]["choices"][0]["finish_reason"] == choice["finish_reason"] == ("tool_calls" if calls else "stop")
    return message


def generated(llm, family, opening="", **body):
    """The choices, from random weights."""
    reply = new_reply(llm, family, opening, seed=0, temperature=1, n=6, **body)
    [request] = pickle.loads(reply.job.pickled)
    for output in next(llm.results([request.prompt], request.params)).outputs:
        reply.job.take(output.index, output.token_ids, None, None)
    return json.loads(written(reply))["choices"]


def allows(llm, text, family, opening="", **body):
    [request] = pickle.loads(new_reply(llm, family, opening, **body).job.pickled)
    return (
        llm.intake.grammars.compile(request.lark).new_matcher().consume_tokens([*llm.get_tokenizer().encode(text), END])
    )


def as_turn(llm, family, calls):
    message = {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in calls]}
    text = llm.get_tokenizer().apply_chat_template([message], chat_template=chat_template(family), tokenize=False)
    return text.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>\n")


def calls_of(message):
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [each | {"arguments": json.loads(each["arguments"])} for each in functions]


@pytest.mark.parametrize("family", CALLS)
def test_what_the_template_writes_is_read_back(llm, family):
    calls = [
        {"name": "write", "arguments": {"text": '12 "}\\" 한🙂\n\n<b>', "tags": [{"a": ["]"]}], "or": None}},
        {"name": "clock", "arguments": {}},
        {"name": "weather", "arguments": {"unit": "C", "days": 2, "code": "07", "wet": True}},
        {"name": "write", "arguments": {"text": "12", "or": "34"}},
    ][: 1 if family == "Llama" else None]
    text, tools = as_turn(llm, family, calls), [WEATHER, CLOCK, WRITE]
    message = read(llm, text, family, tools=tools)
    assert (calls_of(message), message["content"]) == (calls, None)
    assert calls_of(read(llm, text, family, tools=tools, parallel_tool_calls=False)) == calls[:1]
    assert "tool_calls" not in read(llm, text, family, tools=tools, tool_choice="none")
    if family != "Llama":
        message = read(llm, f"<think>\nHm.\n</think>\n\nLook:\n{text}", family, MAY_THINK, tools=tools)
        assert (message["reasoning"], message["content"], calls_of(message)) == ("Hm.", "Look:", calls)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("Hermes", "a < b, <tool_call> is a tag\n"),
        ("Hermes", "<tool_call>\n{broken}</tool_call>"),
        ("Hermes", "<tool_call>\n{"),
        ("FunctionTags", "<tool_call>\n<func"),
        ("MistralList", "[TOOL_CALLS][{1}] [TOOL"),
        ("MistralNames", "[TOOL_CALLS]clock"),
        ("Llama", '{"name": "Ann", "parameters": {}}'),
        ("Llama", ' {"a": 1}'),
    ],
)
def test_what_is_no_call_stays_content(llm, family, text):
    message = read(llm, text, family, tools=[CLOCK])
    assert (message["content"], calls_of(message)) == (text, [])


def test_the_name_may_come_last(llm):
    message = read(llm, '<tool_call>{"arguments": {"a": 1}, "name": "write"}</tool_call>', tools=[WRITE])
    assert (calls_of(message), message["content"]) == ([{"name": "write", "arguments": {"a": 1}}], None)


@given(
    st.sampled_from(list(CALLS)),
    st.lists(st.sampled_from([*MARKERS, *'{}[]",\\\n a', '{"name": "write", "arguments": ', "<function=write>",
                              "<parameter=text>", "<parameter=tags>", "</parameter>"]), max_size=12),
)  # fmt: skip
def test_any_text_reads_the_same_streamed_or_not(llm, family, pieces):
    assert read(llm, "".join(pieces), family, MAY_THINK, tools=[WRITE])["role"] == "assistant"


@pytest.mark.parametrize(
    ("opening", "text", "reasoning", "content"),
    [
        (MAY_THINK, "<think>\na\n\nb\n</think>\n\nc </think>", "a\n\nb", "c </think>"),
        (MAY_THINK, " <thin air>", None, " <thin air>"),
        (THINKS, "a</think>b", "a", "b"),
        (THINKS, "cut short </thi", "cut short </thi", None),
        (HAS_THOUGHT, "b", None, "b"),
        ("", "<b>", None, "<b>"),
    ],
)
def test_reasoning_is_set_apart(llm, opening, text, reasoning, content):
    message = read(llm, text, opening=opening)
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


@pytest.mark.parametrize("family", CALLS)
def test_tool_choice_is_enforced(llm, family):
    required = generated(llm, family, tools=[WEATHER, CLOCK], tool_choice="required")
    named = generated(
        llm, family, tools=[WEATHER, CLOCK], tool_choice={"type": "function", "function": {"name": "weather"}}
    )
    assert {(each["finish_reason"], each["message"]["content"]) for each in required + named} == {("tool_calls", None)}
    assert all([call["name"] for call in calls_of(each["message"])] == ["weather"] for each in named)
    for call in (call for each in required + named for call in calls_of(each["message"])):
        given = call["arguments"]
        if call != {"name": "clock", "arguments": {}}:
            assert (given["unit"] in "CF", given["days"] in range(1, 6), given["code"].isdigit()) == (True,) * 3
            assert (len(given["code"]), type(given.get("wet", True))) == (2, bool)


@pytest.mark.parametrize("family", CALLS)
def test_a_grammar_leaves_reasoning_and_content_free(llm, family):
    right, wrong = (
        as_turn(llm, family, [{"name": name, "arguments": {"text": "a\n<"}}]) for name in ("write", "other")
    )
    strict = [{"type": "function", "function": WRITE["function"] | {"strict": True}}]
    assert allows(llm, f"Hm {{\n</think>\n\n{right}", family, THINKS, tools=[WRITE], tool_choice="required")
    assert not allows(llm, right, family, THINKS, tools=[WRITE], tool_choice="required")
    assert not allows(llm, "No.", family, tools=[WRITE], tool_choice="required")
    assert [allows(llm, text, family, tools=strict) for text in ("No.", right, wrong)] == [True, True, False]
    either = {"tools": [WRITE], "structured_outputs": {"choice": ["yes"]}}
    assert [allows(llm, text, family, **either) for text in ("yes", right, "no")] == [True, True, False]
    either = {"tools": [WRITE], "response_format": {"type": "json_object"}}
    assert [allows(llm, text, family, **either) for text in ('{"name": 1}', right, "no")] == [True, True, False]


def test_a_format_applies_after_any_reasoning(llm):
    texts = ('<think>\nHm.\n</think>\n\n{"a": 1}', "{}", "<think>Hm.</think>Well")
    form = {"type": "json_object"}
    assert [allows(llm, text, "Hermes", MAY_THINK, response_format=form) for text in texts] == [True, True, False]


def test_a_call_that_is_sent_back_is_written_as_it_came(llm):
    call = {"id": "a", "type": "function", "function": {"name": "write", "arguments": '{"text": "é"}'}}
    sent_back = [{"role": "assistant", "content": "a", "tool_calls": None}, {"role": "assistant", "tool_calls": [call]}]
    [result] = new_reply(llm, "FunctionTags", messages=sent_back).job.results
    assert result.prompt.count("<tool_call>") == result.prompt.count("<parameter=text>\né\n</parameter>") == 1


def test_an_unknown_format_is_refused(llm, monkeypatch):
    monkeypatch.setitem(CALLS, "other", "<tool_call>{{ calls[0].name }}<arg>{{ calls[0].arguments }}</tool_call>")
    with pytest.raises(PolyportError, match="format that is not supported"):
        new_reply(llm, "other", tools=[CLOCK])


def test_a_broken_template_is_refused_at_start(llm):
    with pytest.raises(PolyportError, match="not valid at line 2"):
        Served(llm.intake, "\n{% if %}")
