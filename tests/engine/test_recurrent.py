"""Recurrent state through the engine: slots that change hands, and prefix hits that start from snapshots."""

import pytest

from polyport import LLM, SamplingParams
from support.platforms import HAS_GPU, HostPlatform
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


def test_a_large_explicit_cache_leaves_the_states_what_is_free(checkpoints):
    options = {"max_num_seqs": 8, "gpu_memory_utilization": 0.5, "kv_cache_memory_bytes": int(0.6 * 2**31)}
    with LLM(checkpoints.folder("qwen3.5"), device=HostPlatform(), **options) as llm:
        assert (llm.engine.capacity.sequences, llm.engine.capacity.states) == (8, 24)


def test_prefixes_still_hit_when_states_are_short(checkpoints, monkeypatch, caplog):
    folder, options = checkpoints.folder("qwen3.5"), {"max_num_seqs": 16, "max_num_batched_tokens": 512}
    with LLM(folder, device=HostPlatform(), **options) as llm:
        slot_bytes = sum(state.data[0].nbytes for state in llm.engine._runner._model.states())
    monkeypatch.setattr("polyport.engine.capacity._STATE_SHARE", 9.5 * slot_bytes / 2**31)
    with LLM(folder, device=HostPlatform(), gpu_memory_utilization=1.0, **options) as llm:
        assert (llm.engine.capacity.sequences, llm.engine.capacity.states) == (4, 9)
        prompts = as_prompts(*(random_tokens(40, seed) for seed in range(llm.engine.capacity.sequences)))
        results = [llm.generate(prompts, SamplingParams(max_tokens=3)) for _ in range(2)]
    assert cached(results[1]) == [32] * 4
    assert "max_num_seqs from 16 to 4" in caplog.text
