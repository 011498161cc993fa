"""Tiny random checkpoints, built by transformers, which also gives the expected values."""

import json
import random
import shutil

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
}
# With a head size that every vendor takes.
_WIDE = {"llama-128": {"model_type": "llama", "head_dim": 128}, "qwen3-128": {"model_type": "qwen3", "head_dim": 128}}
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
                weight.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
            model.save_pretrained(self.root / family, max_shard_size="100KB" if family == "qwen2" else "1GB")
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
