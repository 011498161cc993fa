"""Llama, and Mistral, which adds a sliding window."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from polyport.batch import Batch
from polyport.layers.blocks import Blocks
from polyport.layers.chain import Chain
from polyport.layers.config import positive, read_activation, read_layer_window, read_rope, read_sizes
from polyport.layers.model import Model
from polyport.ops import Rope, Step


class Llama(Model):
    api_version = 1
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "LLaMAForCausalLM")
    ignored_tensors = ("*.rotary_emb.inv_freq", "*.rotary_emb.cos_cached", "*.rotary_emb.sin_cached")
    interleaved_rope: ClassVar[bool] = False

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        super().__init__(config, dtype)
        width, depth, self.vocabulary = read_sizes(config, "hidden_size", "num_hidden_layers", "vocab_size")
        blocks = Blocks(dtype, width, positive("rms_norm_eps", config.rms_norm_eps))
        rope = blocks.op(Rope, **read_rope(config), interleaved=self.interleaved_rope)
        self.max_context = rope.max_positions

        embedding = blocks.embedding("model.embed_tokens", self.vocabulary)
        self.embed = Chain(embedding)
        layers = [self._layer(config, blocks, rope, index) for index in range(depth)]
        last_attention, last_mlp = layers.pop()
        self.layers = nn.ModuleList([*(Chain(*attention, *mlp) for attention, mlp in layers), Chain(*last_attention)])
        self.last_mlp = Chain(*last_mlp)
        tied_to = embedding if config.tie_word_embeddings else None
        scale = positive("logit_scale", getattr(config, "logit_scale", 1.0))
        self.head = Chain(blocks.norm("model.norm"), blocks.head("lm_head", self.vocabulary, tied_to, scale))

    def forward(self, batch: Batch) -> Tensor:
        x = self.embed(batch, batch.token_ids)
        for layer in self.layers:
            x = layer(batch, x)
        x = batch.outputs(x)  # nothing after this reaches the cache, so the other rows are done
        return self.last_mlp(batch, x) if len(x) else x

    def _layer(self, config: Any, blocks: Blocks, rope: Rope, index: int) -> tuple[list[Step], list[Step]]:
        name = f"model.layers.{index}"
        [inner] = read_sizes(config, "intermediate_size")
        attention = blocks.attention(f"{name}.self_attn", rope, **self.attention_options(config, index))
        mlp = blocks.gated_mlp(f"{name}.mlp", inner, read_activation(config), bias=self.mlp_bias(config))
        return (
            blocks.residual(blocks.norm(f"{name}.input_layernorm"), *attention),
            blocks.residual(blocks.norm(f"{name}.post_attention_layernorm"), *mlp),
        )

    def attention_options(self, config: Any, layer: int) -> dict[str, Any]:
        """Where the families that share this block differ."""
        bias = config.attention_bias or getattr(config, "bias", False)  # its name in old checkpoints
        return {"qkv_bias": bias, "out_bias": bias}

    def mlp_bias(self, config: Any) -> bool:
        return getattr(config, "mlp_bias", False)


class Mistral(Llama):
    architectures = ("MistralForCausalLM",)

    def attention_options(self, config: Any, layer: int) -> dict[str, Any]:
        listed = getattr(config, "layer_types", None)
        return {"window": read_layer_window(config, layer) if listed else config.sliding_window}
