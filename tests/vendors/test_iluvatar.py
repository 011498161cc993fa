"""The iluvatar platform with ixformer and FastDeploy, against stand-ins."""

from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from polyport import LLM, SamplingParams
from polyport.batch import RowKind
from polyport.conformance.batches import PADDING, Extent
from polyport.conformance.trial import make_scene, trial
from polyport.errors import BindingError, DeviceError
from polyport.ops import Attention, CacheWrite, PagedAttention, Rope, SplitHeads
from polyport.registry.discovery import find_backends, open_platform
from polyport.registry.kernel import Candidate
from standins import iluvatar
from standins.iluvatar import DEVICE, emulate_iluvatar
from support.model_suite import ModelSuite
from support.routes import DENSE, HEADS, PAGED, SLOPES, assert_every_kernel_conforms, bind_run, options_of, serving
from support.tiny_models import as_prompts, assert_logprobs_match, random_tokens
from support.vendor_checks import assert_llama_matches, assert_results_match, generate_awkwardly, open_model

IXFORMER = {
    "flash_attn_varlen_func", "flash_attn_with_kvcache", "vllm_rotary_embedding", "reshape_and_cache_flash", "rms_norm",
}  # fmt: skip
PREFILL, DECODE, MIXED = "prefill_fused_paged_attention", "paged_attention", "mixed_fused_paged_attention"
DECODES = [Extent(RowKind.DECODE, 1, context) for context in (40, 17, 1)]
PROMPTS = [Extent(RowKind.FRESH, rows, rows) for rows in (1, 33, 16)]


def block(interleaved=False, **options):
    rope = Rope(**HEADS, theta=1e4, max_positions=512, interleaved=interleaved)
    return SplitHeads(**HEADS), rope, CacheWrite(**HEADS, layout="HND"), replace(PAGED, layout="HND", **options)


def fused(name, ops):
    kernels = find_backends(open_platform(DEVICE)).kernels["fastdeploy"]
    return Candidate("fastdeploy", next(kernel for kernel in kernels if kernel.__name__ == name), ops)


@pytest.mark.parametrize(
    ("newer", "dtype", "extra"), [(True, torch.bfloat16, {"sinks"}), (False, torch.float16, set())]
)
def test_ixformer_cases(newer, dtype, extra):
    with emulate_iluvatar(newer) as device:
        specs = assert_every_kernel_conforms(DEVICE, "ixformer", [dtype])
    assert set(device.calls) == IXFORMER
    expected = {"window", "softcap", "alibi_slopes", "bidirectional", *extra}
    assert options_of(specs, PagedAttention) == options_of(specs, Attention) == expected


def test_older_ixformer_takes_square_root_alibi():
    with emulate_iluvatar(newer=False):
        binding = bind_run(DEVICE, replace(PAGED, alibi_slopes=SLOPES, sqrt_alibi=True))
    assert serving(binding) == {"ixformer.DecodeAttention", "ixformer.CachedAttention"}


def test_ixformer_decodes_the_largest_heads_through_its_varlen_call():
    with emulate_iluvatar():
        assert serving(bind_run(DEVICE, replace(PAGED, head_dim=512))) == {"ixformer.CachedAttention"}


def test_ixformer_engine(checkpoints):
    with emulate_iluvatar() as device:
        assert_llama_matches(checkpoints, DEVICE)
    assert set(device.calls) == IXFORMER
    assert device.replays


@pytest.mark.parametrize(
    ("setup", "op", "reason"),
    [
        ({"newer": False}, replace(PAGED, sinks=True), "has no sinks"),
        ({}, replace(PAGED, alibi_slopes=SLOPES, sqrt_alibi=True), "has no sqrt_alibi"),
        ({}, replace(PAGED, alibi_slopes=SLOPES, softcap=5.0), "unconfirmed"),
        ({}, replace(PAGED, head_dim=72), "head_dim"),
        ({"algorithm": "ixinfer-ex"}, replace(DENSE, window=(3, 0)), "ignores window and softcap"),
    ],
)
def test_ixformer_refusals(setup, op, reason):
    with emulate_iluvatar(**setup), pytest.raises(BindingError, match=reason):
        bind_run(DEVICE, op, backend="ixformer")


def test_fastdeploy_cases():
    with emulate_iluvatar() as device:
        assert_every_kernel_conforms(DEVICE, "fastdeploy", [torch.bfloat16])
    assert set(device.calls) == {DECODE, MIXED, "cuinfer_flash_attn_unpadded"}


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("extents", "function"),
    [
        (PROMPTS, PREFILL),
        (DECODES, DECODE),
        ([DECODES[0], PADDING, *DECODES[1:], PADDING], DECODE),
        ([*DECODES, *PROMPTS], MIXED),
        ([PADDING, *PROMPTS], PREFILL),
    ],
)
def test_fastdeploy_makes_one_call_for_a_step(extents, function, interleaved):
    with emulate_iluvatar() as device:
        assert trial(fused("FusedAttention", block(interleaved)), open_platform(DEVICE), extents) is None
    assert device.calls == {function: 1}


