"""Llama, and Mistral, which adds a sliding window. Other families override the parts of it in which they differ."""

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
    ignored_tensors: tuple[str, ...] = ("*.rotary_emb.inv_freq", "*.rotary_emb.cos_cached", "*.rotary_emb.sin_cached")
    interleaved_rope: ClassVar[bool] = False
    norm_offset: ClassVar[float] = 0.0
    embed: Chain

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        super().__init__(config, dtype)
        tied, config = config.tie_word_embeddings, config.get_text_config()
        self.config = config
        width, depth, self.vocabulary = read_sizes(config, "hidden_size", "num_hidden_layers", "vocab_size")
        blocks = Blocks(dtype, width, positive("rms_norm_eps", config.rms_norm_eps), norm_offset=self.norm_offset)
        self.blocks, self.max_context = blocks, self.rope(blocks).max_positions

        embedding = blocks.embedding("model.embed_tokens", self.vocabulary)
        self.embed = Chain(embedding)
        self.layers, self.last_layers = map(nn.ModuleList, self.stack(depth))
        scale = positive("logit_scale", getattr(config, "logit_scale", 1.0))
        head = blocks.head("lm_head", self.vocabulary, embedding if tied else None, scale)
        self.head = Chain(blocks.norm("model.norm"), head)

    def forward(self, batch: Batch) -> Tensor:
        x = batch.with_images(self.embed(batch, batch.token_ids))
        for layer in self.layers:
            x = layer(batch, x)
        return self.finish(batch, x)

    def finish(self, batch: Batch, x: Tensor) -> Tensor:
        x = batch.outputs(x)  # nothing after this reaches the cache, so the other rows are done
        return self.last_layers[0](batch, x) if len(x) else x

    def stack(self, depth: int) -> tuple[list[Chain], list[Chain]]:
        """The chains that every row goes through, and those for only the rows that need logits."""
        *layers, (mixer, mlp) = (self.layer(self.blocks, f"model.layers.{index}", index) for index in range(depth))
        return [*(Chain(*first, *second) for first, second in layers), Chain(*mixer)], [Chain(*mlp)]

    def layer(self, blocks: Blocks, name: str, index: int) -> tuple[list[Step], list[Step]]:
        return (
            blocks.residual(blocks.norm(f"{name}.input_layernorm"), *self.mixer(blocks, name, index)),
            blocks.residual(blocks.norm(f"{name}.post_attention_layernorm"), *self.mlp(blocks, name, index)),
        )

    def rope(self, blocks: Blocks) -> Rope:
        return blocks.op(Rope, **read_rope(self.config), interleaved=self.interleaved_rope)

    def mixer(self, blocks: Blocks, name: str, index: int) -> list[Step]:
        return blocks.attention(f"{name}.self_attn", self.rope(blocks), **self.attention_options(self.config, index))

    def mlp(self, blocks: Blocks, name: str, index: int) -> list[Step]:
        [inner] = read_sizes(self.config, "intermediate_size")
        return blocks.gated_mlp(f"{name}.mlp", inner, read_activation(self.config), bias=self.mlp_bias(self.config))

    def attention_options(self, config: Any, layer: int) -> dict[str, Any]:
        bias = config.attention_bias or getattr(config, "bias", False)  # its name in old checkpoints
        return {"qkv_bias": bias, "out_bias": bias}

    def mlp_bias(self, config: Any) -> bool:
        return getattr(config, "mlp_bias", False)


class Mistral(Llama):
    architectures = ("MistralForCausalLM",)

    def attention_options(self, config: Any, layer: int) -> dict[str, Any]:
        listed = getattr(config, "layer_types", None)
        return {"window": read_layer_window(config, layer) if listed else config.sliding_window}
