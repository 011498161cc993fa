"""The hint about shared prefixes: which groups are chosen, and what kernels are told."""

import pytest

from polyport.engine.schedule import Sequence
from polyport.engine.sharing import PrefixFinder
from polyport.ops import PagedAttention
from polyport.registry.reference import reference_kernel
from support.graphs import graph_device
from support.tiny_models import as_prompts, random_tokens
from support.vendor_checks import assert_results_match, greedy, open_model


def decoding(*texts, page_size=16):
    """A letter stands for 128 tokens, and one more token follows."""
    return [
        Sequence([], 0, computed=128 * len(text) + 1, pages=[
            (text[: at // 128 + 1], at) if at < 128 * len(text) else object()
            for at in range(0, 128 * len(text) + 1, page_size)
        ])
        for text in texts
    ]  # fmt: skip


@pytest.mark.parametrize("page_size", [16, 128])
@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["abc", "def", "ghi"], []),
        (["ab", "ac", "ad"], []),
        (["abc", "xyz", "abd", "xyz", "q"], [([0, 2], 256), ([1, 3], 384)]),
        (["abc", "abc", "abd", "abe"], [([0, 1, 2, 3], 256)]),
        (["abcccccc", "abcccccc", "abdddddd", "abdddddd"], [([0, 1], 1024), ([2, 3], 1024)]),
        (["abcccccc", "abcccccc", "abd", "ab"], [([0, 1], 1024), ([2, 3], 256)]),
        (["abc", "abc", "abd", "abd"], [([0, 1, 2, 3], 256)]),
        (["abcd", "abcd", "abef", "abef"], [([0, 1], 512), ([2, 3], 512)]),
    ],
)
def test_the_groups_that_save_most(texts, expected, page_size):
    assert sorted(PrefixFinder(page_size, 1).find(decoding(*texts, page_size=page_size))) == expected


def test_a_small_saving_gives_no_hint():
    assert [bool(PrefixFinder(16, least).find(decoding("abc", "abc"))) for least in (384, 385)] == [True, False]


def test_kernels_are_told_in_replayed_and_mixed_steps(checkpoints, monkeypatch):
    seen, attend = set(), PagedAttention.reference

    def check_and_attend(op, batch, step, *tensors):
        if batch.shared:
            members, starts, lengths = (each.tolist() for each in batch.shared)
            assert len(members) == batch.kinds.count(batch.kinds[0])
            for start, stop, length in zip(starts, starts[1:], lengths, strict=False):
                if own := members[start:stop]:
                    assert len(batch.page_table[own, : length // op.page_size].unique(dim=0)) == 1
                    assert batch.context_lens[own].min() > length
                    seen.add((len(batch.kind), len(own), length))
        return attend(op, batch, step, *tensors)

    monkeypatch.setattr(PagedAttention, "reference", check_and_attend)
    monkeypatch.setattr(reference_kernel(PagedAttention), "reads_shared_once", True)
    first, second = random_tokens(260, 0), random_tokens(390, 1)
    prompts = [start + random_tokens(3, seed) for seed, start in enumerate([first, first, second, second, second])]
    checkpoints.folder("llama-128")
    with graph_device() as platform:
        platform.least_shared_saving = 256
        with open_model(checkpoints, "llama-128", platform, max_num_seqs=8, max_num_batched_tokens=300) as llm:
            results = llm.generate(as_prompts(*prompts), [greedy(count) for count in (7, 9, 4, 6, 8)])
    assert {(1, 2, 256), (1, 3, 384), (1, 2, 384), (2, 2, 256)} <= seen
    assert_results_match(checkpoints, "llama-128", results)
