"""The attention references against values worked out by hand or by a dense formula, and every backend against those."""

import math

import pytest
import torch

from polyport.batch import RowKind
from polyport.conformance.batches import Extent, example_batch, example_extents
from polyport.conformance.trial import make_scene, run_references
from polyport.kv_cache import CacheFormat, KVCache
from polyport.layers.chain import Chain
from polyport.ops import Attention, CacheWrite, PageCopy, PagedAttention, Step
from polyport.registry.binding import bind
from polyport.registry.discovery import open_platform
from polyport.registry.kernel import Candidate
from polyport.registry.reference import reference_kernel
from polyport.registry.rules import ALL_ROWS
from standins.common import attend_varlen, gather_pages
from support.platforms import HAS_GPU, triton_platform

CPU = open_platform("cpu")
ON_EACH_BACKEND = pytest.mark.parametrize(
    ("platform", "backend"),
    [(CPU, "reference"), (CPU, "cpu"), (CPU, "sdpa"), (triton_platform(), "triton")],
    ids=["reference", "cpu", "sdpa", "gpu"],
)
HEADS = {"dtype": torch.float32, "heads": 1, "kv_heads": 1, "head_dim": 32}


@pytest.mark.parametrize(
    "op",
    [*(op for op in Attention.cases(torch.float32) if not op.masked), *PagedAttention.cases(torch.float32)],
    ids=str,
)
def test_reference_is_the_dense_formula(op):
    """Masks meet theirs in the vision towers' tests."""
    candidate = Candidate("reference", reference_kernel(type(op)), (op,))
    scene = make_scene(candidate, CPU, example_extents(RowKind.ANY, ALL_ROWS))
    batch, (q, k, v) = scene.batch, scene.inputs
    if scene.cache:
        scales = scene.cache.host_scales if op.cache_dtype else (1, 1)
        k, v = scene.cache.keys.float() * scales[0], scene.cache.values.float() * scales[1]
    expected = attend_varlen(
        q, k, v, batch.query_starts.tolist(), batch.context_lens.tolist(), scene.cache and batch.page_table,
        scale=op.scale, causal=op.causal, window=op.window or (-1, -1), softcap=op.softcap, slopes=op.alibi_slopes,
        sqrt_alibi=op.sqrt_alibi, sinks=scene.steps[0].tensor("sinks"),
    )  # fmt: skip
    torch.testing.assert_close(run_references([op], scene)[0], expected.flatten(1), atol=2e-5, rtol=0)


def visible_keys(platform, backend, lengths, **options):
    """With equal scores and one-hot values, each output row shows which keys its query weights."""
    chain = Chain(Step(Attention(**HEADS, scale=1.0, **options)))
    bind([chain], platform, backend)
    batch, _ = example_batch([Extent(RowKind.FRESH, n, n) for n in lengths], 16, platform.device)
    values = torch.eye(32, device=platform.device)[: sum(lengths), None]
    weights = chain(batch, torch.zeros_like(values), torch.zeros_like(values), values).cpu()
    torch.testing.assert_close(weights, (weights > 0) / (weights > 0).sum(1, keepdim=True))
    return [row.nonzero().flatten().tolist() for row in weights]


@ON_EACH_BACKEND
def test_a_window_of_four_ends_at_the_query(platform, backend):
    assert visible_keys(platform, backend, [6], window=(3, 0))[-1] == [2, 3, 4, 5]


@ON_EACH_BACKEND
def test_a_two_sided_window_stays_within_its_image(platform, backend):
    seen = visible_keys(platform, backend, [4, 3], causal=False, window=(2, 1))
    assert seen == [[0, 1], [0, 1, 2], [0, 1, 2, 3], [1, 2, 3], [4, 5], [4, 5, 6], [4, 5, 6]]


def paged_chain(platform, backend, pages, dtype=torch.float32, **options):
    heads, cache = HEADS | {"dtype": dtype}, KVCache(1, 32, dtype)
    chain = Chain(
        Step(CacheWrite(**heads), cache=cache), Step(PagedAttention(**heads, scale=0.2, **options), cache=cache)
    )
    cache.allocate(pages, bind([chain], platform, backend).cache_format, platform.device)
    return chain, cache