@pytest.mark.parametrize(("extents", "gathers"), [(PROMPTS, 0), (DECODES, 0), ([*DECODES, *PROMPTS], 2)])
def test_fastdeploy_moves_rows_once_each_way_and_only_when_mixed(extents, gathers):
    moves = []

    class Moves(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            moves.extend([function.__name__] * (function.__name__ == "index_select"))
            return function(*args, **kwargs or {})

    with emulate_iluvatar():
        platform, candidate = open_platform(DEVICE), fused("FusedAttention", block())
        kernel, scene = candidate.kernel(candidate.ops, platform), make_scene(candidate, platform, extents)
        plan = kernel.plan(scene.batch)
        with Moves():
            kernel.run(plan, tuple(scene.steps), *scene.inputs)
    assert len(moves) == gathers


@pytest.mark.parametrize(
    "options",
    [{}, {"window": (9, 0)}, {"softcap": 1.5}, {"alibi_slopes": SLOPES}, {"alibi_slopes": SLOPES, "sqrt_alibi": True}],
)
def test_fastdeploy_gets_only_the_steps_in_which_it_is_right(options):
    with emulate_iluvatar():
        [table] = bind_run(DEVICE, *block(**options), backend="fastdeploy").tables.values()
    taken = {phase.kinds for phase, choices in table.items() if choices[0].candidate.backend == "fastdeploy"}
    assert taken == {RowKind.DECODE, *(() if options else (RowKind.FRESH, RowKind.DECODE | RowKind.FRESH))}


@pytest.mark.parametrize(
    ("family", "with_ixformer"), [("llama-128", True), ("qwen3-128", False), ("swiftkv-128", True)]
)
def test_fastdeploy_engine(checkpoints, family, with_ixformer):
    with emulate_iluvatar(with_ixformer=with_ixformer) as device:
        assert_llama_matches(checkpoints, DEVICE, "fastdeploy", family=family)
    assert {PREFILL, DECODE} <= set(device.calls)
    assert bool(device.calls["flash_attn_varlen_func"]) == with_ixformer
    assert device.replays


def test_fastdeploy_engine_admits_prompts_among_decodes(checkpoints):
    prompts = as_prompts(*(random_tokens(length, seed=length) for length in (20, 3, 35, 1)))
    params = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=count, logprobs=2) for count in (12, 2, 3, 4)]
    options = {"device": DEVICE, "backend": "fastdeploy", "dtype": "float16", "max_num_seqs": 2}
    with emulate_iluvatar() as device, LLM(checkpoints.folder("llama-128"), **options) as llm:
        device.calls.clear()
        results = llm.generate(prompts, params)
    assert device.calls[MIXED]
    for result in results:
        assert_logprobs_match(checkpoints.reference("llama-128"), result, 0.08)


def test_a_paddle_that_cannot_share_memory_is_refused():
    with emulate_iluvatar(shares_device_memory=False), pytest.raises(BindingError, match="cannot share the device's"):
        bind_run(DEVICE, DENSE, backend="attention=fastdeploy")


def test_it_is_not_mistaken_for_another_cuda_device(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    with emulate_iluvatar():
        assert open_platform("auto").name == DEVICE
        with pytest.raises(DeviceError, match="not a build for NVIDIA"):
            open_platform("cuda")


def test_absence_says_what_to_install(monkeypatch):
    monkeypatch.delattr(torch, "corex", raising=False)
    with pytest.raises(DeviceError, match="install the CoreX SDK"):
        open_platform(DEVICE)


class TestModels(ModelSuite):
    vendor, setup = iluvatar, "CoreX"
    attention = (("ixformer", "HND"),)


@pytest.mark.parametrize("options", [{"backend": "fastdeploy"}, {}])
def test_ernie_binds_the_fused_path_with_interleaved_rope(checkpoints, options):
    """When it is asked for, and when ixformer is missing."""
    with emulate_iluvatar(with_ixformer=bool(options)) as device:
        with open_model(checkpoints, "ernie-128", DEVICE, **options) as llm:
            device.calls.clear()
            results = generate_awkwardly(llm)
        runs = {each.candidate.run for _, each in llm.binding.choices() if each.candidate.backend == "fastdeploy"}
    [(_, rope, *_)] = runs
    assert [[type(op) for op in run] for run in runs] == [[SplitHeads, Rope, CacheWrite, PagedAttention]]
    assert rope.interleaved
    assert {PREFILL, DECODE} <= set(device.calls)
    assert_results_match(checkpoints, "ernie-128", results)
