"""Speculative decoding changes no answer. Random weights accept nothing, so most drafters here are scripted."""

from collections import Counter

import pytest
import torch

from polyport import LLM, PolyportError, SamplingParams
from polyport.engine.drafts import Drafter
from support.drafts import Scripted, at_random
from support.platforms import HAS_GPU, triton_platform
from support.tiny_models import (
    as_prompts,
    assert_logprobs_match,
    expected_logprobs,
    page_bytes,
    random_tokens,
)

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
DEVICES = {"cpu": lambda: "cpu", "gpu": triton_platform}


def on_each_device(*families):
    """Triton's interpreter is slow, so it takes only the first."""
    return [(family, "cpu") for family in families] + [(family, "gpu") for family in families[: None if HAS_GPU else 1]]


def greedy(**options):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | options)


def tokens_of(results):
    return [[output.token_ids for output in result.outputs] for result in results]


@pytest.mark.parametrize("family", ["qwen3.5", "qwen2", "swiftkv"][: None if HAS_GPU else 1])
def test_any_drafts_leave_answers_and_logprobs_as_they_are_on_triton(checkpoints, family):
    """With chunks, prefix hits and preemption. A prompt's last chunk is exactly as long as a step of drafts."""
    model, shared = checkpoints.reference(family), random_tokens(40, 0)
    length = 40 if HAS_GPU else 9
    prompts = as_prompts(shared + random_tokens(12, 1), [7], shared + random_tokens(11, 2), random_tokens(13, 3))
    params = [greedy(max_tokens=length, logprobs=2)] * 3 + [greedy(max_tokens=length, logprobs=0, prompt_logprobs=1)]
    with LLM(checkpoints.folder(family), device="cpu") as llm:
        plain = llm.generate(prompts, params)
    limits = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_memory_bytes": 8 * page_bytes(model.config)}
    with LLM(checkpoints.folder(family), device=triton_platform(), speculative_config=NGRAM, **limits) as llm:
        llm.engine.drafter = Scripted(plain, at_random(0))
        results = llm.generate(prompts, params)
        llm.engine.scheduler.audit()
        assert 0.3 < llm.acceptance_rate < 0.9
        assert llm.engine.scheduler.preemptions > 0 or length < 40
    assert tokens_of(results) == tokens_of(plain)
    for result in results:
        assert_logprobs_match(model, result, 2e-4)


@pytest.mark.parametrize(
    ("script", "verified", "accepted"), [({1: "+--"}, 3, 1), ({1: "++"}, 2, 2), ({1: "---", 2: "+++"}, 6, 3)]
)
def test_refused_drafts_are_rolled_back_from_the_recurrent_state(checkpoints, script, verified, accepted):
    prompts, params = as_prompts(random_tokens(4, 0)), greedy(max_tokens=9, logprobs=3)
    with LLM(checkpoints.folder("qwen3.5"), device="cpu", speculative_config=NGRAM) as llm:
        llm.engine.drafter = Scripted(llm.generate(prompts, params), lambda each: script.get(len(each.tokens) - 4, ""))
        [result] = llm.generate(prompts, params)
    assert (result.outputs[0].num_draft_tokens, result.outputs[0].num_accepted_tokens) == (verified, accepted)
    assert_logprobs_match(checkpoints.reference("qwen3.5"), result, 2e-4)


def test_nothing_after_a_stop_is_kept(checkpoints):
    prompts = as_prompts(random_tokens(9, 0))
    with LLM(checkpoints.folder(), device="cpu", speculative_config=NGRAM) as llm:
        plain = llm.generate(prompts, greedy(max_tokens=8))
        llm.engine.drafter, [[tokens]] = Scripted(plain, lambda _: "+++"), tokens_of(plain)
        [result] = llm.generate(prompts, greedy(max_tokens=8, stop_token_ids=[tokens[2]]))
        llm.engine.scheduler.audit()
    assert result.outputs[0].token_ids == tokens[: tokens.index(tokens[2]) + 1]


