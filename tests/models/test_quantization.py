"""Weights and caches in 8 bits: FP8 checkpoints, the option `quantization`, and the cache's scales."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from polyport import LLM, PolyportError
from polyport.cli import app
from polyport.parallel import start
from support import workers
from support.adapters import ALL_LINEAR, make_adapter
from support.quantised import (
    E4M3,
    FORMATS,
    FP8,
    RoundedAtLoad,
    StoredInFp8,
    compressed,
    edit_config,
    edit_tensors,
    fp8,
    store_in_fp8,
)
from support.tiny_models import FAMILIES, VOCABULARY, as_prompts, assert_logprobs_match, random_tokens
from support.tiny_vision import vision_checkpoint
from support.vendor_checks import assert_drafts_match, assert_sees, greedy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPTS = as_prompts(random_tokens(20, 0), random_tokens(3, 1))
# The reference rounds no inputs, so it is exact.
EXACT = {"device": "cpu", "backend": "reference", "max_num_seqs": 4, "max_num_batched_tokens": 16}
QUERY, DOWN = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.down_proj.weight"


def check(checkpoints, family, tolerance=3e-4, **options):
    """Returns `explain()`."""
    with LLM(checkpoints.folder(family), **EXACT | options) as llm:
        for result in llm.generate(PROMPTS, greedy(4, prompt_logprobs=1)):
            assert_logprobs_match(checkpoints.reference(family), result, tolerance)
        return llm.explain()


def weights_of(llm):
    return {next(iter(weight.sources)): weight for weight in llm.engine._runner._model.weights()}


def explain(folder, *options):
    result = CliRunner().invoke(app, ["explain", str(folder), "--device", "cpu", "--backend", "reference", *options])
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    return StoredInFp8(tmp_path_factory.mktemp("blocks"), "fp8-block")


@pytest.fixture(scope="module")
def _workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(start, "LocalLauncher", workers.ReusingLauncher)
        yield
    workers.end_all()


@pytest.mark.parametrize(("family", "form"), list(zip(FAMILIES, [*FORMATS, *FORMATS][3:], strict=False)))
def test_each_family_in_some_format(tmp_path, family, form):
    """The config alone foretells what the tensors hold."""
    stored = StoredInFp8(tmp_path, form)
    explanation = check(stored, family)
    assert "fp8" in explanation
    assert explanation.strip() == explain(stored.folder(family)).strip()


@pytest.mark.parametrize("form", ["tensor", "channel", "fp8-ue8m0"])
def test_fused_experts(tmp_path, form):
    assert "experts [fp8" in check(StoredInFp8(tmp_path, form, fused=True), "qwen3-moe")


def test_fused_experts_whose_halves_have_their_own_scales(tmp_path):
    """As compressed-tensors packs them. A block of 24 rows would straddle the gate and up rows."""

    def pack(tensors):
        stem, changes = "model.layers.1.mlp.experts", {name: None for name in tensors if ".experts." in name}
        for target, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
            for kind in ("weight", "weight_scale"):
                each = [tensors[f"{stem}.{index}.{part}_proj.{kind}"] for index in range(6) for part in parts]
                changes[f"{stem}.{target}_proj.{kind}"] = torch.cat(each).unflatten(0, (6, -1))
        return changes

    stored = StoredInFp8(tmp_path, "block")
    edit_tensors(stored.folder("qwen3-moe"), pack)
    check(stored, "qwen3-moe")


def test_values_and_scales_arrive_bit_for_bit(blocks, tmp_path):
    """One stacked weight has a scale for each row, and for blocks. The option changes nothing."""
    folder, key = blocks.edited(tmp_path), QUERY.replace("q_proj", "k_proj")
    config = compressed(strategy="block", block_structure=[32, 32])
    config["config_groups"]["group_1"] = {"targets": ["re:.*0.self_attn.k"], "weights": E4M3 | {"strategy": "channel"}}
    edit_config(folder, quantization_config=None, compression_config=config)
    edit_tensors(folder, lambda _: {f"{QUERY}_scale_inv": torch.rand(2, 2), f"{key}_scale_inv": torch.rand(32, 1)})
    stored = load_file(folder / "model.safetensors")
    with LLM(folder, **EXACT, quantization="fp8") as llm:
        weights = weights_of(llm)
        assert weights["lm_head.weight"].quantization is None
        qkv = weights[QUERY]
        assert torch.equal(qkv.data.view(torch.uint8), torch.cat([stored[x].view(torch.uint8) for x in qkv.sources]))
        assert torch.equal(qkv.scales[:64], stored[f"{QUERY}_scale_inv"].repeat_interleave(32, 0))
        assert torch.equal(qkv.scales[64:96], stored[f"{key}_scale_inv"].expand(32, 2))
        assert (qkv.quantization.rounds_inputs, weights[DOWN].quantization.rounds_inputs) == (False, True)


@pytest.mark.parametrize("with_embedding", [False, True])
def test_a_tied_model_that_stores_its_head_in_fp8(tmp_path, with_embedding):
    def add_head(tensors):
        table = tensors["model.embed_tokens.weight"]
        head = {"lm_head.weight": (table * 64).to(FP8), "lm_head.weight_scale": torch.full((VOCABULARY, 1), 1 / 64)}
        return head | {"model.embed_tokens.weight": table if with_embedding else None}

    stored = StoredInFp8(tmp_path, "channel")
    edit_tensors(stored.folder("qwen3"), add_head)
    assert ("embedding [fp8" in check(stored, "qwen3")) != with_embedding


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
@pytest.mark.parametrize("family", ["llama-biased", "swiftkv", "qwen3.5-moe"])
def test_quantising_at_load(tmp_path, monkeypatch, family, quantization):
    monkeypatch.setattr("polyport.checkpoint.tensors.TensorSource.values_at_once", 3000)
    options = {"speculative_config": {"method": "mtp"}} if family == "qwen3.5-moe" else {}
    assert quantization in check(RoundedAtLoad(tmp_path, quantization), family, quantization=quantization, **options)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_on_the_cpus_own_kernels(blocks, tmp_path, quantization):
    """They pack the weights their own way, and round the inputs of int8."""
    checkpoints = RoundedAtLoad(tmp_path, quantization) if quantization else blocks
    check(checkpoints, "qwen3", 0.15 if quantization else 3e-4, backend=None, quantization=quantization)


def test_mtp_heads(blocks):
    assert_drafts_match(blocks, "cpu", "qwen3.5", "float32", backend="reference")


def test_a_vision_tower(tmp_path):
    checkpoints = StoredInFp8(tmp_path, "channel")
    checkpoint = vision_checkpoint(checkpoints, "qwen3.5-128")
    store_in_fp8(checkpoint.folder, checkpoint.model.parameters(), "channel")
    assert_sees(checkpoints, "cpu", "qwen3.5-128", backend="reference")


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}])
def test_dummy_weights(blocks, checkpoints, tmp_path, options):
    shutil.copy((checkpoints if options else blocks).folder() / "config.json", tmp_path)
    with LLM(tmp_path, load_format="dummy", **EXACT | options) as llm:
        assert weights_of(llm)[DOWN].data.dtype == (torch.int8 if options else FP8)
        assert len(llm.generate(PROMPTS, greedy(4))[0].outputs[0].token_ids) == 4


SHIFT = {"ulysses_sequence_parallel_size": 2, "enable_shift_parallel": True, "shift_parallel_threshold": 6}


@pytest.mark.usefixtures("_workers")
@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3.5-moe", {"tensor_parallel_size": 2}), ("llama", SHIFT), ("qwen3", {"pipeline_parallel_size": 2})],
)
def test_ranks_have_what_one_process_would(blocks, tmp_path, monkeypatch, family, layout):
    """The shards of 48 and of 16 columns cut blocks of 32. Rank 0 reads in small pieces."""
    monkeypatch.setattr("polyport.checkpoint.tensors.TensorSource.values_at_once", 3000)
    assert "linear [fp8" in check(blocks, family, **layout)
    check(RoundedAtLoad(tmp_path, "fp8"), family, quantization="fp8", **layout)


@pytest.mark.usefixtures("_workers")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_adapters(blocks, tmp_path, quantization, ranks):
    """DoRA needs the norms of whole rows, as they are once rounded."""
    checkpoints = RoundedAtLoad(tmp_path, quantization) if quantization else blocks
    base, tables = checkpoints.reference("qwen3"), {"target_modules": ["embed_tokens", "lm_head"]}
    kinds = [ALL_LINEAR, tables, tables | {"tokens": VOCABULARY + 3}]
    made = [make_adapter(base, tmp_path / str(seed), seed, **kind, use_dora=True) for seed, kind in enumerate(kinds)]
    options = {"quantization": quantization, "tensor_parallel_size": ranks, "enable_lora": True, "max_loras": 3}
    with LLM(checkpoints.folder("qwen3"), **EXACT | options) as llm:
        results = llm.generate(PROMPTS[:1] * 3, greedy(4), [request for request, _ in made])
    for (_, model), result in zip(made, results, strict=True):
        assert_logprobs_match(model, result, 5e-4)


def scales_of(llm):
    return {
        own.name: own.scales.tolist() for cache in llm.engine._runner._model.caches() for own in cache.layers or [cache]
    }


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["k_scale", "v_scale", "q_scale"], [0.5, 0.25]),
        (["attn.k_scale", "attn.v_scale"], [0.5, 0.25]),
        (["k_proj.k_scale", "v_proj.v_scale"], [0.5, 0.25]),
        (["k_proj.output_scale", "v_proj.output_scale"], [0.5, 0.25]),
        (["kv_scale"], [0.5, 0.5]),
    ],
)
def test_each_spelling_of_the_caches_scales(checkpoints, tmp_path, names, expected):
    folder, layer = checkpoints.edited(tmp_path), "model.layers.1.self_attn"
    edit_tensors(folder, lambda _: {f"{layer}.{name}": torch.tensor(0.5**at) for at, name in enumerate(names, 1)})
    with LLM(folder, **EXACT, kv_cache_dtype="fp8") as llm:
        assert scales_of(llm) == {"model.layers.0.self_attn": [1, 1], layer: expected}


def test_each_late_layer_of_swiftkv_has_its_own_scales(checkpoints, tmp_path):
    """Its values are made so large that only their scales keep them within FP8. The teacher's scales do not count."""
    folder, layers = (
        checkpoints.edited(tmp_path, "swiftkv"),
        {f"model.layers.{i}.self_attn": 2.0 ** (9 * i) for i in (1, 2)},
    )

    def edit(tensors):
        changes = {}
        for layer, gain in layers.items():
            scales = {"k_proj_swiftkv": 0.125, "v_proj_swiftkv": gain, "k_proj": 9.0, "v_proj": 9.0}
            changes |= {f"{layer}.{name}.output_scale": torch.tensor([scale]) for name, scale in scales.items()}
            for name, factor in ((f"{layer}.v_proj_swiftkv.weight", gain), (f"{layer}.o_proj.weight", 1 / gain)):
                changes[name] = tensors[name] * factor
        return changes

    edit_tensors(folder, edit)
    for cache, tolerance in (("auto", 3e-4), ("fp8", 0.5)):
        with LLM(folder, **EXACT, kv_cache_dtype=cache) as llm:
            assert_logprobs_match(checkpoints.reference("swiftkv"), llm.generate(PROMPTS, greedy(4))[0], tolerance)
            assert cache == "auto" or all(scales_of(llm)[layer] == [0.125, gain] for layer, gain in layers.items())


