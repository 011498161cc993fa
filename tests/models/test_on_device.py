"""Tiny models on whatever `--device` names: every family by its defaults, and Llama with each of its backends."""

import pytest
import torch

from polyport.group import Group
from polyport.options import dtype_name
from polyport.parallel.launcher import on_loopback
from polyport.registry.discovery import find_backends, open_platform
from support.replay_checks import assert_adapters_match_in_waves, assert_adjustments_match, generate_in_waves
from support.tiny_models import as_prompts, random_tokens
from support.vendor_checks import (
    NGRAM,
    VISION_FAMILIES,
    WIDE_FAMILIES,
    assert_drafts_match,
    assert_llama_matches,
    assert_results_match,
    assert_sees,
    greedy,
    open_model,
)

SMALL_CACHE = {"kv_cache_memory_bytes": 2**26}


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", find_backends(open_platform(metafunc.config.getoption("--device"))).kernels)


def best_dtype(device):
    """Some vendors' delta rules take only bfloat16."""
    return dtype_name(open_platform(device).dtypes[0])


def test_llama(checkpoints, device, backend):
    dtype = "bfloat16" if backend == "amx" else "float16"
    assert f"Platform {device.partition(':')[0]}" in assert_llama_matches(checkpoints, device, backend, dtype)


@pytest.mark.parametrize("family", WIDE_FAMILIES)
def test_family(checkpoints, device, family):
    assert_llama_matches(checkpoints, device, family=family, **SMALL_CACHE)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_vision(checkpoints, device, family):
    assert_sees(checkpoints, device, family, **SMALL_CACHE)


@pytest.mark.parametrize("family", ["llama-128", "qwen3.5-128", "swiftkv-grouped-128"])
def test_steps_with_prompts(checkpoints, device, family):
    if not open_platform(device).mixed_replay_sizes:
        pytest.skip("this platform does not replay mixed steps")
    results, shapes = generate_in_waves(checkpoints, family, device, **SMALL_CACHE)
    assert any(shape and shape.decodes and shape.prompts for shape in shapes)
    assert_results_match(checkpoints, family, results)


def test_adapters_beside_prompts(checkpoints, device, tmp_path):
    if not open_platform(device).mixed_replay_sizes:
        pytest.skip("this platform does not replay mixed steps")
    assert_adapters_match_in_waves(checkpoints, device, tmp_path, **SMALL_CACHE)


@pytest.mark.parametrize("drafts", [None, NGRAM], ids=["plain", "ngram"])
def test_adjusted_logits(checkpoints, device, drafts):
    assert_adjustments_match(checkpoints, device, speculative_config=drafts, **SMALL_CACHE)


def test_a_large_batch_with_shared_prefixes(checkpoints, device):
    """Two groups and a loner, some of which arrive while others decode."""
    starts = [random_tokens(390, 0), random_tokens(260, 1)] * 22 + [[]]
    prompts = as_prompts(*(start + random_tokens(2 + seed % 7, seed) for seed, start in enumerate(starts)))
    options = {"max_num_seqs": 40, "max_num_batched_tokens": 512, **SMALL_CACHE}
    with open_model(checkpoints, "llama-128", device, **options) as llm:
        results = llm.generate(prompts, [greedy(6 + index % 5) for index in range(len(prompts))])
    assert_results_match(checkpoints, "llama-128", results[::4] + results[1::4])


def test_delta_net_with_drafts(checkpoints, device):
    assert_drafts_match(checkpoints, device, "qwen3.5-128", best_dtype(device), **SMALL_CACHE)


@pytest.mark.parametrize("family", ["llama-128", "qwen3.5-128"])
def test_one_rank_through_the_collective_backend(checkpoints, device, family):
    options = {"family": family, "distributed_executor_backend": "mp", **SMALL_CACHE}
    assert "AllReduce" in assert_llama_matches(checkpoints, device, dtype=best_dtype(device), **options)


def test_collectives_replay_on_new_values(device):
    platform = open_platform(device)
    if not platform.records_collectives:
        pytest.skip("this platform does not record collectives")
    with platform.active(), on_loopback():
        group = Group(platform.collective_backend, torch.distributed.HashStore(), "alone", 0, 1, 30)
        x, y = torch.zeros(2, 8, 64, device=platform.device)

        def talk():
            y.copy_(group.broadcast(group.all_to_all(group.all_gather(group.reduce_scatter(group.all_reduce(x + 1))))))

        talk()
        recorder = platform.recorder()
        recorder.begin()
        talk()
        replay = recorder.end()
        x.normal_()
        replay(None)
        assert torch.equal(y, x + 1)
        del replay
        group.close()
