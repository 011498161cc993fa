"""Each family gives transformers' log-probabilities through the whole engine, on each backend."""

import pytest

from polyport import LLM, SamplingParams
from support.platforms import HAS_GPU, triton_platform
from support.tiny_models import (
    FAMILIES,
    as_prompts,
    assert_logprobs_match,
    expected_logprobs,
    page_bytes,
    random_tokens,
)

SETUPS = {
    "reference": lambda: {"device": "cpu", "backend": "reference"},
    "cpu": lambda: {"device": "cpu"},
    "cpu-sdpa": lambda: {"device": "cpu", "backend": "sdpa"},
    "gpu": lambda: {"device": triton_platform()},
}
if HAS_GPU:
    SETUPS["gpu-sdpa"] = lambda: {"device": "cuda", "backend": "sdpa"}
INTERPRETED = ("llama-biased", "qwen3", "swiftkv", "qwen3.5-moe")
"""Triton's interpreter is slow, and these cover the kinds of layer."""
TOLERANCES = {"float32": 2e-4, "float16": 0.05, "bfloat16": 0.35}


def greedy(**options):
    return SamplingParams(temperature=0, ignore_eos=True, **options)


@pytest.mark.parametrize(
    ("family", "setup"),
    [(family, setup) for family in FAMILIES for setup in SETUPS if setup != "gpu" or HAS_GPU or family in INTERPRETED],
)
def test_float32_with_chunks_prefix_hits_and_preemption(checkpoints, family, setup):
    model = checkpoints.reference(family)
    limits = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_memory_bytes": 7 * page_bytes(model.config)}
    shared = random_tokens(35, seed=0)
    prompts = as_prompts(shared + random_tokens(9, 1), [7], shared + random_tokens(11, 2), random_tokens(13, 3))
    params = [greedy(max_tokens=7, logprobs=3)] * 3 + [greedy(max_tokens=7, logprobs=0, prompt_logprobs=1)]
    with LLM(checkpoints.folder(family), **limits, **SETUPS[setup]()) as llm:
        results = llm.generate(prompts, params)
        assert llm.engine.scheduler.preemptions > 0
        llm.engine.scheduler.audit()
        explanation = llm.explain()
    assert [result.num_cached_tokens for result in results] == [0, 0, 32, 0]
    for result in results:
        assert_logprobs_match(model, result, TOLERANCES["float32"])
    assert "reference." not in explanation or setup == "reference"


@pytest.mark.parametrize("setup", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(checkpoints, dtype, setup):
    if (setup, dtype, HAS_GPU) == ("gpu", "bfloat16", False):
        pytest.skip("Triton's interpreter has no bfloat16")
    prompts = as_prompts(random_tokens(90, 0), random_tokens(5, 1), random_tokens(17, 2))
    params = [greedy(max_tokens=count, logprobs=2, prompt_logprobs=0) for count in (6, 4, 2)]
    with LLM(checkpoints.folder("qwen3"), dtype=dtype, max_num_seqs=4, **SETUPS[setup]()) as llm:
        for result in llm.generate(prompts, params):
            assert_logprobs_match(checkpoints.reference("qwen3"), result, TOLERANCES[dtype])


@pytest.mark.parametrize("setup", ["cpu", "cpu-sdpa", "gpu", *(["gpu-sdpa"] if HAS_GPU else [])])
def test_plain_greedy_decoding_takes_the_likeliest_tokens(checkpoints, setup):
    """Without log-probabilities, the head and the sampler are replayed too. The batch shrinks through many sizes."""
    count = 3 if setup == "gpu" and not HAS_GPU else 80
    prompts = as_prompts(*(random_tokens(3 + index, index) for index in range(count)))
    with LLM(checkpoints.folder("qwen3"), max_num_seqs=count, **SETUPS[setup]()) as llm:
        results = llm.generate(prompts, [greedy(max_tokens=2 + index // 2) for index in range(count)])
    for result in results:
        answer = result.outputs[0].token_ids
        expected = expected_logprobs(checkpoints.reference("qwen3"), result.prompt_token_ids + answer[:-1])
        last = expected[-len(answer) :]
        assert (last.max(1).values - last[range(len(answer)), answer]).max() < 1e-4


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_long_prompts_go_to_cudnn_beside_short_ones(checkpoints, tmp_path):
    folder = checkpoints.edited(tmp_path, "qwen3", max_position_embeddings=8192)
    prompts = as_prompts(random_tokens(40, 0), random_tokens(4500, 1), random_tokens(70, 2))
    with LLM(folder, dtype="float16", max_num_seqs=4) as llm:
        assert "sdpa.PagedSdpa" in llm.explain()
        for result in llm.generate(prompts, greedy(max_tokens=4, logprobs=2, prompt_logprobs=0)):
            assert_logprobs_match(checkpoints.reference("qwen3"), result, TOLERANCES["float16"])
