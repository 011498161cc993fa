"""Tiny random checkpoints, built by transformers, which also gives the expected values."""

import json
import random
import shutil

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from support.dense_references import VARIANTS

VOCABULARY = 260
END = 256
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": END,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
SWIFTKV = {"num_hidden_layers": 3, "num_key_value_layers": 1}
FAMILIES = {
    "llama": {"model_type": "llama"},
    "llama-biased": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_size": 72,
        "intermediate_size": 75,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64},
    },
    "mistral": {
        "model_type": "mistral",
        "sliding_window": 9,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
    },
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
        "rope_parameters": YARN | {"original_max_position_embeddings": 128},
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "ernie": {"model_type": "ernie4_5", "head_dim": 64, "use_bias": True},
    "swiftkv": {"model_type": "llama", **SWIFTKV},
    "swiftkv-grouped": {"model_type": "qwen2", **SWIFTKV, "num_hidden_layers": 5, "key_value_group_size": 2},
    "qwen3-moe": {"model_type": "qwen3_moe", **EXPERTS, "mlp_only_layers": [0]},
    "qwen3.5": {"model_type": "qwen3_5_text", **DELTA_NET, "tie_word_embeddings": True, "mtp_num_hidden_layers": 1},
    "qwen3.5-moe": {
        "model_type": "qwen3_5_moe_text",
        **DELTA_NET | EXPERTS,
        "shared_expert_intermediate_size": 64,
        "mtp_num_hidden_layers": 2,
    },
    "qwen3.5-scaled": {
        "model_type": "qwen3_5_text",
        **DELTA_NET,
        "layer_scale": True,
        "attn_output_gate": False,
        "output_gate_type": "sigmoid",
    },
    "qwen3-next": {"model_type": "qwen3_next", **DELTA_NET | EXPERTS, "shared_expert_intermediate_size": 32},
}
# With a head size that every vendor takes.
_WIDE = {f"{name}-128": family | {"head_dim": 128} for name, family in FAMILIES.items()}
_WIDE["swiftkv-deep"] = FAMILIES["swiftkv"] | {"num_hidden_layers": 4, "num_key_value_layers": 2}
for _family in _WIDE.values():
    if "linear_key_head_dim" in _family:
        _family |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}:{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)


def byte_tokenizer():
    """One token for each byte, then the special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|start|>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE)


def _mean(name, config):
    if name.endswith("A_log"):
        return -3.0  # a state that is not soon forgotten
    is_centred = hasattr(config, "linear_key_head_dim") and "linear_attn" not in name
    return float("norm" in name and not is_centred)


class Checkpoints:
    def __init__(self, root):
        self.root, self._models = root, {}

    def reference(self, family="llama"):
        if family not in self._models:
            torch.manual_seed(0)
            config = AutoConfig.for_model(**json.loads(json.dumps(BASE | (FAMILIES | _WIDE)[family])))
            model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
            # transformers starts norms at 1 and biases at 0, which would hide a dropped one.
            for name, weight in model.named_parameters():
                weight.data.normal_(_mean(name, config), 0.15)
            model.save_pretrained(self.root / family, max_shard_size="100KB" if family == "qwen2" else "1GB")
            for field, variant in VARIANTS.items():
                if getattr(config, field, None):
                    model = variant(model, self.root / family)
            byte_tokenizer().save_pretrained(self.root / family)
            self._models[family] = model
        return self._models[family]

    def folder(self, family="llama"):
        self.reference(family)
        return self.root / family

    def edited(self, target, family="llama", file="config.json", **changes):
        """A copy, with some fields of one JSON file changed."""
        folder = shutil.copytree(self.folder(family), target / "model", dirs_exist_ok=True)
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        return folder


def random_tokens(count, seed):
    return random.Random(seed).choices(range(END), k=count)


def as_prompts(*token_lists):
    return [{"prompt_token_ids": tokens} for tokens in token_lists]


@torch.inference_mode()
def expected_logprobs(model, tokens):
    """Row i is the distribution of token i + 1."""
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def assert_logprobs_match(model, result, tolerance):
    """Every log-probability that the result reports, for its prompt and for each answer."""
    prompt = result.prompt_token_ids
    for output in result.outputs:
        tokens = prompt + output.token_ids
        expected = expected_logprobs(model, tokens)
        reported = [*(result.prompt_logprobs or [None] * len(prompt)), *output.logprobs]
        assert len(reported) == len(tokens)
        assert reported[0] is None
        for position, found in enumerate(reported):
            if found is not None:
                assert tokens[position] in found
                for token, entry in found.items():
                    assert abs(entry.logprob - expected[position - 1, token].item()) < tolerance, (position, token)


def page_bytes(config):
    """Of 16 tokens in float32."""
    layers = config.num_hidden_layers - list(getattr(config, "layer_types", None) or ()).count("linear_attention")
    early = getattr(config, "num_key_value_layers", layers)
    caches = early + (layers - early) // getattr(config, "key_value_group_size", 1)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 16 * caches * 2 * config.num_key_value_heads * head_dim * 4
