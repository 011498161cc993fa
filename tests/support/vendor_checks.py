"""The two checks that every vendor's backend faces, emulated or on its own chip."""

import torch

from polyport import LLM, SamplingParams
from polyport.conformance.cases import accepted_cases
from polyport.conformance.trial import trial
from polyport.registry.discovery import find_backends, open_platform
from support.tiny_models import as_prompts, assert_logprobs_match, random_tokens


def assert_conforms(device, backend, dtypes=None):
    """Runs every case that the backend accepts, and returns them."""
    platform = open_platform(device)
    catalogue = find_backends(platform)
    assert backend in catalogue.kernels, catalogue.unavailable[backend]
    kernels = catalogue.kernels[backend]
    cases = [case for dtype in dtypes or platform.dtypes for case in accepted_cases(backend, kernels, platform, dtype)]
    assert {case.candidate.kernel for case in cases}, "it accepts nothing"
    with torch.inference_mode(), platform.active():
        for case in cases:
            assert trial(case.candidate, platform, case.extents) is None, case
    return cases


def assert_llama_matches(checkpoints, device, backend=None, dtype="float16", family="llama-128", **options):
    """Through the whole engine, with chunks, mixed steps, a prefix hit and replayed decoding. Returns `explain()`."""
    shared = random_tokens(260, seed=0)  # past the largest page
    prompts = as_prompts(random_tokens(5, 1), shared + random_tokens(9, 2), [7], shared + random_tokens(20, 3))
    params = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=count, logprobs=2) for count in (9, 4, 6, 5)]
    limits = {"max_num_batched_tokens": 200, "max_num_seqs": 4}
    with LLM(checkpoints.folder(family), device=device, backend=backend, dtype=dtype, **limits | options) as llm:
        results = llm.generate(prompts, params) + llm.generate(as_prompts(random_tokens(11, 4)), params[:1])
        explanation = llm.explain()
    assert results[3].num_cached_tokens == 256
    for result in results:
        assert_logprobs_match(
            checkpoints.reference(family), result, {"float16": 0.08, "bfloat16": 0.6}.get(dtype, 2e-4)
        )
    return explanation
