"""Checkpoints as people have them, and broken ones."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from polyport import LLM, PolyportError, SamplingParams
from support.tiny_models import as_prompts, assert_logprobs_match, random_tokens

PROMPTS = as_prompts(random_tokens(20, 0))
PARAMS = SamplingParams(temperature=0, max_tokens=3, logprobs=2, prompt_logprobs=0, ignore_eos=True)


def run(folder, **options):
    with LLM(folder, device="cpu", **options) as llm:
        return llm.generate(PROMPTS, PARAMS)[0]


def with_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    return folder


def test_the_qwen2_checkpoint_is_sharded(checkpoints):
    assert len(list(checkpoints.folder("qwen2").glob("*.safetensors"))) > 2


def test_old_spellings_stored_tables_and_a_byte_order_mark(checkpoints, tmp_path):
    old = {"rope_parameters": None, "rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 2.0}}
    folder = checkpoints.edited(tmp_path, "mistral", **old, **{"transformers.js_config": {"a": 1}})
    with_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    assert_logprobs_match(checkpoints.reference("mistral"), run(folder), 2e-4)


@pytest.mark.parametrize("stored", ["equal", "different", "head only"])
def test_a_tied_model_that_stores_its_head(checkpoints, tmp_path, stored):
    folder = checkpoints.edited(tmp_path, "qwen3")
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    changes = {"lm_head.weight": embedding.flip(0) if stored == "different" else embedding}
    with_tensors(folder, changes | ({"model.embed_tokens.weight": None} if stored == "head only" else {}))
    assert_logprobs_match(AutoModelForCausalLM.from_pretrained(folder), run(folder), 2e-4)


def test_logit_scale(checkpoints, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(checkpoints.folder())
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 0.25)
    assert_logprobs_match(model, run(checkpoints.edited(tmp_path, logit_scale=0.25)), 2e-4)


def test_dummy_weights_need_only_the_config_and_follow_the_seed(checkpoints, tmp_path):
    shutil.copy(checkpoints.folder() / "config.json", tmp_path)
    first, again, other = (run(tmp_path, load_format="dummy", seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    with LLM(tmp_path, load_format="dummy", device="cpu") as llm, pytest.raises(PolyportError, match="no tokenizer"):
        llm.generate("text")
    assert run(tmp_path, load_format="dummy", tokenizer=checkpoints.folder()).outputs[0].text


def test_a_checkpoints_code_never_runs(checkpoints, tmp_path):
    folder = checkpoints.edited(tmp_path, auto_map={"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Own"})
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"auto_map": {"AutoTokenizer": [None, "own.Own"]}})
    )
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert_logprobs_match(checkpoints.reference(), run(folder, trust_remote_code=True), 2e-4)
    assert not (tmp_path / "ran").exists()


def test_small_limits_are_valid_by_themselves(checkpoints, caplog):
    assert_logprobs_match(checkpoints.reference(), run(checkpoints.folder(), max_num_batched_tokens=1), 2e-4)
    assert_logprobs_match(checkpoints.reference(), run(checkpoints.folder(), kv_cache_memory_bytes=20000), 2e-4)
    assert "from 512 to 32 tokens" in caplog.text


def test_the_pool_stays_within_what_the_platform_can_address(checkpoints, monkeypatch):
    monkeypatch.setattr("polyport_platforms.cpu.CpuPlatform.largest_pool", 5 * 16 * 2 * 16)
    with LLM(checkpoints.folder(), device="cpu") as llm:
        assert (llm.engine.capacity.pages, llm.max_model_len) == (5, 80)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
            "GPT2LMHeadModel.*llama, .*mistral, qwen2, .*qwen3",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification.*LlamaForCausalLM"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method.*awq"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"hidden_act": "relu"}, "hidden_act.*relu"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "linear", "factor": "2"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"logit_scale": "x"}, "logit_scale"),
        ({"architectures": 5}, "architectures"),
        ({"is_causal": False}, "is_causal"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"intermediate_size": 64}, r"mlp\.\w+\.weight has shape"),
        ({"num_hidden_layers": 3}, r"lacks the weight model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1.*no place"),
        ({"intermediate_size": 10**12}, "too little memory"),
        ({"file": "generation_config.json", "num_beams": 4}, "num_beams"),
        ({"file": "generation_config.json", "top_p": 7}, "top_p"),
    ],
    ids=str,
)
def test_a_config_that_we_cannot_honour_is_refused(checkpoints, tmp_path, changes, message):
    with pytest.raises(PolyportError, match=message):
        run(checkpoints.edited(tmp_path, **changes))


def test_damaged_files_are_named(checkpoints, tmp_path):
    folder = with_tensors(checkpoints.edited(tmp_path), {"lm_head.weight": torch.zeros(260, 64, dtype=torch.int8)})
    weights = folder / "model.safetensors"
    damages = {
        "lm_head.weight has type I8": lambda: None,
        "model.safetensors is truncated": lambda: weights.write_bytes(weights.read_bytes()[:-10]),
        "has no model.safetensors": weights.unlink,
        "cannot read config.json": lambda: (folder / "config.json").write_text("{"),
    }
    for message, damage in damages.items():
        damage()
        with pytest.raises(PolyportError, match=message):
            run(folder)
    with pytest.raises(PolyportError, match="not a folder"):
        run(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "unknown platform 'gpu'.*cpu, cuda"),
        ({"device": "cpu:x"}, "whole number"),
        ({"backend": "tritan"}, "unknown backend 'tritan'.*reference, sdpa, triton"),
        ({"backend": "atention=sdpa"}, "atention.*attention"),
        ({"dtype": "int4"}, "dtype.*bfloat16"),
        ({"max_model_len": 513}, "at most 512"),
        ({"max_model_len": 512, "kv_cache_memory_bytes": 20000}, "too little memory.*max_model_len"),
        ({"kv_cache_memory_bytes": 10}, "too little memory"),
        ({"kv_cache_memory_bytes": 2**50}, "too little memory"),
        ({"gpu_memory_utilization": 1e-9}, "too little memory"),
        ({"quantization": "awq"}, "quantization"),
        ({"tensor_parallel_size": 3}, "tensor_parallel_size"),
        ({"max_len": 3}, "unknown argument max_len"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(checkpoints, options, message):
    with pytest.raises(PolyportError, match=message):
        LLM(checkpoints.folder(), **options)
