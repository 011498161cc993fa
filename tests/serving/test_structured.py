"""Structured output, on random weights: only the grammar can make these answers valid."""

import json
import re
from dataclasses import replace

import pytest
import torch
from llguidance import LLParserLimits

from polyport import LLM, PolyportError, SamplingParams, StructuredOutputsParams, grammar_checks, grammars
from polyport.engine.engine import Engine
from standins import nvidia
from support.tiny_models import END, byte_tokenizer, expected_logprobs

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 3, "maximum": 9}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
DIGITS = r"[0-9]{30}-[a-c]{2,5}"
EMULATED = {"backend": "attention=fa3", "dtype": "float16", "max_num_seqs": 2, "kv_cache_memory_bytes": 2**22}
PLAIN = SamplingParams(temperature=0, max_tokens=30)


@pytest.fixture(scope="module")
def llm(checkpoints):
    with LLM(checkpoints.folder(), device="cpu", max_num_seqs=8) as llm:
        yield llm


def texts(llm, n=4, **kind):
    params = SamplingParams(n=n, seed=1, temperature=1, structured_outputs=StructuredOutputsParams(**kind))
    outputs = llm.generate("Hi", params)[0].outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


def test_each_kind_is_followed(llm):
    for person in map(json.loads, texts(llm, json=SCHEMA) + texts(llm, json=json.dumps(SCHEMA))):
        assert list(person) == ["name", "age"]
        assert len(person["name"]) <= 6
        assert person["age"] in range(3, 10)
    assert all(re.fullmatch(DIGITS, text) for text in texts(llm, regex=DIGITS))
    assert all(re.fullmatch("a/+", text) for text in texts(llm, regex="a/+"))
    assert set(texts(llm, n=40, choice=['"é"', "🙂", "a\\b"])) == {'"é"', "🙂", "a\\b"}
    assert set(texts(llm, grammar='root ::= "x" "y"')) == set(texts(llm, grammar='start: "x" "y"')) == {"xy"}
    braces = dict.fromkeys(byte_tokenizer().encode('"}'), 8)
    [result] = llm.generate("Hi", SamplingParams(seed=0, logit_bias=braces, structured_outputs={"json_object": True}))
    assert isinstance(json.loads(result.outputs[0].text), dict)


def test_greedy_takes_the_likeliest_allowed_token(llm, checkpoints):
    [result] = llm.generate("Hi", replace(PLAIN, logprobs=0, structured_outputs={"regex": "[a-z]{9}"}))
    allowed, tokens = torch.tensor(byte_tokenizer().encode("abcdefghijklmnopqrstuvwxyz")), result.outputs[0].token_ids
    expected = expected_logprobs(checkpoints.reference(), result.prompt_token_ids + tokens)[1:10]
    assert tokens == [*allowed[expected[:, allowed].argmax(1)].tolist(), END]
    assert result.outputs[0].logprobs[0][tokens[0]].logprob == pytest.approx(expected[0, tokens[0]].item(), abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": "{"}, "not valid"),
        ({"json": "[" * 10**5}, "not valid"),
        ({"regex": "("}, "cannot be used"),
        ({"choice": ["\ud800"]}, "not valid"),
        ({"choice": ["x" * 2**18]}, "limit"),
        ({"grammar": "root ::= missing"}, "not valid"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_grammar_is_refused(llm, kind, message):
    with pytest.raises(PolyportError, match=message):
        llm.generate("Hi", SamplingParams(structured_outputs=kind))


def test_a_grammar_that_hits_a_limit_ends_only_its_own_answer(llm, monkeypatch):
    monkeypatch.setattr(grammars, "LLParserLimits", lambda **given: LLParserLimits(max_lexer_states=20, **given))
    failing = replace(PLAIN, max_tokens=99, structured_outputs={"regex": "[a-y]{90}"})
    short = replace(failing, max_tokens=3)
    failed, bystander, alike = (each.outputs[0] for each in llm.generate(["Hi", "Ho", "Hu"], [failing, PLAIN, short]))
    assert alike == llm.generate("Hu", short)[0].outputs[0]
    assert alike.finish_reason == "length"
    assert (failed.finish_reason, "grammar failed" in failed.stop_reason) == ("error", True)
    assert bystander == llm.generate("Ho", PLAIN)[0].outputs[0]
    assert llm.engine.statistics().used_pages == 0


def test_masks_reach_a_device_graph(checkpoints):
    with nvidia.SETUPS["sm90"](), LLM(checkpoints.folder("llama-128"), device=nvidia.DEVICE, **EMULATED) as llm:
        params = [replace(PLAIN, max_tokens=5, structured_outputs=kind) for kind in ({"regex": "a[0-9]b"}, None)]
        for _ in range(2):
            constrained, free = (result.outputs[0] for result in llm.generate(["Hi", "Ho"], params))
            assert re.fullmatch("a[0-9]b", constrained.text)
        assert free == llm.generate("Ho", params[1])[0].outputs[0]
        assert any(extras.masked for _, extras in llm.engine._runner._chooser._made)


def test_a_step_reports_who_advanced(llm, monkeypatch):
    owners, counts, step = [], [], Engine.step

    def watched(engine):
        owners.extend(answer.request.prompt for answer in step(engine))
        counts.append(engine.statistics()[:2])

    monkeypatch.setattr(Engine, "step", watched)
    llm.generate(list("abcdefghij"), replace(PLAIN, max_tokens=3, ignore_eos=True))
    assert sorted(owners) == sorted("abcdefghij" * 3)
    assert (counts[0], counts[-1]) == ((8, 2), (0, 0))


def test_a_grammar_that_compiles_for_too_long_is_refused(llm, monkeypatch):
    monkeypatch.setattr(grammar_checks, "DEADLINE_SECONDS", 0.5)
    patterns = {f"^(a|b)*a(a|b){{14}}{index}$": {"type": "string"} for index in range(200)}
    with pytest.raises(PolyportError, match=r"did not compile within 0\.5 s"):
        llm.generate("Hi", SamplingParams(structured_outputs={"json": {"patternProperties": patterns}}))
    monkeypatch.undo()
    [result] = llm.generate("Hi", SamplingParams(structured_outputs={"grammar": 'root ::= "after"'}))
    assert result.outputs[0].text == "after"
