"""Sampling parameters, stopping, errors and interruption, through `LLM`."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from polyport import LLM, LoRARequest, PolyportError, SamplingParams
from polyport.engine.runner import Runner
from support.platforms import HAS_GPU
from support.tiny_models import END, VOCABULARY, as_prompts, assert_logprobs_match, expected_logprobs, random_tokens

PROMPT = {"prompt_token_ids": random_tokens(40, seed=2)}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module", params=["cpu", *(["cuda"] if HAS_GPU else [])])
def llm(checkpoints, request):
    with LLM(checkpoints.folder(), device=request.param, max_num_seqs=8, max_num_batched_tokens=64) as llm:
        yield llm


def answer(llm, prompt=PROMPT, **changes):
    return llm.generate(prompt, replace(GREEDY, **changes))[0].outputs[0]


def test_repetition_penalty_as_transformers(llm, checkpoints):
    options = {"do_sample": False, "max_new_tokens": 30, "repetition_penalty": 1.8, "eos_token_id": None}
    expected = checkpoints.reference().generate(torch.tensor([PROMPT["prompt_token_ids"]]), **options)[0, 40:].tolist()
    assert (
        answer(llm, max_tokens=30, repetition_penalty=1.8).token_ids == expected != answer(llm, max_tokens=30).token_ids
    )


def test_logprobs_hold_the_actual_token_and_its_rank(llm, checkpoints):
    output = answer(llm, temperature=5, seed=1, logprobs=2)
    expected = expected_logprobs(checkpoints.reference(), PROMPT["prompt_token_ids"] + output.token_ids)[39:]
    for token, found, row in zip(output.token_ids, output.logprobs, expected, strict=False):
        assert set(found) == {token, *row.topk(2).indices.tolist()}
        assert all(entry.rank == (row > row[each]).sum() + 1 for each, entry in found.items())
    assert [list(found) for found in answer(llm, logprobs=0).logprobs] == [[each] for each in answer(llm).token_ids]


def test_a_seeded_request_ignores_its_neighbours(llm):
    seeded, unseeded = replace(GREEDY, temperature=1, top_p=0.9, seed=7), replace(GREEDY, temperature=1)
    [alone] = llm.generate(PROMPT, seeded)
    others = llm.generate([{"prompt_token_ids": [1, 2]}, PROMPT, PROMPT], [unseeded, unseeded, seeded])
    assert others[2].outputs[0].token_ids == alone.outputs[0].token_ids != others[1].outputs[0].token_ids


def test_several_answers_differ_and_repeat(llm):
    first, again = (llm.generate(PROMPT, replace(GREEDY, n=11, temperature=1, seed=3))[0].outputs for _ in range(2))
    assert [output.index for output in first] == list(range(11))
    assert len({tuple(output.token_ids) for output in first}) == 11
    assert first == again


def test_the_ways_of_stopping(llm):
    tokens = answer(llm).token_ids
    stopped = answer(llm, stop_token_ids=[tokens[3]])
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == (tokens[:4], "stop", tokens[3])
    assert stopped.text == llm.get_tokenizer().decode(tokens[:3], skip_special_tokens=True)
    eager_to_end = {"logit_bias": {END: 100}, "ignore_eos": False}
    assert answer(llm, **eager_to_end).token_ids == [END]
    assert answer(llm, **eager_to_end, min_tokens=5).token_ids == [*tokens[:5], END]
    assert answer(llm, logit_bias={END: 100}, max_tokens=2).text == ""
    assert answer(llm, logit_bias={END: 100}, max_tokens=2, skip_special_tokens=False).text == "<|end|>" * 2
    [letter] = llm.get_tokenizer().encode("a")
    assert answer(llm, logit_bias={letter: 100}, stop="aaa").text == ""
    assert answer(llm, logit_bias={letter: 100}, stop="aa", min_tokens=4).text == "aaa"


def test_an_answer_runs_to_the_end_of_the_context(llm):
    output = answer(llm, {"prompt_token_ids": random_tokens(480, 1)}, max_tokens=None)
    assert (len(output.token_ids), output.finish_reason) == (32, "length")


def test_every_end_id_and_default_of_the_generation_config(checkpoints, tmp_path):
    folder = checkpoints.edited(tmp_path, file="generation_config.json", eos_token_id=[2, 7], top_k=1, max_new_tokens=9)
    with LLM(folder, max_num_seqs=2) as llm:
        assert llm.generate(PROMPT, SamplingParams(logit_bias={7: 100}))[0].outputs[0].token_ids == [7]
        unset = SamplingParams(ignore_eos=True, seed=0)
        by_default, overridden = llm.generate([PROMPT] * 2, [replace(unset, **each) for each in ({}, {"top_k": 0})])
        assert by_default.outputs[0].token_ids == answer(llm, max_tokens=9).token_ids != overridden.outputs[0].token_ids


def test_prefix_hits_follow_the_salt(llm):
    prompt = {"prompt_token_ids": random_tokens(48, 5)}
    results = [llm.generate(each, GREEDY)[0] for each in (prompt, prompt, prompt | {"cache_salt": "other"})]
    assert [result.num_cached_tokens for result in results] == [0, 32, 0]
    assert results[0].outputs == results[1].outputs == results[2].outputs
    continued = {"prompt_token_ids": prompt["prompt_token_ids"] + answer(llm, prompt, max_tokens=20).token_ids}
    assert llm.generate(continued, GREEDY)[0].num_cached_tokens == 64


def test_chat_applies_the_template(llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    first, second = llm.chat([[{"role": "user", "content": "Hi"}], parts], GREEDY)
    assert first.prompt == second.prompt == "<|start|>user:Hi<|end|><|start|>assistant:"
    assert first.outputs[0] == answer(llm, first.prompt)


def test_streaming_grows_to_the_same_text_and_closing_aborts(llm):
    texts = [result.outputs[0].text for result in llm.stream(PROMPT, GREEDY)]
    assert texts[-1] == answer(llm).text
    assert len(set(texts)) > 2
    updates = llm.stream(PROMPT, replace(GREEDY, max_tokens=400))
    result = next(updates)
    updates.close()
    assert result.outputs[0].finish_reason == "abort"
    assert llm.engine.scheduler.pool.available == llm.engine.capacity.pages
    assert answer(llm).text == texts[-1]


def test_a_stream_ends_properly_when_others_finish_it(llm):
    updates = llm.stream(PROMPT, GREEDY)
    next(updates)
    longer = answer(llm, max_tokens=30)
    assert [result.outputs[0].token_ids for result in updates] == [longer.token_ids[:12]]


def test_a_stream_that_is_closed_in_the_middle_of_a_step(llm, monkeypatch):
    """The garbage collector can do that."""
    expected, updates, launch = answer(llm), llm.stream(PROMPT, replace(GREEDY, max_tokens=99)), Runner.launch
    next(updates)
    monkeypatch.setattr(Runner, "launch", lambda *arguments: updates.close() or launch(*arguments))
    assert answer(llm) == expected
    assert llm.engine.scheduler.pool.available == llm.engine.capacity.pages


@pytest.mark.parametrize("backend", [None, "reference"])
def test_vanishing_settings_are_greedy(checkpoints, backend):
    with LLM(checkpoints.folder(), device="cpu", backend=backend) as llm:
        assert answer(llm, temperature=1e-60) == answer(llm, temperature=1, top_p=1e-60) == answer(llm)


def test_numpy_integers_are_integers(llm):
    assert answer(llm, temperature=1, seed=np.int64(-3)) == answer(llm, temperature=1, seed=-3)


def test_threads_share_one_engine(llm):
    prompts = as_prompts(*(random_tokens(20, seed) for seed in range(6)))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda prompt: answer(llm, prompt), prompts)) == [answer(llm, each) for each in prompts]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_it_stays_usable_after_a_step_that_never_ran(llm, checkpoints, monkeypatch, failure):
    """The scheduler has by then offered the prompt's pages to the prefix cache."""
    prompt = {"prompt_token_ids": random_tokens(50, failure.__name__)}

    def fail(*_):
        raise failure

    bystander = llm.stream(PROMPT, GREEDY)
    next(bystander)
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(Runner, "launch", fail)
        llm.generate(prompt, GREEDY)
    with pytest.raises(PolyportError, match="aborted"):
        next(bystander)
    assert_logprobs_match(checkpoints.reference(), llm.generate(prompt, replace(GREEDY, logprobs=1))[0], 2e-4)