def run_in_chunks(chain, platform, qkv, chunks, page_table):
    outputs, done = [], 0
    for kind, rows in chunks:
        batch, _ = example_batch([Extent(kind, rows, done + rows)], 16, platform.device)
        batch.page_table[0, : len(page_table)] = torch.tensor(page_table)
        batch.slots.copy_(torch.tensor([page_table[at // 16] * 16 + at % 16 for at in range(done, done + rows)]))
        outputs.append(chain(batch, *(x[done : done + rows].to(platform.device) for x in qkv)).cpu())
        done += rows
    return torch.cat(outputs)


@ON_EACH_BACKEND
@pytest.mark.parametrize("window", [None, (3, 0)])
def test_chunks_over_dirty_pages_give_the_dense_result(platform, backend, window):
    qkv = torch.randn(3, 33, 1, 32, generator=torch.Generator().manual_seed(0))
    chain, cache = paged_chain(platform, backend, 4, window=window)
    cache.keys.fill_(math.nan), cache.values.fill_(math.nan)
    chunks = [(RowKind.FRESH, 5), (RowKind.CONTINUED, 3), (RowKind.CONTINUED, 12), (RowKind.CONTINUED, 12)]
    actual = run_in_chunks(chain, platform, qkv, [*chunks, (RowKind.DECODE, 1)], [3, 0, 2])
    expected = attend_varlen(*qkv, [0, 33], [33], scale=0.2, causal=True, window=window or (-1, -1))
    torch.testing.assert_close(actual, expected.flatten(1), atol=1e-5, rtol=0)
    assert cache.keys[1].isnan().all()


@ON_EACH_BACKEND
def test_a_page_beyond_element_two_to_the_31(platform, backend):
    """The pool is 8 GiB of address space, of which one page is touched."""
    far = 2**31 // (16 * 32) + 1
    qkv = torch.randn(3, 9, 1, 32, generator=torch.Generator().manual_seed(0)).half()
    chain, cache = paged_chain(platform, backend, far + 1, torch.float16)
    chunks = [(RowKind.FRESH, 5), (RowKind.CONTINUED, 3), (RowKind.DECODE, 1)]
    assert torch.equal(*(run_in_chunks(chain, platform, qkv, chunks, [page]) for page in (far, 0)))
    assert torch.equal(gather_pages(cache.keys, [far], 9).cpu(), qkv[1])


@ON_EACH_BACKEND
def test_slot_minus_one_is_never_written(platform, backend):
    cache = KVCache(1, 32, torch.float32)
    chain = Chain(Step(CacheWrite(**HEADS), cache=cache))
    cache.allocate(2, bind([chain], platform, backend).cache_format, platform.device, clean=True)
    batch, _ = example_batch([Extent(RowKind.FRESH, 3, 3)], 16, platform.device)
    batch.slots.copy_(torch.tensor([0, 1, -1]))
    chain(batch, *torch.ones(3, 3, 1, 32, device=platform.device))
    for pool in (cache.keys, cache.values):
        assert pool.flatten(0, 1).any(2).flatten().nonzero().flatten().tolist() == [0, 1]


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_page_copy(layout):
    cache = KVCache(2, 8, torch.float32)
    cache.allocate(4, CacheFormat(layout, 16), torch.device("cuda" if HAS_GPU else "cpu"))
    before = [pool.normal_().clone() for pool in (cache.keys, cache.values)]
    op = PageCopy(dtype=torch.float32, heads=2, kv_heads=2, head_dim=8, layout=layout)
    op.reference(None, Step(op, cache=cache), torch.tensor([0, 3]), torch.tensor([2, 1]))
    assert torch.equal(cache.keys, before[0][[0, 3, 0, 3]])
    assert torch.equal(cache.values, before[1][[0, 3, 0, 3]])
