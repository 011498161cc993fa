"""Real weights."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from polyport import LLM, SamplingParams
from support.tiny_models import assert_logprobs_match, expected_logprobs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "The lighthouse keeper counted the ships each night, and wrote their names in a book that nobody read. " * 4


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def test_float32_logprobs(reference):
    params = [SamplingParams(temperature=0, max_tokens=8, logprobs=3, prompt_logprobs=each) for each in (1, None)]
    with LLM(MODEL, dtype="float32", max_num_batched_tokens=48) as llm:
        results = llm.generate([STORY, STORY + "One night,"], params)
    assert results[1].num_cached_tokens >= 64
    for result in results:
        assert_logprobs_match(reference, result, 1e-3)


def test_bfloat16_is_as_close_as_transformers_own(reference):
    with LLM(MODEL) as llm:
        [result] = llm.generate(STORY, SamplingParams(max_tokens=1, prompt_logprobs=0))
        [chat] = llm.chat(QUESTION, SamplingParams(temperature=0))
    assert (chat.outputs[0].text[:31], chat.outputs[0].finish_reason) == ("The capital of France is Paris.", "stop")
    tokens = result.prompt_token_ids
    ours = torch.tensor(
        [found[token].logprob for token, found in zip(tokens[1:], result.prompt_logprobs[1:], strict=True)]
    )
    exact, theirs = (
        expected_logprobs(model, tokens)[range(len(ours)), tokens[1:]]
        for model in (reference, AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16))
    )
    assert (ours - exact).abs().mean() < 1.3 * (theirs - exact).abs().mean()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_while_loading_and_answering():
    script = f"""
import json, pathlib, polyport
from polyport.engine import startup

def status(name):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(name))

def measured(model, *arguments, fill=startup.fill_weights):
    figures["before"], earlier = status("VmRSS"), status("VmHWM")
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    fill(model, *arguments)
    figures.update(loading=status("VmHWM"), earlier=earlier, weights=sum(each.nbytes for each in model.weights()))

figures, startup.fill_weights = {{}}, measured
polyport.LLM({MODEL!r}, device="cpu").chat({QUESTION!r}, polyport.SamplingParams(temperature=0))
print(json.dumps(figures | {{"peak": max(status("VmHWM"), figures["earlier"])}}))
"""
    figures = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    print(figures)
    assert figures["loading"] - figures["before"] < 1.15 * figures["weights"]
    assert figures["peak"] < 1.2e9
