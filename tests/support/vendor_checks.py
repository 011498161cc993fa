"""The checks that every vendor's backend faces, emulated or on its own chip."""

from contextlib import ExitStack
from copy import deepcopy
from itertools import chain

import torch

from polyport import LLM, SamplingParams
from polyport.conformance.cases import accepted_cases
from polyport.conformance.trial import trial
from polyport.engine.drafts import Drafter
from polyport.registry.discovery import find_backends, open_platform
from support.drafts import Scripted, at_random
from support.tiny_models import FAMILIES, as_prompts, assert_logprobs_match, expected_logprobs, random_tokens
from support.tiny_vision import IMAGE_ID, noise, vision_checkpoint, with_images

TOLERANCES = {"float32": 2e-4, "float16": 0.08, "bfloat16": 0.35}
WIDE_FAMILIES = [f"{name}-128" for name in FAMILIES]
VISION_FAMILIES = ["idefics3-128", "qwen3.5-128"]
NGRAM, MTP = ({"method": method, "num_speculative_tokens": 3} for method in ("ngram", "mtp"))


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


def greedy(count, **options):
    return SamplingParams(temperature=0, ignore_eos=True, max_tokens=count, logprobs=2, **options)


def open_model(checkpoints, family, device, dtype="float16", **options):
    limits = {"max_num_batched_tokens": 100, "max_num_seqs": 4}
    return LLM(checkpoints.folder(family), device=device, dtype=dtype, **limits | options)


def generate_awkwardly(llm):
    """With chunks, mixed steps, prompt log-probabilities, a prefix hit, and replayed decoding with padding."""
    shared = random_tokens(132, seed=0)  # past the largest page that a platform asks for
    prompts = as_prompts(random_tokens(5, 1), shared + random_tokens(9, 2), [7], shared + random_tokens(20, 3))
    results = llm.generate(prompts, [greedy(9, prompt_logprobs=1), *map(greedy, (4, 6, 5))])
    assert results[3].num_cached_tokens == 128
    return results + llm.generate(as_prompts(random_tokens(11, 4)), greedy(9))


def generate_with_drafts(llm, plain, script=None):
    """Asks again for the first and the last of `generate_awkwardly`'s answers, with drafts that are partly right."""
    plain = plain[0], plain[-1]
    llm.engine.drafter = Scripted(plain, script or at_random(0))
    results = llm.generate(as_prompts(*(each.prompt_token_ids for each in plain)), greedy(9))
    outputs = [each.outputs[0] for each in results]
    assert 0 < sum(each.num_accepted_tokens for each in outputs) < sum(each.num_draft_tokens for each in outputs)
    return results


def assert_results_match(checkpoints, family, results, dtype="float16"):
    model, tolerance = checkpoints.reference(family), TOLERANCES[dtype]
    if hasattr(model.config, "num_experts"):
        results = [_without_close_routing(model, each, tolerance / 4) for each in results]
        kept = [found is not None for each in results for found in each.outputs[0].logprobs]
        assert sum(kept) > len(kept) / 2
    for result in results:
        assert_logprobs_match(model, result, tolerance)


def _without_close_routing(model, result, margin):
    """Blanks what follows from a row whose router is within `margin` of choosing another expert, as rounding may.

    A convolution hands the difference on to the next few rows too.
    """
    result, gaps, top_k = deepcopy(result), [], model.config.num_experts_per_tok
    [output] = result.outputs

    def note_gaps(router, inputs):
        best = (inputs[0] @ router.weight.T).topk(top_k + 1).values
        gaps.append((best[..., -2] - best[..., -1]).flatten())

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".mlp.gate"):
                hooks.enter_context(module.register_forward_pre_hook(note_gaps))
        expected_logprobs(model, result.prompt_token_ids + output.token_ids)
    close = (torch.stack(gaps).amin(0) < margin).nonzero().flatten().tolist()
    doubtful = {row + 1 + later for row in close for later in range(getattr(model.config, "linear_conv_kernel_dim", 1))}
    for first, reported in ((0, result.prompt_logprobs or []), (len(result.prompt_token_ids), output.logprobs)):
        reported[:] = [None if at in doubtful else found for at, found in enumerate(reported, first)]
    return result


def assert_drafts_match(checkpoints, device, family, dtype="float16", **options):
    """Qwen3.5's own head drafts first, and then a script does."""
    model, proposals = checkpoints.reference(family), []
    with open_model(checkpoints, family, device, dtype, speculative_config=MTP, **options) as llm:
        heads = llm.engine.drafter

        class Watched(Drafter):
            def propose(self, answer):
                proposals.append((list(answer.tokens), heads.propose(answer)))
                return proposals[-1][1]

        llm.engine.drafter = Watched()
        results = generate_awkwardly(llm)
        results += generate_with_drafts(llm, results)
    assert_results_match(checkpoints, family, results, dtype)
    full = [each for each in proposals if len(each[1]) == 3]
    assert len(full) >= 8
    for tokens, drafts in full[::2]:
        for draft, logits in zip(drafts, model.guess(tokens, 3), strict=True):
            assert logits.max() - logits[draft] < TOLERANCES[dtype]
            if draft != logits.argmax():  # a near tie, after which the two guess from different tokens
                break


def assert_sees(checkpoints, device, family, **options):
    """Two images split across chunks beside a prompt of text, and then a prefix hit on the images."""
    checkpoint, images = vision_checkpoint(checkpoints, family), [noise(70, 41, 1), noise(25, 40, 2)]
    start = f"First (<image>), {'and ' * 25}then (<image>): which of the two is "
    batches = [(f"{start}larger?", images), ("No image.", [])], [(f"{start}brighter?", images)]
    params = greedy(4, logit_bias={IMAGE_ID: -100})  # or transformers would look for one more image
    options |= {"device": device, "dtype": "float16", "max_num_batched_tokens": 100, "max_num_seqs": 2}
    with LLM(checkpoint.folder, **options) as llm:
        results = [result for each in batches for result in llm.generate([with_images(*x) for x in each], params)]
    assert results[-1].num_cached_tokens >= 128
    for request, result in zip(chain(*batches), results, strict=True):
        assert_logprobs_match(checkpoint.seeing(*request), result, TOLERANCES["float16"])


def assert_llama_matches(checkpoints, device, backend=None, dtype="float16", family="llama-128", **options):
    """Through the whole engine. Returns `explain()`."""
    with open_model(checkpoints, family, device, dtype, backend=backend, **options) as llm:
        results, explanation = generate_awkwardly(llm), llm.explain()
    assert_results_match(checkpoints, family, results, dtype)
    return explanation
