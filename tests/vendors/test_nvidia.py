"""NVIDIA's backends and platform, against stand-ins."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from polyport.batch import RowKind
from polyport.conformance.batches import Extent
from polyport.conformance.trial import make_scene, run_references, trial, worst_row_error
from polyport.errors import BindingError
from polyport.layers.chain import Chain
from polyport.ops import Attention, PagedAttention, Step
from polyport.registry.binding import bind
from polyport.registry.discovery import find_backends, open_platform
from polyport.registry.kernel import Candidate
from polyport.registry.rules import Phase
from standins import nvidia as nvidia_standins
from standins.nvidia import DEVICE, FP8, SETUPS, nvidia
from support.model_suite import ModelSuite
from support.routes import DELTA
from support.vendor_checks import assert_conforms, assert_llama_matches

HEADS = {"dtype": torch.bfloat16, "heads": 4, "kv_heads": 2, "head_dim": 128, "scale": 0.1}
PAGED, VISION = PagedAttention(**HEADS), Attention(**HEADS, causal=False, role="vision")
ROWWISE = {"append_paged_kv_cache", "apply_rope_with_cos_sin_cache_inplace", "rmsnorm"}
DELTA_RULE = {"chunk_gated_delta_rule", "gated_delta_rule_decode_pretranspose"}
PROMPTS = [Extent(RowKind.FRESH, rows, rows) for rows in (9, 30, 4)]


def bound(op, backend=None):
    return bind([Chain(Step(op))], open_platform(DEVICE), backend)


def dense_candidate(backend, op):
    kernels = find_backends(open_platform(DEVICE)).kernels[backend]
    return Candidate(backend, next(kernel for kernel in kernels if kernel.claims[0].op is Attention), (op,))


@pytest.mark.parametrize(
    ("chip", "backend", "dtype", "functions"),
    [
        ("sm90", "fa3", torch.bfloat16, {"flash_attn_varlen_func", "flash_attn_with_kvcache"}),
        ("sm90", "fa4", torch.bfloat16, {"flash_attn_varlen_func"}),
        ("sm100", "fa4", torch.float16, {"flash_attn_varlen_func"}),
        ("sm90", "flashinfer", torch.bfloat16, {"paged_run", "ragged_run", "gemma_rmsnorm", *ROWWISE, *DELTA_RULE}),
        ("sm100", "flashinfer_cudnn", torch.float16, {"cudnn_batch_prefill_with_kv_cache"}),
    ],
)
def test_cases(chip, backend, dtype, functions):
    with SETUPS[chip]() as device:
        cases = assert_conforms(DEVICE, backend, [dtype])
        assert {case.candidate.kernel for case in cases} == set(find_backends(open_platform(DEVICE)).kernels[backend])
    assert set(device.calls) == functions


@pytest.mark.parametrize(
    ("chip", "backend", "family", "functions"),
    [
        ("sm90", "fa3", "llama-128", {"flash_attn_varlen_func", "flash_attn_with_kvcache"}),
        ("sm100", "fa4", "llama-128", {"flash_attn_varlen_func"}),
        ("sm90", "flashinfer", "llama-128", {"paged_run", "ragged_run", *ROWWISE}),
        ("sm80", "flashinfer", "qwen3-128", {"paged_run", "ragged_run", *ROWWISE}),
    ],
)
def test_engine(checkpoints, chip, backend, family, functions):
    with SETUPS[chip]() as device:
        explanation = assert_llama_matches(checkpoints, DEVICE, backend, family=family)
    assert functions <= set(device.calls)
    assert device.replays
    served = [line.split()[2] for line in explanation.splitlines() if line.startswith("decoder: attention")]
    assert {name.split(".")[0] for name in served} == {backend}


@pytest.mark.parametrize(
    ("capability", "backend", "op", "reason"),
    [
        ((10, 0), "fa3", PAGED, "not on sm100"),
        ((12, 0), "fa3", VISION, "not on sm120"),
        ((9, 0), "fa3", replace(PAGED, sinks=True), "sinks"),
        ((9, 0), "fa3", replace(PAGED, dtype=torch.float32), "dtype"),
        ((8, 0), "fa3", replace(PAGED, cache_dtype=FP8), "on sm9x, not on sm80"),
        ((9, 0), "fa4", replace(PAGED, cache_dtype=FP8), "on sm10x, not on sm90"),
        ((8, 0), "fa4", PAGED, "not on sm80"),
        ((9, 0), "fa4", replace(PAGED, head_dim=72), "multiple of 16"),
        ((10, 0), "fa4", replace(VISION, head_dim=192), "up to 128"),
        ((9, 0), "fa4", replace(PAGED, alibi_slopes=(0.1,) * 4), "alibi_slopes"),
        ((7, 5), "flashinfer", PAGED, "not on sm75"),
        ((9, 0), "flashinfer", replace(PAGED, sinks=True), "sinks"),
        ((9, 0), "flashinfer", replace(VISION, window=(4, 4)), "only under a causal mask"),
        ((9, 0), "flashinfer", replace(VISION, head_dim=72), "64 or 128 or 256"),
        ((9, 0), "flashinfer_cudnn", replace(VISION, softcap=5.0), "softcap"),
        ((9, 0), "flashinfer_cudnn", PAGED, "no kernel"),
    ],
)
def test_refusals(capability, backend, op, reason):
    with nvidia(capability), pytest.raises(BindingError, match=reason):
        bound(op, f"attention={backend}")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"cache_dtype": FP8}, "without FP8"),
        ({"softcap": 5.0}, "without SOFTCAP"),
        ({"dtype": torch.float16}, "without FP16"),
        ({"head_dim": 256}, "to 192"),
    ],
)
def test_fa3_refuses_what_its_build_left_out(change, reason):
    with nvidia((9, 0), fa3_without=("FP8", "SOFTCAP", "FP16", "HDIM256")), pytest.raises(BindingError, match=reason):
        bound(replace(PAGED, **change), "attention=fa3")


@pytest.mark.parametrize(
    ("capability", "first"),
    [((8, 0), []), ((8, 9), []), ((9, 0), ["fa3"]), ((10, 0), ["fa4"]), ((10, 3), []), ((12, 0), [])],
)
def test_vision_defaults(capability, first):
    with nvidia(capability):
        order = [rule.backend for rule in open_platform(DEVICE).rules if rule.names(VISION)]
        assert order[: len(first) + 1] == [*first, "triton"]
        if first:
            assert [*{choice.candidate.backend for _, choice in bound(VISION).choices()}] == first


@pytest.mark.parametrize(
    ("chip", "kind", "rows", "backend"),
    [
        ("sm90", RowKind.DECODE, 4096, "triton"),
        ("sm90", RowKind.CONTINUED, 1024, "triton"),  # the largest prompt step that is replayed
        ("sm90", RowKind.CONTINUED, 4096, "fa3"),
        ("sm90", RowKind.FRESH, 4096, "fa3"),
        ("sm80", RowKind.FRESH, 4096, "sdpa"),
        ("sm100", RowKind.FRESH, 4096, "sdpa"),
        ("sm100", RowKind.CONTINUED, 4096, "triton"),
    ],
)
def test_decoder_defaults(chip, kind, rows, backend):
    with SETUPS[chip]():
        rules = open_platform(DEVICE).rules
    assert next(rule.backend for rule in rules if rule.selects(PAGED, Phase(kind, range(rows, rows + 1)))) == backend


def test_flashinfer_keeps_many_plans_of_one_step_apart():
    with SETUPS["sm90"](), torch.inference_mode():
        platform, candidate = open_platform(DEVICE), dense_candidate("flashinfer", VISION)
        kernel = candidate.kernel(candidate.ops, platform)
        scenes = [make_scene(candidate, platform, [Extent(RowKind.FRESH, rows, rows)]) for rows in range(2, 9)]
        for scene, plan in [(scene, kernel.plan(scene.batch)) for scene in scenes] * 2:
            [out] = kernel.run(plan, tuple(scene.steps), *scene.inputs)
            assert worst_row_error(out, *run_references([VISION], scene)) < VISION.tolerance


def test_cudnn_never_reuses_a_graph_for_another_scale_or_other_strides():
    with SETUPS["sm90"](), torch.inference_mode():
        platform = open_platform(DEVICE)
        for scale in (0.1, 0.3):
            assert trial(dense_candidate("flashinfer_cudnn", replace(VISION, scale=scale)), platform, PROMPTS) is None
        candidate = dense_candidate("flashinfer_cudnn", VISION)
        kernel, scene = candidate.kernel(candidate.ops, platform), make_scene(candidate, platform, PROMPTS)
        [out] = kernel.run(kernel.plan(scene.batch), tuple(scene.steps), *(x.contiguous() for x in scene.inputs))
        assert worst_row_error(out, *run_references([VISION], scene)) < VISION.tolerance


class TestModels(ModelSuite):
    vendor, setup = nvidia_standins, "sm90"
    attention = tuple(product(("fa3", "fa4", "flashinfer", "sdpa"), ("NHD", "HND")))
    fp8_cache = ("fa3", "flashinfer")
    delta_rule, delta_dtype = DELTA_RULE, "bfloat16"


@pytest.mark.parametrize(
    ("capability", "op", "reason"),
    [
        ((8, 0), DELTA, "not on sm80"),
        ((9, 0), replace(DELTA, value_dim=64), "value_dim to be 128"),
        ((9, 0), replace(DELTA, dtype=torch.float16), "dtype to be bfloat16"),
    ],
)
def test_flashinfers_delta_rule_refusals(capability, op, reason):
    with nvidia(capability), pytest.raises(BindingError, match=reason):
        bound(op, "delta_rule=flashinfer")


@pytest.mark.parametrize("chip", SETUPS)
def test_our_own_delta_rule_is_the_default(chip):
    with SETUPS[chip]():
        assert [rule.backend for rule in open_platform(DEVICE).rules if rule.names(DELTA)] == ["triton"]
