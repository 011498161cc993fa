"""Each backend's draws against the distribution that transformers' own filters give."""

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from polyport.batch import RowKind
from polyport.conformance.batches import Extent, example_batch
from polyport.layers.chain import Chain
from polyport.ops import Sample, Step
from polyport.registry.binding import bind
from polyport.registry.discovery import open_platform
from support.platforms import HAS_GPU, triton_platform

CPU = open_platform("cpu")
BACKENDS = {"reference": CPU, "cpu": CPU, "triton": triton_platform()}


def draw(backend, logits, settings, count):
    platform = BACKENDS[backend]
    chain = Chain(Step(Sample(dtype=torch.float32, vocabulary=len(logits))))
    bind([chain], platform, backend)
    batch, _ = example_batch([Extent(RowKind.DECODE, 1, 1)], 16, platform.device)
    # Neighbouring keys are the hardest case for the hash.
    inputs = logits.repeat(count, 1), torch.tensor([settings] * count, dtype=torch.float32), torch.arange(count)
    return chain(batch, *(each.to(platform.device) for each in inputs)).cpu()


@pytest.mark.parametrize("backend", ["reference", "cpu", *(["triton"] if HAS_GPU else [])])
@pytest.mark.parametrize(
    "settings", [(1, 0, 1, 0), (0.7, 8, 1, 0), (1.5, 0, 0.6, 0), (1, 0, 1, 0.2), (2, 12, 0.7, 0.1)]
)
def test_draws_follow_the_filtered_distribution(backend, settings):
    temperature, top_k, top_p, min_p = settings
    logits, count = torch.randn(40, generator=torch.Generator().manual_seed(1)), 20000
    scores = logits[None]
    filters = TopKLogitsWarper(top_k or 40), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)
    for warper in (TemperatureLogitsWarper(float(temperature)), *filters):
        scores = warper(None, scores)
    expected, seen = scores[0].softmax(0) * count, draw(backend, logits, settings, count).bincount(minlength=40)
    kept = expected > 0
    assert torch.equal(seen > 0, kept)
    chi_square, freedom = ((seen - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("backend", BACKENDS)
def test_greedy_takes_the_first_of_equals(backend):
    logits = torch.zeros(5000).index_fill(0, torch.tensor([4999, 2100, 37, 21]), 1.0)
    assert draw(backend, logits, (0, 0, 1, 0), 1).item() == 21


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
@pytest.mark.parametrize("settings", [(0, 0, 1, 0), (1, 5, 0.5, 0.1)])
def test_broken_logits_still_give_a_real_token(backend, value, settings):
    assert 0 <= draw(backend, torch.full((50,), value), settings, 1).item() < 50
