"""Qwen2 and Qwen3: Llama's block, with biased projections or with normalised heads."""

from typing import Any

from polyport.layers.config import read_layer_window
from polyport_models.llama import Llama


class Qwen2(Llama):
    architectures = ("Qwen2ForCausalLM",)

    def attention_options(self, config: Any, layer: int) -> dict[str, Any]:
        return {"qkv_bias": True, "window": read_layer_window(config, layer)}


class Qwen3(Llama):
    architectures = ("Qwen3ForCausalLM",)

    def attention_options(self, config: Any, layer: int) -> dict[str, Any]:
        return super().attention_options(config, layer) | {
            "head_norm": True,
            "window": read_layer_window(config, layer),
        }
