"""Each backend's draws against the distribution that transformers' own filters give."""

import math

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from polyport.batch import RowKind
from polyport.conformance.batches import Extent, example_batch
from polyport.layers.chain import Chain
from polyport.ops import Sample, Step
from polyport.registry.binding import bind
from polyport.registry.discovery import open_platform
from polyport_backends.triton.sampling import _find_floors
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


@pytest.mark.parametrize("kind", ["peaked", "flat", "tied", "masked", "one lane"])
def test_triton_filters_on_a_large_vocabulary(kind):
    """Its shortlist has 1,024 lanes of this row. The floor shows a wrong one, which a draw seldom would."""
    platform, generator = triton_platform(), torch.Generator().manual_seed(0)
    row = torch.randn(40000, generator=generator) * (1 if kind == "flat" else 4)
    row = row.round().clamp(max=5) if kind == "tied" else row
    row[30:] -= math.inf if kind == "masked" else 0
    row[7::8192] += 30 * (kind == "one lane")
    settings = [(1, 1, 1, 0), (0.7, 50, 0.9, 0), (1, 1024, 1, 0), (1, 1500, 0.99, 0), (0.8, 0, 0.9, 0), (3, 0, 0.9, 0)]
    rows, floors = len(settings), torch.empty(len(settings), device=platform.device)
    inputs = (each.to(platform.device) for each in (row.repeat(rows, 1), torch.tensor(settings)))
    _find_floors[(rows,)](*inputs, floors, floors.new_empty(rows, 8192), len(row), 8192, 8, False, num_warps=16)
    for (temperature, top_k, top_p, _), floor in zip(settings, floors.tolist(), strict=True):
        ranked = row.sort(descending=True).values.double()
        ranked = ranked[(ranked >= ranked[top_k - 1]) & ranked.isfinite()]
        shares = (ranked / temperature).softmax(0)
        last = ranked[(shares.cumsum(0) - shares < top_p) | (top_p == 1)][-1]
        assert (row >= floor).sum() == pytest.approx((row >= last).sum().item(), rel=2e-4)
