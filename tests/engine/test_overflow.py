"""A request whose activations overflow gets an error, and must be the only one that does."""

from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from polyport.batch import RowKind
from polyport.kv_cache import CacheFormat
from polyport.registry.discovery import open_platform
from standins import nvidia, xpu
from support.tiny_models import VOCABULARY, as_prompts, random_tokens
from support.vendor_checks import NGRAM, assert_results_match, greedy, open_model

OVERFLOWS = VOCABULARY - 1


@pytest.fixture
def overflowing(checkpoints, tmp_path, monkeypatch):
    """Gives one token of a family an embedding that is too large for float16."""

    def edit(family):
        folder = checkpoints.edited(tmp_path, family)
        stored = load_file(folder / "model.safetensors")
        [embedding] = (each for name, each in stored.items() if "embed_tokens" in name)
        embedding[OVERFLOWS] = 1e6
        save_file(stored, folder / "model.safetensors")
        monkeypatch.setattr(checkpoints, "folder", lambda _: folder)

    return edit


@pytest.mark.parametrize("family", ["llama-128", "swiftkv-128"])
@pytest.mark.parametrize(
    ("vendor", "setup", "backend", "kinds"),
    [
        (xpu, "Intel GPU", None, RowKind.DECODE | RowKind.CONTINUED),
        (nvidia, "sm90", "attention.prompt=fa3,attention.decode=sdpa", RowKind.CONTINUED),
    ],
    ids=["xpu", "fa3"],
)
def test_later_owners_of_its_pages_are_unharmed(checkpoints, overflowing, family, vendor, setup, backend, kinds):
    """The first ends its prompt in one such page, and the second decodes into another."""
    overflowing(family)
    with vendor.SETUPS[setup]():
        platform = open_platform(vendor.DEVICE)
        platform.cache_format = CacheFormat("NHD", 64)
        with open_model(checkpoints, family, platform, backend=backend, enable_prefix_caching=False) as llm:
            [spoilt] = llm.generate(as_prompts([OVERFLOWS] * 256), greedy(1))
            results = llm.generate(as_prompts(random_tokens(105, 0), random_tokens(62, 1)), greedy(5))
            assert llm.binding.kinds_needing_clean_pages & ~RowKind.FRESH == kinds
    assert (spoilt.outputs[0].finish_reason, spoilt.outputs[0].token_ids) == ("error", [])
    assert_results_match(checkpoints, family, results)


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("qwen3-next", {}), ("llama", {"tensor_parallel_size": 2})]
)
def test_a_prefix_that_it_computed_is_computed_again(checkpoints, overflowing, family, options, caplog):
    overflowing(family)
    shared = random_tokens(40, 0)
    with open_model(checkpoints, family, "cpu", **options) as llm:
        spoilt, bystander = llm.generate(as_prompts([*shared, OVERFLOWS, 1, 2], [3, 4]), greedy(3))
        results = [llm.generate(as_prompts([*shared, last]), greedy(3))[0] for last in (5, 6)]
    assert [each.num_cached_tokens for each in results] == [0, 32]
    assert "overflowed" in spoilt.outputs[0].stop_reason
    assert_results_match(checkpoints, family, [bystander, *results])
    assert caplog.text.count("overflowed") == 1


@pytest.mark.parametrize("options", [{}, {"speculative_config": NGRAM}, {"pipeline_parallel_size": 2}])
def test_prompts_that_came_with_it_are_computed_again(checkpoints, overflowing, options):
    """The reference's attention spreads NaN to all of a chunk's rows."""
    overflowing("llama")
    shared = random_tokens(40, 0)
    prompts = as_prompts([*shared, OVERFLOWS, 1, 2], [*shared, 5], [*shared, 6], [7, 8] * 4)
    with open_model(checkpoints, "llama", "cpu", backend="reference", **options) as llm:
        _, *results = llm.generate(prompts, [greedy(3), greedy(1), greedy(5), greedy(5)])
        llm.engine.scheduler.audit()
    assert [each.num_cached_tokens for each in results] == [0, 0, 0]
    assert_results_match(checkpoints, "llama", results)


@pytest.mark.parametrize("options", [{}, {"speculative_config": NGRAM}, {"enable_prefix_caching": False}])
def test_an_answer_that_overflows_in_float16_ends_there(checkpoints, overflowing, options):
    overflowing("llama-128")
    forced = replace(greedy(6), logit_bias={OVERFLOWS: 100.0})
    with open_model(checkpoints, "llama-128", "cpu", dtype="float16", **options) as llm:
        spoilt, bystander = llm.generate(as_prompts([1, 2, 3], [7, 8] * 4), [forced, greedy(6)])
        llm.engine.scheduler.audit()
    assert (spoilt.outputs[0].finish_reason, spoilt.outputs[0].token_ids) == ("error", [OVERFLOWS])
    assert_results_match(checkpoints, "llama-128", [bystander])


def test_it_was_aborted_unseen_and_a_grammar_took_void_tokens(checkpoints, overflowing, monkeypatch):
    """As on an accelerator, the step after the victim's prompt is launched before that one is seen."""
    overflowing("llama")
    shared = random_tokens(40, 0)
    params = replace(greedy(6), ignore_eos=False, structured_outputs={"regex": "a[0-9]b[0-9]+"})
    with open_model(checkpoints, "llama", "cpu", backend="reference") as llm:
        [expected] = llm.generate(as_prompts([*shared, 5]), params)
        llm.engine.reset()
        monkeypatch.setattr(type(llm.platform.fence()), "query", lambda _: False)
        long = llm.prompts.read(*as_prompts([*shared, *[OVERFLOWS] * 100]))
        culprit = llm.answers(llm.intake.request(long, llm.intake.complete(greedy(1))))
        llm.engine.add(culprit)
        llm.engine.step()
        llm.engine.abort(culprit)
        [found] = llm.generate(as_prompts([*shared, 5]), params)
        assert llm.engine.statistics().preemptions == 1
    assert found.outputs == expected.outputs
