"""Qwen3.5 and Qwen3-Next: gated delta nets, with gated attention every few layers, and heads that draft tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from polyport.batch import Batch
from polyport.errors import OptionError
from polyport.layers.blocks import Blocks
from polyport.layers.chain import Chain
from polyport.layers.config import read_activation, read_experts, read_rope, read_sizes, unsupported
from polyport.layers.model import DraftHeads
from polyport.ops import Add, CausalConv, DeltaRule, Gate, Rope, Scale, Step
from polyport_models.llama import Llama

_DELTA_SIZES = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
}
_OUTPUT_GATES = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


class Qwen35Text(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3_5ForCausalLM",)
    renames: ClassVar[Mapping[str, str]] = {"model.language_model.": "model."}
    ignored_tensors: tuple[str, ...] = ("mtp.*", "model.visual.*")
    norm_offset = 1.0

    def rope(self, blocks: Blocks) -> Rope:
        """Without images, the three axes of its positions are equal."""
        return blocks.op(Rope, **read_rope(self.config, partial=True))

    def attention_options(self, config: Any, layer: int) -> dict[str, Any]:
        gated = bool(getattr(config, "attn_output_gate", True))
        return super().attention_options(config, layer) | {"head_norm": True, "gated": gated}

    def mixer(self, blocks: Blocks, name: str, index: int) -> list[Step]:
        kind = "full_attention" if blocks.role == "draft" else self.config.layer_types[index]
        if kind == "full_attention":
            steps = super().mixer(blocks, name, index)
        elif kind == "linear_attention":
            steps = self._delta_net(blocks, f"{name}.linear_attn")
        else:
            raise unsupported("layer_types", kind, "full_attention, linear_attention")
        return steps + self._scale(blocks, f"{name}.attn_layer_scale")

    def mlp(self, blocks: Blocks, name: str, index: int) -> list[Step]:
        if experts := read_experts(self.config, index):
            [shared] = read_sizes(self.config, "shared_expert_intermediate_size")
            renormalise = getattr(self.config, "norm_topk_prob", True)
            steps = blocks.experts(f"{name}.mlp", **experts, shared_inner=shared, renormalise=renormalise)
        else:
            steps = super().mlp(blocks, name, index)
        return steps + self._scale(blocks, f"{name}.ffn_layer_scale")

    def add_draft_heads(self) -> None:
        count = getattr(self.config, "mtp_num_hidden_layers", 1)
        if not (isinstance(count, int) and count > 0):
            raise OptionError(f"config.json has mtp_num_hidden_layers={count!r}, so this model has no MTP head")
        self.draft_heads = MultiTokenPredictor(self, count)

    def delta_projection(self, blocks: Blocks, name: str, rule: DeltaRule) -> Step:
        """To [z, b, a, q, k, v]."""
        rows = {
            "z": rule.value_heads * rule.value_dim,
            "b": rule.value_heads,
            "a": rule.value_heads,
            "qkv": rule.channels,
        }
        return blocks.linear(blocks.width, {f"{name}.in_proj_{part}": count for part, count in rows.items()})

    def _delta_net(self, blocks: Blocks, name: str) -> list[Step]:
        config, gate = self.config, getattr(self.config, "output_gate_type", None) or "silu"
        if read_activation(config) != "silu":
            raise unsupported("hidden_act", config.hidden_act, "silu")
        if gate not in _OUTPUT_GATES:
            raise unsupported("output_gate_type", gate, ", ".join(_OUTPUT_GATES))
        rule = blocks.op(DeltaRule, **dict(zip(_DELTA_SIZES, read_sizes(config, *_DELTA_SIZES.values()), strict=True)))
        [taps], heads = read_sizes(config, "linear_conv_kernel_dim"), rule.value_heads
        convolve = blocks.op(CausalConv, channels=rule.channels, taps=taps)
        norm = blocks.op(
            Gate, heads=heads, head_dim=rule.value_dim, activation=_OUTPUT_GATES[gate], eps=blocks.norm_eps
        )
        return [
            self.delta_projection(blocks, name, rule),
            blocks.split(norm.width, 2 * heads + rule.channels),
            blocks.split(2 * heads, rule.channels),
            blocks.step(convolve, weight={f"{name}.conv1d.weight": (rule.channels, 1, taps)}),
            blocks.step(rule, A_log=f"{name}.A_log", dt_bias=f"{name}.dt_bias"),
            blocks.step(norm, weight=f"{name}.norm.weight"),
            blocks.linear(norm.width, {f"{name}.out_proj": blocks.width}),
        ]

    def _scale(self, blocks: Blocks, name: str) -> list[Step]:
        if not getattr(self.config, "layer_scale", False):
            return []
        return [blocks.step(blocks.op(Scale, width=blocks.width), weight={name: (1, 1, blocks.width)})]


class Qwen35MoeText(Qwen35Text):
    architectures = ("Qwen3_5MoeForCausalLM",)


class Qwen3Next(Qwen35Text):
    architectures = ("Qwen3NextForCausalLM",)

    def delta_projection(self, blocks: Blocks, name: str, rule: DeltaRule) -> Step:
        """Its checkpoints group the rows by key head."""
        group, rows = rule.value_heads // rule.key_heads, rule.channels + rule.value_heads * rule.value_dim
        sizes = [rule.key_dim] * 2 + [group * rule.value_dim] * 2
        q, k, v, z = torch.arange(rows).view(rule.key_heads, -1).split_with_sizes(sizes, 1)
        b, a = (rows + torch.arange(2 * rule.value_heads)).view(rule.key_heads, -1).chunk(2, 1)
        parts = {f"{name}.in_proj_qkvz": rows, f"{name}.in_proj_ba": 2 * rule.value_heads}
        return blocks.linear(blocks.width, parts, order=torch.cat([each.flatten() for each in (z, b, a, q, k, v)]))


class MultiTokenPredictor(DraftHeads):
    """Each head is one attention layer over fc([the next token's embedding, a hidden state]), both normalised."""

    def __init__(self, model: Qwen35Text, count: int) -> None:
        super().__init__()
        blocks, (final_norm, to_logits) = replace(model.blocks, role="draft"), model.head.steps
        self.count, self.width, self.dtype = count, blocks.width, blocks.dtype
        own_norm = blocks.norm("mtp.norm")
        self.embed = Chain(*model.embed.steps, blocks.norm("mtp.pre_fc_norm_embedding"), _half_of_fc(blocks, 0))
        join = blocks.norm("mtp.pre_fc_norm_hidden"), _half_of_fc(blocks, 1), Step(blocks.op(Add, width=self.width))
        self.join_model, self.join_draft = Chain(final_norm, *join), Chain(own_norm, *join)
        halves = (model.layer(blocks, f"mtp.layers.{index}", index) for index in range(count))
        self.layers = nn.ModuleList(Chain(*mixer, *mlp) for mixer, mlp in halves)
        self.head = Chain(own_norm, to_logits)

    def forward(self, batch: Batch, hidden: Tensor, turn: int) -> Tensor:
        """Every head takes in every row, so that none has a gap in its cache."""
        join = self.join_draft if turn else self.join_model
        outputs = [layer(batch, join(batch, self.embed(batch, batch.token_ids), hidden)) for layer in self.layers]
        return outputs[turn % self.count]


def _half_of_fc(blocks: Blocks, half: int) -> Step:
    """Two products that add up spare the joining of their inputs."""
    step = blocks.linear(blocks.width, {"mtp.fc": blocks.width})
    weight = step.weights["weight"]
    weight.sources = {"mtp.fc.weight": (blocks.width, 2 * blocks.width)}
    weight.take = slice(None), slice(half * blocks.width, (half + 1) * blocks.width)
    return step


class Qwen35(Qwen35Text):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3_5ForConditionalGeneration",)
    position_axes = 3

    def rope(self, blocks: Blocks) -> Rope:
        parameters, rope = self.config.rope_parameters, super().rope(blocks)
        if not parameters.get("mrope_interleaved", True):
            raise unsupported("mrope_interleaved", False)
        # As in transformers, time takes whatever pairs height and width leave.
        _, *wanted = parameters.get("mrope_section", (11, 11, 10))
        height, width = (len(range(axis, rope.pairs, 3)[:count]) for axis, count in enumerate(wanted, 1))
        return replace(rope, sections=(rope.pairs - height - width, height, width), interleaved_sections=True)


class Qwen35Moe(Qwen35):
    architectures = ("Qwen3_5MoeForConditionalGeneration",)
