"""Recurrent state through the engine: slots that change hands, and prefix hits that start from snapshots."""

import pytest

from polyport import LLM, SamplingParams
from support.platforms import HAS_GPU
from support.tiny_models import as_prompts, assert_logprobs_match, random_tokens


@pytest.fixture(params=["cpu", *["cuda"] * HAS_GPU], ids=lambda name: name.replace("cuda", "gpu"))
def ask(checkpoints, request):
    """Returns the results of some prompts, once they have been checked against transformers."""
    with LLM(checkpoints.folder("qwen3.5"), device=request.param, max_num_seqs=4, max_num_batched_tokens=150) as llm:

        def run(*prompts, tokens=3, n=1):
            params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=tokens, logprobs=2, n=n)
            results = llm.generate(as_prompts(*prompts), params)
            llm.engine.scheduler.audit()
            for result in results:
                assert_logprobs_match(checkpoints.reference("qwen3.5"), result, 3e-4)
            return results

        yield run


def cached(results):
    return [result.num_cached_tokens for result in results]


def test_a_one_token_prompt_takes_the_slot_that_a_long_request_left(ask):
    ask(random_tokens(20, 0), tokens=40)
    assert cached(ask([5])) == [0]


def test_a_repeated_prompt_hits_near_its_end(ask):
    prompt = random_tokens(300, 0)
    assert [cached(ask(prompt)) for _ in range(3)] == [[0], [288], [288]]


def test_a_conversation_resumes_within_its_last_answer(ask):
    prompt = random_tokens(100, 0)
    [first] = ask(prompt, tokens=110)
    assert cached(ask(prompt + first.outputs[0].token_ids + random_tokens(9, 1))) == [192]
    assert cached(ask(prompt[:-4] + random_tokens(30, 2))) == [80]


def test_prompts_that_fork_leave_a_snapshot_at_the_fork(ask):
    shared = random_tokens(130, 0)
    assert cached(ask(*(shared + random_tokens(40, seed) for seed in range(1, 6)), n=2)) == [0, 0, 128, 128, 128]