def with_fields(config, **fields):
    return {"quantization_config": config | fields}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq.*fp8, compressed-tensors"),
        ({"quantization_config": "fp8"}, "quantization_config.*not valid"),
        ({"quantization_config": None}, "F8_E4M3.*quantization_config"),
        (with_fields(compressed(type="int", num_bits=4)), "weights='int4'"),
        (with_fields(compressed(type="int")), "weights='int8'"),
        (with_fields(compressed(num_bits=4), format="nvfp4-pack-quantized"), "float4"),
        (with_fields(compressed(symmetric=False)), "asymmetric"),
        (with_fields(compressed({"type": "int"})), "input_activations='int8'"),
        (with_fields(compressed(strategy="tensor_group")), "tensor_group"),
        (with_fields(compressed(group_size=16, actorder="group")), "actorder"),
        (with_fields(compressed(), format="dense"), "format='dense'"),
        (with_fields(compressed(), sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (with_fields(compressed(), transform_config={"config_groups": {"R1": {"type": "hadamard"}}}), "hadamard"),
        (with_fields(compressed(ignore=["re:("])), "quantization_config.*not valid"),
        (with_fields(fp8(fmt="e5m2")), "e5m2"),
        (with_fields(fp8(expert_dtype="fp4")), "fp4"),
        (with_fields(fp8(weight_block_size=[0, 128])), "weight_block_size"),
        (with_fields(fp8(weight_block_size=[128, 128])), r"scale_inv has shape \(2, 2\).*needs \(1, 1\)"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_kinds_are_refused_by_name(blocks, tmp_path, changes, message):
    with pytest.raises(PolyportError, match=message):
        LLM(blocks.edited(tmp_path, **changes), **EXACT)


K_SCALE, V_SCALE = (f"model.layers.0.self_attn.{half}_scale" for half in "kv")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{DOWN}_scale_inv": None}, "down_proj.weight in FP8, but neither"),
        ({f"{DOWN}_scale_inv": torch.ones(3, 2)}, r"down_proj.weight_scale_inv has shape \(3, 2\)"),
        ({f"{DOWN}_scale_inv": torch.full((2, 3), torch.nan)}, "down_proj.weight_scale_inv is damaged"),
        ({f"{DOWN}_scale_inv": torch.ones(2, 3, dtype=torch.uint8)}, "has type U8"),
        ({f"{DOWN}_zero_point": torch.ones(2, 3)}, "asymmetric"),
        ({DOWN: torch.ones(64, 96)}, "down_proj.weight_scale_inv.*no place"),
        ({DOWN: torch.ones(64, 96).to(torch.float8_e5m2)}, "F8_E5M2"),
        ({K_SCALE: torch.ones(1)}, "both K and V"),
        ({K_SCALE: torch.ones(2, 1, 1), V_SCALE: torch.ones(2, 1, 1)}, "one for all heads"),
        ({K_SCALE: torch.zeros(1), V_SCALE: torch.ones(1)}, "k_scale is damaged"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_damage_is_named(blocks, tmp_path, changes, message):
    edit_tensors(folder := blocks.edited(tmp_path), lambda _: changes)
    with pytest.raises(PolyportError, match=message):
        LLM(folder, **EXACT, kv_cache_dtype="fp8")


def test_options_that_contradict_the_checkpoint(blocks, tmp_path):
    with pytest.raises(PolyportError, match="already in FP8"):
        LLM(blocks.folder(), **EXACT, quantization="int8")
    config = compressed(strategy="block", block_structure="32x32") | {"kv_cache_scheme": {"type": "int"}}
    folder = blocks.edited(tmp_path, quantization_config=config)
    edit_tensors(folder, lambda _: {K_SCALE: torch.ones(1), V_SCALE: torch.ones(1)})
    assert json.loads(explain(folder, "--json"))["bindings"]
    with pytest.raises(PolyportError, match="kv_cache_scheme='int8'"):
        LLM(folder, **EXACT, kv_cache_dtype="fp8")
