"""Every kind of adapter gives PEFT's log-probabilities in float32, alone and mixed with the others."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from polyport import LLM, LoRARequest, PolyportError, SamplingParams
from support.adapters import ALL_LINEAR, make_adapter
from support.platforms import HAS_GPU, triton_platform
from support.tiny_models import VOCABULARY, as_prompts, assert_logprobs_match, byte_tokenizer, random_tokens

TABLES = ["embed_tokens", "lm_head"]
KINDS = {
    "plain": ALL_LINEAR,
    "rank 1": {"r": 1, "target_modules": ["k_proj", "up_proj"]},
    "rank 256": {"r": 256, "target_modules": ["q_proj", "v_proj", "down_proj"]},
    "patterns": ALL_LINEAR
    | {"rank_pattern": {"k_proj": 19, r"layers\.1\..*up_proj": 2}, "alpha_pattern": {"v_proj": 3}},
    "rslora": {"r": 16, "lora_alpha": 16, "use_rslora": True, "target_modules": ["o_proj", "gate_proj"]},
    "one layer": {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]},
    "dora": ALL_LINEAR | {"use_dora": True},
    "lora_bias": {"target_modules": ["v_proj", "gate_proj", "o_proj", "lm_head"], "lora_bias": True},
    "biases": {"target_modules": ["q_proj"], "bias": "all"},
    "tables": {"target_modules": [*TABLES, "q_proj"], "save": {"save_embedding_layers": True}},
    "embedding": {"target_modules": ["embed_tokens"]},
    "dora on tables": {"target_modules": TABLES, "use_dora": True},
    "tied tables": {"target_modules": TABLES[:1], "ensure_weight_tying": True},
    "trainable tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [200, 7, 31]},
    "saved head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "saved embedding": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    "saved and tied": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "resized": {"target_modules": ["q_proj"], "tokens": VOCABULARY + 9},
    "resized and adapted": {"target_modules": TABLES, "tokens": VOCABULARY + 300, "use_dora": True},
    "resized and saved": {"target_modules": ["q_proj"], "modules_to_save": TABLES, "tokens": VOCABULARY + 2},
    "shrunk": {"target_modules": ["q_proj"], "tokens": VOCABULARY - 2},
    "bfloat16": ALL_LINEAR | {"dtype": torch.bfloat16},
    "float16 in a pickle": ALL_LINEAR | {"dtype": torch.float16, "save": {"safe_serialization": False}},
}
LORA = {"enable_lora": True, "max_lora_rank": 256, "max_loras": 32}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def greedy(**options):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True, "max_tokens": 5, "logprobs": 3} | options)


def check_mixed(llm, base, adapters, tolerance=3e-4, length=12):
    """One request for each adapter and one for none, each using the last token that it knows."""
    requests, models = zip(*adapters, (None, base), strict=True)
    prompts = [
        [7, *random_tokens(length + index, index), each.config.vocab_size - 1, 31] for index, each in enumerate(models)
    ]
    params = [greedy(prompt_logprobs=1 if index % 3 == 0 else None) for index in range(len(models))]
    for model, result in zip(models, llm.generate(as_prompts(*prompts), params, list(requests)), strict=True):
        assert_logprobs_match(model, result, tolerance)


@pytest.mark.parametrize("family", ["llama", "llama-biased"])
@pytest.mark.parametrize("setup", ["cpu", "reference", *["gpu"] * HAS_GPU])
def test_each_kind_alone_and_mixed(checkpoints, tmp_path, family, setup):
    """The second family has biases, odd sizes and a tied head."""
    base = checkpoints.reference(family)
    adapters = {
        name: make_adapter(base, tmp_path / name, seed, **kind) for seed, (name, kind) in enumerate(KINDS.items())
    }
    options = {"device": "cuda" if setup == "gpu" else "cpu", "backend": "reference" if setup == "reference" else None}
    with LLM(checkpoints.folder(family), **LORA, **options, max_num_seqs=32, max_num_batched_tokens=200) as llm:
        for name, (request, model) in adapters.items():
            [result] = llm.generate(as_prompts([200, 7, model.config.vocab_size - 1, 9]), greedy(), request)
            try:
                assert_logprobs_match(model, result, 3e-4)
            except AssertionError as error:
                raise AssertionError(name) from error
        check_mixed(llm, base, adapters.values())
        llm.engine.scheduler.audit()


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "cpu") for family in ("qwen3", "ernie", "qwen3-moe", "qwen3.5", "qwen3.5-moe", "qwen3-next")),
        *((family, "gpu") for family in (("llama", "qwen3.5-moe", "qwen3-next") if HAS_GPU else ("llama",))),
    ],
)
def test_every_projection_of_each_family(checkpoints, tmp_path, family, device):
    base = checkpoints.reference(family)
    names = {name.rpartition(".")[2] for name, each in base.named_modules() if isinstance(each, torch.nn.Linear)}
    # In these two, PEFT takes an MLP's names to mean the experts' fused parameters.
    names -= (
        {"gate_proj", "up_proj", "down_proj", "shared_expert_gate"} if family in ("qwen3-moe", "qwen3-next") else set()
    )
    dense = "|".join(names - {"lm_head"})
    kinds = [
        {"target_modules": rf".*\.({dense})", "use_dora": dora, "r": rank} for dora, rank in ((False, 4), (True, 20))
    ]
    adapters = [make_adapter(base, tmp_path / str(seed), seed, **kind) for seed, kind in enumerate(kinds)]
    options = {"device": triton_platform() if device == "gpu" else "cpu", "max_num_seqs": 4, "max_loras": 2}
    with LLM(checkpoints.folder(family), enable_lora=True, **options) as llm:
        check_mixed(llm, base, adapters, length=22)
        [result] = llm.generate(as_prompts([5, 6]), greedy(max_tokens=3), adapters[1][0])
    assert_logprobs_match(adapters[1][1], result, 3e-4)


def test_resized_tied_tables_of_which_only_the_head_is_saved(checkpoints, tmp_path):
    base = checkpoints.reference("llama-biased")
    adapter = make_adapter(base, tmp_path, target_modules=["q_proj", "lm_head"], tokens=base.config.vocab_size + 6)
    assert not any("embed_tokens" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    with LLM(checkpoints.folder("llama-biased"), device="cpu", enable_lora=True) as llm:
        check_mixed(llm, base, [adapter])


def test_swiftkv_late_layers(checkpoints, tmp_path):
    """PEFT has no such model, so the same products are merged into the dense reference."""
    base, tensors = checkpoints.reference("swiftkv"), {}
    layers = {
        f"model.layers.{index}.{name}": layer.get_submodule(name.removesuffix("_swiftkv"))
        for index, layer in enumerate(base.model.layers)
        for name in ("mlp.up_proj", *(f"self_attn.{each}_proj" + "_swiftkv" * (index > 0) for each in "qkv"))
    }
    before = {name: linear.weight.data.clone() for name, linear in layers.items()}
    for name, linear in layers.items():
        a, b = torch.randn(8, linear.in_features) * 0.1, torch.randn(linear.out_features, 8) * 0.1
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        linear.weight.data += b @ a
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 8, "lora_alpha": 8}))
    try:
        with LLM(checkpoints.folder("swiftkv"), device="cpu", enable_lora=True) as llm:
            prompts, request = as_prompts(random_tokens(9, 0), [3], random_tokens(20, 1)), LoRARequest("a", 1, tmp_path)
            results = llm.generate(prompts, [greedy(prompt_logprobs=0), greedy(), greedy()], [request, None, request])
        for result in results[::2]:
            assert_logprobs_match(base, result, 3e-4)
    finally:
        for name, linear in layers.items():
            linear.weight.data = before[name]
    assert_logprobs_match(base, results[1], 3e-4)


def test_added_tokens_belong_to_their_adapter(checkpoints, tmp_path):
    """They come in vLLM's `new_embeddings.safetensors`, with a tokenizer that spells them."""
    base = checkpoints.reference()
    request, model = make_adapter(base, tmp_path / "a", tokens=VOCABULARY + 2, **ALL_LINEAR)
    other, _ = make_adapter(base, tmp_path / "b", 1, **ALL_LINEAR)
    stored = load_file(tmp_path / "a/adapter_model.safetensors")
    tables = [stored.pop(key)[VOCABULARY:].clone() for name in TABLES for key in list(stored) if name in key]
    save_file(stored, tmp_path / "a/adapter_model.safetensors")
    save_file(
        {"input_embeddings": tables[0], "output_embeddings": tables[1]}, tmp_path / "a/new_embeddings.safetensors"
    )
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>", "<left>", "<right>"])
    tokenizer.save_pretrained(tmp_path / "a")
    added = VOCABULARY + 1
    with LLM(checkpoints.folder(), device="cpu", enable_lora=True) as llm:
        params = [greedy(logit_bias={added: 100}), *[greedy(temperature=1e6, max_tokens=400, logprobs=VOCABULARY)] * 2]
        own, *others = llm.generate(["x<left>"] * 3, params, [request, other, None])
        assert (own.prompt_token_ids[1:], own.outputs[0].text) == ([VOCABULARY], "<right>" * 5)
        assert_logprobs_match(model, own, 3e-4)
        for result in others:
            assert len(result.prompt_token_ids) == 7
            assert max(token for position in result.outputs[0].logprobs for token in position) < VOCABULARY
        for adapter in (other, None):
            with pytest.raises(PolyportError, match=f"token id {added} in the prompt is out of range"):
                llm.generate(as_prompts([added]), greedy(), adapter)


@pytest.mark.parametrize("method", ["ngram", "mtp"])
def test_drafts_change_no_adapted_answer(checkpoints, tmp_path, method):
    base = copy.deepcopy(checkpoints.reference("qwen3.5"))
    adapters = [
        make_adapter(base, tmp_path / "a", **ALL_LINEAR),
        make_adapter(base, tmp_path / "b", 1, target_modules=TABLES, tokens=VOCABULARY + 5),
    ]
    speculation = {"method": method} | ({"prompt_lookup_min": 1} if method == "ngram" else {})
    with LLM(checkpoints.folder("qwen3.5"), device="cpu", enable_lora=True, speculative_config=speculation) as llm:
        check_mixed(llm, base, adapters, length=150)
        assert llm.engine.verified_drafts > 0
