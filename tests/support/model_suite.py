"""Whole models on an emulated platform. The stand-ins round as the real kernels do, so all is in half precision."""

from contextlib import contextmanager

import pytest

from polyport.engine.drafts import Drafter
from polyport.kv_cache import CacheFormat
from polyport.registry.discovery import open_platform
from support.emulation import references_as_launches
from support.quantised import assert_fp8_matches, with_cache_scales
from support.tiny_models import as_prompts, random_tokens
from support.vendor_checks import (
    NGRAM,
    VISION_FAMILIES,
    WIDE_FAMILIES,
    assert_drafts_match,
    assert_results_match,
    assert_sees,
    generate_awkwardly,
    generate_with_drafts,
    greedy,
    open_model,
)


class Silent(Drafter):
    def propose(self, answer):
        return []


class ModelSuite:
    """A subclass names a vendor's module of stand-ins, and one of its `SETUPS`."""

    vendor = setup = None
    attention = ()
    """(backend, cache layout) pairs on which SwiftKV runs."""
    fp8_cache = ()
    """The backends that read an FP8 cache. Without any, the platform's defaults must find something that does."""
    delta_rule = frozenset()
    """The vendor's functions that Qwen3.5 must reach."""
    delta_dtype = "float16"
    """In which it reaches them."""

    def pytest_generate_tests(self, metafunc):
        if "layout" in metafunc.fixturenames:
            metafunc.parametrize(("backend", "layout"), self.attention)
        if "fp8_backend" in metafunc.fixturenames:
            metafunc.parametrize("fp8_backend", self.fp8_cache or [None])

    @pytest.fixture(scope="class")
    @classmethod
    def emulated(cls, tmp_path_factory):
        """Enters the emulation, with verdicts that the class's tests share."""
        verdicts = str(tmp_path_factory.mktemp("verdicts"))

        @contextmanager
        def enter():
            with cls.vendor.SETUPS[cls.setup]() as device, pytest.MonkeyPatch.context() as patch:
                patch.setenv("POLYPORT_CACHE_DIR", verdicts)
                yield device

        return enter

    @pytest.mark.parametrize("family", WIDE_FAMILIES)
    def test_family(self, checkpoints, emulated, family):
        # Without experts, whose routing bfloat16 would leave in doubt for most rows.
        is_dense_hybrid = family in ("qwen3.5-128", "qwen3.5-scaled-128")
        dtype = self.delta_dtype if is_dense_hybrid else "float16"
        checkpoints.folder(family)
        with emulated() as device, open_model(checkpoints, family, self.vendor.DEVICE, dtype) as llm:
            device.calls.clear()
            device.replays = 0
            results = generate_awkwardly(llm)
            if is_dense_hybrid:  # its state goes to a snapshot's slot and back, in replayed steps
                results += llm.generate(as_prompts(random_tokens(126, 5)), greedy(6))
        assert device.replays
        assert not is_dense_hybrid or self.delta_rule <= set(device.calls)
        assert_results_match(checkpoints, family, results, dtype)

    @pytest.mark.parametrize("family", VISION_FAMILIES)
    def test_vision(self, checkpoints, emulated, family, monkeypatch):
        monkeypatch.setattr("polyport.vision.patch_tower._REPLAY_ROWS", (256,))  # larger ones take long to emulate
        with emulated(), references_as_launches():
            assert_sees(checkpoints, self.vendor.DEVICE, family)

    def test_mtp_and_scripted_drafts(self, checkpoints, emulated):
        checkpoints.folder("qwen3.5-128")
        with emulated():
            assert_drafts_match(checkpoints, self.vendor.DEVICE, "qwen3.5-128", self.delta_dtype)

    def test_fp8_weights_and_cache(self, tmp_path, emulated, fp8_backend):
        stored = with_cache_scales(tmp_path)
        with emulated():
            assert_fp8_matches(stored, self.vendor.DEVICE, fp8_backend)

    def test_swiftkv(self, checkpoints, emulated, backend, layout):
        """Also with drafts, and with a prompt replayed where the platform and the backend can."""
        family, options = "swiftkv-grouped-128", {"backend": f"attention={backend}", "speculative_config": NGRAM}
        checkpoints.folder(family)
        with emulated() as device, references_as_launches():
            platform = open_platform(self.vendor.DEVICE)
            if layout in ("NHD", "HND"):
                platform.cache_format = CacheFormat(layout, platform.cache_format.page_size)
            with open_model(checkpoints, family, platform, **options) as llm:
                assert llm.binding.cache_format.layout == layout
                llm.engine.drafter = Silent()
                results = generate_awkwardly(llm)
                device.replays = 0
                results += llm.generate(as_prompts(random_tokens(19, 5), [3], random_tokens(7, 6)), greedy(1))
                assert bool(device.replays) == bool(platform.prompt_replay_sizes and backend != "sdpa")
                results += generate_with_drafts(llm, results[:5])
        assert_results_match(checkpoints, family, results)
