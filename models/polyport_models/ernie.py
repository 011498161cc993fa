"""ERNIE 4.5, dense: Llama's block, with rope on adjacent pairs and one switch for all biases."""

from typing import Any

from polyport_models.llama import Llama


class Ernie45(Llama):
    architectures = ("Ernie4_5ForCausalLM",)
    interleaved_rope = True

    def attention_options(self, config: Any, layer: int) -> dict[str, Any]:
        return {"qkv_bias": bool(config.use_bias), "out_bias": bool(config.use_bias)}

    def mlp_bias(self, config: Any) -> bool:
        return bool(config.use_bias)