def test_sampled_tokens_keep_the_models_distribution(checkpoints):
    """A drafter that always pushes the likeliest token must not make it any likelier."""
    model, prompt, count, temperature = checkpoints.reference(), random_tokens(6, 0), 3000, 0.5

    def chances(tokens):
        scores = expected_logprobs(model, tokens)[-1] / temperature
        return scores.masked_fill(scores < scores.topk(3).values[-1], -torch.inf).softmax(0)

    expected = {(): 1.0}
    for _ in range(3):
        steps = {start: chances([*prompt, *start]) for start in expected}
        expected = {
            (*start, token): chance * steps[start][token].item()
            for start, chance in expected.items()
            for token in steps[start].nonzero()[:, 0].tolist()
        }
    likeliest = {start[:1]: int(chances([*prompt, start[0]]).argmax()) for start in expected}

    class Pushy(Drafter):
        def propose(self, answer):
            return [likeliest.get(tuple(answer.output.token_ids), 0)]

    with LLM(checkpoints.folder(), device="cpu", speculative_config=NGRAM, max_num_seqs=16) as llm:
        llm.engine.drafter = Pushy()
        params = SamplingParams(n=count, temperature=temperature, top_k=3, max_tokens=3, seed=0, ignore_eos=True)
        [result] = llm.generate(as_prompts(prompt), params)
        assert llm.engine.verified_drafts > count / 2
        assert 0.3 < llm.acceptance_rate < 0.9
    seen = Counter(tuple(output.token_ids) for output in result.outputs)
    assert seen.keys() <= expected.keys()
    # Chi-squared with 26 degrees of freedom passes 54.1 once in a thousand times.
    assert sum((seen[text] - count * chance) ** 2 / (count * chance) for text, chance in expected.items()) < 54.1


@pytest.mark.parametrize(("family", "device"), on_each_device("qwen3.5", "qwen3.5-moe"))
def test_mtp_drafts_are_the_dense_references(checkpoints, family, device):
    """Every other proposal is swapped for the truth, so that the heads also follow accepted drafts.

    The last prompt matches the first up to the end of a page, and differs in the very next token.
    """
    model, first = checkpoints.reference(family), random_tokens(58, 0)
    prompts = as_prompts(first, random_tokens(3, 1)), as_prompts(first[:52] + [9] * 5), as_prompts([*first[:48], 1, 2])
    params = greedy(max_tokens=20 if device == "cpu" or HAS_GPU else 6, logprobs=1)
    with LLM(checkpoints.folder(family), device="cpu") as llm:
        plain = [result for each in prompts for result in llm.generate(each, params)]
    options = {"speculative_config": MTP, "max_num_batched_tokens": 40, "max_num_seqs": 4}
    with LLM(checkpoints.folder(family), device=DEVICES[device](), **options) as llm:
        heads, truth, proposals = llm.engine.drafter, Scripted(plain, at_random(2)), []

        class Watched(Drafter):
            def propose(self, answer):
                proposals.append((list(answer.tokens), heads.propose(answer)))
                return truth.propose(answer) if len(proposals) % 3 else proposals[-1][1]

        llm.engine.drafter = Watched()
        results = [result for each in prompts for result in llm.generate(each, params)]
        llm.engine.scheduler.audit()
    assert tokens_of(results) == tokens_of(plain)
    assert [result.num_cached_tokens for result in results] == [0, 0, 48, 0]
    assert sum(len(drafts) == 3 for _, drafts in proposals) >= 4
    for tokens, drafts in proposals:
        assert drafts == [int(logits.argmax()) for logits in model.guess(tokens, len(drafts))]


def test_lookup_proposes_what_followed_the_longest_match(checkpoints):
    with LLM(checkpoints.folder(), device="cpu", speculative_config=NGRAM | {"prompt_lookup_min": 2}) as llm:

        def propose(*tokens):
            return llm.engine.drafter.propose(type("Text", (), {"tokens": list(tokens)})())

        assert propose(1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 7, 1, 2, 3) == [4, 5, 6]
        assert propose(2, 3, 4, 5, 6, 2, 3, 7, 8, 9, 2, 3) == [7, 8, 9]
        assert propose(5, 6, 5, 6) == [5, 6, 5]
        assert propose(1, 2, 3, 2) == propose(1) == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle"}, "method must be one of mtp, ngram"),
        ({"method": "mtp"}, "no MTP head"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens must be"),
        ({"method": "ngram", "model": "x"}, "unknown key 'model'"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 2}, "more than"),
        ("ngram", "must be a dict"),
    ],
)
def test_bad_configs_are_refused(checkpoints, config, message):
    with pytest.raises(PolyportError, match=message):
        LLM(checkpoints.folder(), device="cpu", speculative_config=config)
