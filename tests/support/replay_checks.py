"""Requests that reach the rarer recordings, for an emulated device or a real one."""

from contextlib import contextmanager
from itertools import cycle, islice
from unittest import mock

import torch

from polyport.engine.replays import Replays
from support.adapters import ALL_LINEAR, make_adapter
from support.tiny_models import as_prompts, assert_logprobs_match, random_tokens
from support.vendor_checks import TOLERANCES, assert_results_match, greedy, open_model


@contextmanager
def shapes_with_prompts():
    """The shape, or None, of each step that has prompts."""
    shapes, shape_for = [], Replays.shape_for

    def watched(replays, schedule):
        shape = shape_for(replays, schedule)
        shapes.extend([shape] * bool(schedule.chunks))
        return shape

    with mock.patch.object(Replays, "shape_for", watched):
        yield shapes


def generate_in_waves(checkpoints, family, device, dtype="float16", adapters=(None,), **options):
    """Many prompts at once, then more whenever seats come free, and one in chunks. Also returns the steps' shapes."""
    lengths = [1, 5, 3, 2, 7, 4, 1, 6, 2, 3, 9, 4, 11, 2, 35, 6, 120, 17]
    prompts = as_prompts(*(random_tokens(length, seed) for seed, length in enumerate(lengths)))
    with (
        open_model(checkpoints, family, device, dtype, max_num_seqs=12, max_num_batched_tokens=64, **options) as llm,
        shapes_with_prompts() as shapes,
    ):
        params = [greedy(2 + index * 3 % 5) for index in range(len(prompts))]
        return llm.generate(prompts, params, list(islice(cycle(adapters), len(prompts)))), shapes


def assert_adapters_match_in_waves(checkpoints, device, folder, **options):
    base = checkpoints.reference("llama-128")
    kinds = ALL_LINEAR, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    made = [make_adapter(base, folder / str(seed), seed, **kind) for seed, kind in enumerate(kinds)]
    requests, models = zip(made[0], (None, base), made[0], made[1], strict=True)
    results, shapes = generate_in_waves(
        checkpoints, "llama-128", device, "float32", requests, enable_lora=True, **options
    )
    assert any(shape and shape.decodes and shape.adapted for shape in shapes)
    for model, result in zip(cycle(models), results):
        assert_logprobs_match(model, result, 1e-3)


def assert_adjustments_match(checkpoints, device, **options):
    """Each token must be the likeliest by a dense formula, beside requests that adjust otherwise or not at all."""
    biases = {5: 6.0, 9: 5.5}
    asked = [
        {"repetition_penalty": 1.8, "logit_bias": biases},
        {},
        {"frequency_penalty": 0.7, "presence_penalty": 0.9, "logit_bias": biases},
        {"min_tokens": 5, "stop_token_ids": [7], "logit_bias": {7: 100}},
        {"presence_penalty": -2, "repetition_penalty": 0.7},
    ]
    prompts = [random_tokens(3 + seed, seed) * 2 for seed in range(len(asked))]
    with open_model(checkpoints, "llama-128", device, "float32", **options) as llm:
        results = llm.generate(as_prompts(*prompts), [greedy(8 + at, **own) for at, own in enumerate(asked)])
    assert_results_match(checkpoints, "llama-128", results, "float32")
    assert len(results[3].outputs[0].token_ids) == 6
    for prompt, own, result in zip(prompts, asked, results, strict=True):
        answer = result.outputs[0].token_ids
        with torch.no_grad():
            rows = checkpoints.reference("llama-128")(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        for at, logits in enumerate(rows):
            for token, bias in own.get("logit_bias", {}).items():
                logits[token] += bias
            if at < own.get("min_tokens", 0):
                logits[7] = -torch.inf
            seen, penalty = list({*prompt, *answer[:at]}), own.get("repetition_penalty", 1)
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
            counts = torch.tensor(answer[:at], dtype=torch.long).bincount(minlength=len(logits))
            logits -= own.get("frequency_penalty", 0) * counts + own.get("presence_penalty", 0) * (counts > 0)
            assert logits.max() - logits[answer[at]] < TOLERANCES["float32"]
