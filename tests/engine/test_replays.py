"""Replayed steps on an emulated device: decodes beside prompts, many prompts, and whatever is done to logits."""

from dataclasses import replace

import pytest
import torch

from polyport import LLM
from polyport.engine import choosing, replays, runner
from polyport.engine.logprobs import PendingLogprobs, tabulate
from polyport.engine.shapes import FEW_PROMPTS, MIXED
from support.graphs import GraphPlatform, graph_device
from support.replay_checks import (
    assert_adapters_match_in_waves,
    assert_adjustments_match,
    generate_in_waves,
    shapes_with_prompts,
)
from support.tiny_models import as_prompts, assert_logprobs_match, random_tokens
from support.tiny_vision import IMAGE_ID, noise, vision_checkpoint, with_images
from support.vendor_checks import NGRAM, TOLERANCES, assert_results_match, greedy, open_model


@pytest.mark.parametrize("family", ["llama-128", "qwen3.5-128", "swiftkv-grouped-128"])
def test_steps_with_prompts(checkpoints, family):
    checkpoints.folder(family)
    with graph_device() as platform:
        results, shapes = generate_in_waves(checkpoints, family, platform)
    assert all(shapes) and any(shape.prompts > FEW_PROMPTS for shape in shapes)
    assert len({shape for shape in shapes if shape.kind == MIXED}) > 1
    assert_results_match(checkpoints, family, results)


def test_adapters_beside_prompts(checkpoints, tmp_path):
    checkpoints.reference("llama-128")
    with graph_device() as platform:
        assert_adapters_match_in_waves(checkpoints, platform, tmp_path)


def test_images_beside_decodes(checkpoints, monkeypatch):
    monkeypatch.setattr("polyport.vision.patch_tower._REPLAY_ROWS", ())
    checkpoint = vision_checkpoint(checkpoints, "qwen3.5-128")
    requests = [("No image.", []), (f"{'And ' * 9}this (<image>) is", [noise(70, 41, 1)])]
    options = {"dtype": "float16", "max_num_batched_tokens": 40, "max_num_seqs": 2}
    with (
        graph_device() as platform,
        LLM(checkpoint.folder, device=platform, **options) as llm,
        shapes_with_prompts() as shapes,
    ):
        results = llm.generate([with_images(*each) for each in requests], greedy(4, logit_bias={IMAGE_ID: -100}))
    assert {shape.kind for shape in shapes[1:]} == {MIXED}
    for request, result in zip(requests, results, strict=True):
        assert_logprobs_match(checkpoint.seeing(*request), result, TOLERANCES["float16"])


def test_recordings_have_a_limit(checkpoints, monkeypatch):
    monkeypatch.setattr(replays, "_MOST_RARE_SHAPES", 2)
    monkeypatch.setattr(choosing, "_MOST_RECORDINGS", 2)
    checkpoints.folder("llama-128")
    with graph_device() as platform:
        results, shapes = generate_in_waves(checkpoints, "llama-128", platform)
    assert len({shape for shape in shapes if shape and shape.is_rare}) == 2
    assert_results_match(checkpoints, "llama-128", results)


@pytest.mark.parametrize(("launch_flops", "replayed"), [(1e12, [16, 64]), (1, [16, None])])
def test_a_long_prompt_is_replayed_only_if_its_launches_would_show(checkpoints, monkeypatch, launch_flops, replayed):
    monkeypatch.setattr("polyport.engine.shapes._MOST_PROMPT_ROWS_AT_START", 16)
    monkeypatch.setattr(GraphPlatform, "launch_flops", launch_flops)
    checkpoints.folder("llama-128")
    with (
        graph_device() as platform,
        open_model(checkpoints, "llama-128", platform, "float16") as llm,
        shapes_with_prompts() as shapes,
    ):
        results = [llm.generate(as_prompts(random_tokens(length, length)), greedy(2))[0] for length in (9, 50)]
    assert [shape and shape.rows for shape in shapes] == replayed
    assert_results_match(checkpoints, "llama-128", results)


@pytest.mark.parametrize(("in_one_graph", "drafts"), [(32, None), (0, None), (32, NGRAM)])
def test_adjusted_logits(checkpoints, monkeypatch, in_one_graph, drafts):
    monkeypatch.setattr(runner, "_MOST_ROWS_IN_ONE_GRAPH", in_one_graph)
    checkpoints.reference("llama-128")
    with graph_device() as platform:
        assert_adjustments_match(checkpoints, platform, speculative_config=drafts)


@pytest.mark.parametrize(("asked", "graphs"), [({"logprobs": None}, 1), ({"frequency_penalty": 1, "min_tokens": 9}, 2)])
def test_launches_of_a_decode_step(checkpoints, monkeypatch, asked, graphs):
    checkpoints.folder("llama-128")
    with graph_device() as platform, open_model(checkpoints, "llama-128", platform, dtype="bfloat16") as llm:
        updates, device, calls = llm.stream(*as_prompts([1, 2]), replace(greedy(9), **asked)), platform.emulator, []
        for _ in range(3):
            next(updates)
        launch, device.replays = device.launch, 0
        monkeypatch.setattr(device, "launch", lambda *call: calls.append(call[0].__name__) or launch(*call))
        next(updates)
        assert ([name for name in calls if name not in ("__len__", "__get__")], device.replays) == (
            ["copy_"] * graphs,
            graphs,
        )
        updates.close()


@pytest.mark.parametrize(("width", "rivals"), [(1024, 0), (1024, 5), (1024, 20), (301, 3), (96, 96)])
def test_table_of_logprobs(width, rivals):
    logits = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    logits[1, :7] += 9  # the likeliest are then all in one block
    expected, tokens = logits.log_softmax(1), [5, 90, 0]
    rows = PendingLogprobs(tabulate(logits, torch.tensor(tokens), rivals), [rivals] * 3).read()
    for found, token, row in zip(rows, tokens, expected, strict=True):
        assert set(found) == {token, *row.topk(rivals).indices.tolist()}
        for each, entry in found.items():
            assert (entry.logprob, entry.rank) == (
                pytest.approx(row[each].item(), abs=1e-5),
                (row > row[each]).sum() + 1,
            )
