"""Objections, pins, priorities and layouts."""

from dataclasses import dataclass

import pytest
import torch

from polyport import LLM, PolyportError, SamplingParams
from polyport.ops import Add, Attention, Keep, Linear, Norm
from polyport.plugin import Chain, Claim, RowKind, Rule
from polyport.registry.binding import bind
from polyport.registry.discovery import open_platform
from polyport.registry.probe import Prober
from polyport.registry.report import explain, report
from support import toy_kernels as toys
from support.platforms import HostPlatform
from support.tiny_models import as_prompts, assert_logprobs_match, random_tokens

F32 = {"dtype": torch.float32}


def block(role="decoder", **norm_options):
    ops = Keep, Norm, Linear, Add
    specs = {"width": 8}, {"width": 8, "eps": 1e-5, **norm_options}, {"in_features": 8, "out_features": 8}, {"width": 8}
    return Chain(*(toys.step(op(**F32, role=role, **spec)) for op, spec in zip(ops, specs, strict=True)))


def chosen(chain, rows=1):
    return [type(kernel).__name__ for kernel, *_ in chain.kernels(RowKind.DECODE, rows)][1:]


def bound(chain, pins=None, wishes=(), **backends):
    return bind([chain], HostPlatform(), pins, wishes, toys.catalogue(**backends))


def test_a_kernel_claims_the_longest_run():
    bound(chain := block(), fusing=toys.Fused)
    assert chosen(chain) == ["Fused"]


def test_a_field_that_is_not_claimed_is_an_objection_and_is_explained():
    binding = bound(chain := block(offset=1.0), fusing=toys.Fused)
    assert chosen(chain) == ["Norm", "Fused"]
    assert "not fusing.Fused: does not support norm with offset=1.0" in explain(binding)


def test_a_field_newer_than_the_kernel_is_never_dropped():
    @dataclass(frozen=True, kw_only=True)
    class Later(Norm):
        clip: float | None = None

    old_claim = Claim(Later, "offset")
    assert not list(old_claim.objections(Later(**F32, width=8, eps=0, offset=1)))
    assert list(old_claim.objections(Later(**F32, width=8, eps=0, clip=3))) == ["does not support norm with clip=3"]


def test_the_user_outranks_the_model_which_outranks_the_platform(monkeypatch):
    monkeypatch.setattr(HostPlatform, "rules", (Rule("c"),))
    backends = dict.fromkeys("abc", toys.Honest)
    for pins, wishes, expected in ((None, (), "c"), (None, [Rule("b")], "b"), ("a", [Rule("b")], "a")):
        assert report(bound(toys.norm_chain(), pins, wishes, **backends))["bindings"][0]["backend"] == expected


def test_a_pin_breaks_a_fused_run_only_in_its_role():
    chains = [block("decoder"), block("vision")]
    bind(
        chains,
        HostPlatform(),
        "fusing,vision.norm=plain",
        catalogue=toys.catalogue(fusing=toys.Fused, plain=toys.Honest),
    )
    assert list(map(chosen, chains)) == [["Fused"], ["Honest", "Fused"]]


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ("norm=plain", "'norm=plain' cannot be obeyed(.|\n)*offset=1.0"),
        ("plain", "'plain' cannot be obeyed(.|\n)*offset=1.0"),
        ("linear=plain", "plain has no kernel for it"),
        ("linear=few", "takes only 1 to 4 rows"),
        ("norm=plain,norm=few", "contradict"),
        ("plane", "unknown backend 'plane': choose from few, plain, reference"),
    ],
)
def test_a_pin_is_obeyed_or_is_an_error(pins, message):
    with pytest.raises(PolyportError, match=message):
        bound(block(offset=1.0), pins, plain=toys.Honest, few=toys.FewRows)


def test_row_bands_share_one_weight_layout():
    binding = bound(chain := block(), few=toys.FewRows, fusing=toys.Fused)
    assert (chosen(chain, 4), chosen(chain, 5)) == (["Norm", "FewRows", "Add"], ["Norm", "Linear", "Add"])
    assert isinstance(chain.steps[2].weights["weight"].layout, toys.Transposed)
    assert "needs the weight in a different layout" in explain(binding)


def test_a_fall_back_is_announced_only_on_an_accelerator_and_unasked(monkeypatch, caplog):
    bound(block())
    monkeypatch.setattr(HostPlatform, "is_accelerator", True)
    bound(block(), "reference")
    assert not caplog.text
    bound(block(), plain=toys.Honest)
    assert "The slow reference runs add, linear." in caplog.text


def test_a_backend_that_no_rule_names_is_imported_only_if_something_is_left():
    cpu = open_platform("cpu")
    assert bind([block()], cpu).catalogue.unneeded == ["sdpa"]
    wide = Chain(toys.step(Attention(**F32, heads=1, kv_heads=1, head_dim=512, scale=1.0)))
    assert report(bind([wide], cpu))["bindings"][0]["backend"] == "sdpa"


def test_fastest_times_the_survivors_and_remembers(monkeypatch, tmp_path):
    """The clock is scripted, so that the test does not depend on the machine."""
    timed = []

    def clock(candidate, platform, extents):
        timed.append(candidate)
        return {"a": 2.0, "b": 1.0 if extents[0].kind == RowKind.DECODE else 3.0, "wrong": 0.1}[candidate.backend]

    monkeypatch.setenv("POLYPORT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("polyport.registry.probe.seconds_per_call", clock)
    for start in range(2):
        timed.clear()
        table = report(bound(toys.norm_chain(), "fastest", a=toys.Honest, b=toys.Honest, wrong=toys.Wrong))["bindings"]
        assert {each["backend"]: each["when"][0]["kinds"] for each in table} == {
            "b": "decode",
            "a": "continued and fresh",
        }
        assert bool(timed) == (start == 0)


def test_fastest_keeps_a_fused_run_that_wins_as_a_whole(monkeypatch):
    cost = {"Honest": 0.1, "Fused": 1.0}
    monkeypatch.setattr(Prober, "seconds", lambda self, candidate, extents: cost[candidate.kernel.__name__])
    bound(chain := block(), "fastest", fusing=toys.Fused, plain=toys.Honest)
    assert chosen(chain) == ["Fused"]


@pytest.mark.parametrize(
    "pins", ["fastest", "attention.prompt=sdpa,attention.decode=reference", "linear=reference", "norm=reference"]
)
def test_mixed_backends_give_the_same_logprobs_beside_a_second_engine(checkpoints, pins):
    prompts = as_prompts(random_tokens(3, 0), random_tokens(60, 1))
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=1)
    options = {"device": "cpu", "max_num_batched_tokens": 32}
    with (
        LLM(checkpoints.folder("qwen3"), backend=pins, **options) as llm,
        LLM(checkpoints.folder("qwen3"), **options) as other,
    ):
        for result in (*llm.generate(prompts, params), *other.generate(prompts, params)):
            assert_logprobs_match(checkpoints.reference("qwen3"), result, 2e-4)
        assert pins == "fastest" or "reference." in llm.explain()
