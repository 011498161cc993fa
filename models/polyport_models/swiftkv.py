"""SwiftKV: the late layers' keys and values all come from the last early layer, so most rows stop there."""

from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from polyport.batch import Batch
from polyport.errors import CheckpointError
from polyport.kv_cache import KVCache
from polyport.layers.blocks import Blocks
from polyport.layers.chain import Chain
from polyport.layers.config import read_sizes
from polyport.ops import CacheWrite, SplitHeads, Step
from polyport_models.llama import Llama
from polyport_models.qwen import Qwen2


class LlamaSwiftKV(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("LlamaSwiftKVForCausalLM",)
    config_type = "llama"

    def stack(self, depth: int) -> tuple[list[Chain], list[Chain]]:
        self._early, group = self._size("num_key_value_layers", depth), self._size("key_value_group_size", 1)
        if self._early > depth or (depth - self._early) % group:
            raise CheckpointError(f"{depth} layers cannot be {self._early} early ones and late groups of {group}")
        # Training checkpoints keep the teacher's projections.
        self.ignored_tensors += tuple(f"model.layers.{i}.self_attn.[qkv]_proj.*" for i in range(self._early, depth))
        self.ignored_tensors += ("model.norm_swiftkv.weight",)
        rope, leaders = self.rope(self.blocks), range(self._early, depth, group)
        names = (f"model.layers.{index}.self_attn" for index in leaders)
        caches = tuple(KVCache(rope.kv_heads, rope.head_dim, self.dtype, name=name) for name in names)
        self._caches = {index: caches[(index - self._early) // group] for index in range(self._early, depth)}
        self.fill_late_caches = Chain(*self._bulk_write(leaders, caches)) if caches else None
        halves = (self.layer(self.blocks, f"model.layers.{index}", index) for index in range(depth))
        layers = [Chain(*mixer, *mlp) for mixer, mlp in halves]
        return layers[: self._early], layers[self._early :]

    def finish(self, batch: Batch, x: Tensor) -> Tensor:
        if self.fill_late_caches:
            self.fill_late_caches(batch, x)
        x = batch.outputs(x)
        if len(x):
            selected = batch.select()
            for layer in self.last_layers:
                x = layer(selected, x)
        return x

    def mixer(self, blocks: Blocks, name: str, index: int) -> list[Step]:
        if index < self._early:
            return super().mixer(blocks, name, index)
        rope, options = self.rope(blocks), self.attention_options(self.config, index)
        width = rope.heads * rope.head_dim
        return [
            blocks.linear(blocks.width, {f"{name}.self_attn.q_proj_swiftkv": width}, bias=options["qkv_bias"]),
            Step(blocks.op(SplitHeads, **rope.sizes, only="q")),
            Step(replace(rope, only="q")),
            blocks.attend(rope, self._caches[index], options.get("window")),
            blocks.linear(width, {f"{name}.self_attn.o_proj": blocks.width}, bias=options.get("out_bias", False)),
        ]

    def _bulk_write(self, leaders: range, caches: tuple[KVCache, ...]) -> list[Step]:
        """The late layers' KV heads, side by side, are treated as those of one wide layer."""
        blocks, rope = self.blocks, self.rope(self.blocks)
        wide = replace(rope, heads=len(caches) * rope.kv_heads, kv_heads=len(caches) * rope.kv_heads, only="k")
        names = (f"model.layers.{index}.self_attn.{half}_proj_swiftkv" for half in "kv" for index in leaders)
        bias = self.attention_options(self.config, leaders[0])["qkv_bias"]
        return [
            blocks.norm("model.norm_swiftkv"),
            blocks.linear(blocks.width, dict.fromkeys(names, rope.kv_heads * rope.head_dim), bias=bias),
            Step(blocks.op(SplitHeads, **wide.sizes, only="kv")),
            Step(wide),
            Step(blocks.op(CacheWrite, **wide.sizes, layers=len(caches)), cache=replace(caches[0], layers=caches)),
        ]

    def _size(self, name: str, default: int) -> int:
        return default if getattr(self.config, name, None) is None else read_sizes(self.config, name)[0]


class Qwen2SwiftKV(LlamaSwiftKV, Qwen2):
    architectures = ("Qwen2SwiftKVForCausalLM",)
    config_type = "qwen2"
