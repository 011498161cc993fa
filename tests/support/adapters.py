"""Random adapters that PEFT builds and saves. The same PEFT model gives the expected values."""

import copy

import torch
from peft import LoraConfig, get_peft_model

from polyport import LoRARequest

ALL_LINEAR = {"target_modules": "all-linear"}
_TRAINED = ("lora_", "modules_to_save", "trainable_tokens_delta")


def make_adapter(base, folder, seed=0, *, tokens=None, dtype=None, save=(), **config):
    """Returns the request and the PEFT model. `tokens` resizes the vocabulary first."""
    torch.manual_seed(seed)
    model = copy.deepcopy(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data[base.config.vocab_size :].normal_(0, 0.15)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 8} | config)).eval()
    for name, weight in model.named_parameters():
        if weight.requires_grad or (any(part in name for part in _TRAINED) and "original_module" not in name):
            weight.data += torch.randn_like(weight) * (0.05 if "lora_embedding_B" not in name else 0.01)
            weight.data = weight.data.to(dtype or weight.dtype)
    model.save_pretrained(folder, **{"save_embedding_layers": bool(tokens)} | dict(save))
    return LoRARequest(folder.name, seed + 1, str(folder)), model.float()
