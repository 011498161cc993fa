"""Qwen2 and Qwen3: Llama's block, with biased projections or with normalised heads, and with experts."""

from typing import Any, ClassVar

from polyport.layers.blocks import Blocks
from polyport.layers.config import read_experts, read_layer_window
from polyport.ops import Step
from polyport_models.llama import Llama


class Qwen2(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen2ForCausalLM",)

    def attention_options(self, config: Any, layer: int) -> dict[str, Any]:
        return {"qkv_bias": True, "window": read_layer_window(config, layer)}


class Qwen3(Llama):
    architectures = ("Qwen3ForCausalLM",)

    def attention_options(self, config: Any, layer: int) -> dict[str, Any]:
        return super().attention_options(config, layer) | {
            "head_norm": True,
            "window": read_layer_window(config, layer),
        }


class Qwen3Moe(Llama):
    architectures = ("Qwen3MoeForCausalLM",)

    def attention_options(self, config: Any, layer: int) -> dict[str, Any]:
        return super().attention_options(config, layer) | {"head_norm": True, "window": config.sliding_window}

    def mlp(self, blocks: Blocks, name: str, index: int) -> list[Step]:
        if experts := read_experts(self.config, index):
            return blocks.experts(f"{name}.mlp", **experts, renormalise=self.config.norm_topk_prob)
        return super().mlp(blocks, name, index)