@pytest.mark.parametrize(
    ("prompt", "changes", "message"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ("x" * 512, {}, "512 tokens"),
        ("x" * 10**6, {}, "1000000 characters"),
        ("\ud800", {}, "Unicode"),
        (7, {}, "string or a dict"),
        ({"prompt_token_ids": [1, VOCABULARY]}, {}, "token id 260"),
        ({"prompt_token_ids": [-1]}, {}, "token id -1"),
        ({"prompt_token_ids": [1.0]}, {}, "token id 1.0"),
        ({"promt": "x"}, {}, "promt"),
        ({"prompt": "x", "multi_modal_data": {"image": 1}}, {}, "only text"),
        ("x", {"logit_bias": {999: 1}}, "logit_bias"),
        ("x", {"stop_token_ids": [999]}, "stop_token_ids"),
        ("x", {"logprobs": 999}, "vocabulary"),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_a_bad_request_is_named_and_harms_nothing(llm, prompt, changes, message):
    before = answer(llm)
    with pytest.raises(PolyportError, match=f"request 1: .*{message}"):
        llm.generate([PROMPT, prompt], [GREEDY, replace(GREEDY, **changes)])
    assert answer(llm) == before


@pytest.mark.parametrize(
    "bad",
    [
        *({"temperature": each} for each in (-1, float("nan"), float("inf"), "hot")),
        *({name: 0} for name in ("top_p", "n", "max_tokens", "repetition_penalty")),
        *({name: 2.5} for name in ("top_k", "min_p", "seed", "presence_penalty", "ignore_eos", "stop")),
        {"stop": [""]},
        {"logit_bias": {"a": 1}},
        {"min_tokens": 9, "max_tokens": 3},
        {"structured_outputs": {"json": {}, "regex": "a"}},
    ],
    ids=str,
)
def test_a_bad_sampling_value_is_named(bad):
    with pytest.raises(PolyportError, match=next(iter(bad))):
        SamplingParams(**bad)


def test_other_misuse(llm, checkpoints):
    with pytest.raises(PolyportError, match="2 prompts and 1 sampling"):
        llm.generate(["a", "b"], [GREEDY])
    with pytest.raises(PolyportError, match="lora_request"):
        llm.generate("a", GREEDY, LoRARequest("name", 1, "path"))
    with pytest.raises(PolyportError, match="role"):
        llm.chat([{"content": "Hi"}])
    with pytest.raises(PolyportError, match="no place for tools"):
        llm.chat([{"role": "user", "content": "Hi"}], tools=[{"type": "function"}])
    assert llm.generate([]) == []
    with LLM(checkpoints.folder(), max_num_seqs=1) as closed:
        pass
    with pytest.raises(PolyportError, match="closed"):
        closed.generate("a")
