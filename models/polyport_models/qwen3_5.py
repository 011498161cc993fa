"""Qwen3.5 and Qwen3-Next: gated delta nets, gated attention every few layers, heads that draft tokens, and vision."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from polyport.batch import Batch
from polyport.checkpoint.files import ModelFiles
from polyport.errors import OptionError, RequestError
from polyport.layers.blocks import Blocks
from polyport.layers.chain import Chain
from polyport.layers.config import positive, read_activation, read_experts, read_rope, read_sizes, unsupported
from polyport.layers.model import DraftHeads
from polyport.ops import Add, CausalConv, DeltaRule, Gate, Rope, Scale, Step
from polyport.vision.attention import VisionAttention
from polyport.vision.blocks import TowerBlocks
from polyport.vision.patch_tower import Patching, PatchTower
from polyport.vision.pictures import Picture
from polyport.vision.reader import ImageReader, processor_settings, read_count, require
from polyport.vision.strips import Size, cut_frames, resize
from polyport.weights import Selection
from polyport_models.llama import Llama

_DELTA_SIZES = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
}
_OUTPUT_GATES = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}
_MOST_PATCHES = 2**16
"""The 16 megapixels that the released processors allow."""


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
    weight.take = Selection(columns=torch.arange(half * blocks.width, (half + 1) * blocks.width))
    return step


class QwenTower(PatchTower):
    def __init__(self, config: Any, dtype: torch.dtype, text_width: int) -> None:
        width, inner, depth, heads, patch, merge, repeats, cells = read_sizes(
            config, "hidden_size", "intermediate_size", "depth", "num_heads", "patch_size", "spatial_merge_size",
            "temporal_patch_size", "num_position_embeddings",
        )  # fmt: skip
        parameters = getattr(config, "rope_parameters", None) or {}
        for field, value, expected in (
            ("in_channels", config.in_channels, 3),
            ("out_hidden_size", config.out_hidden_size, text_width),
            ("rope_type", parameters.get("rope_type", "axial"), "axial"),
        ):
            if value != expected:
                raise unsupported(f"vision_config.{field}", value, str(expected))
        blocks, name, pairs = TowerBlocks(dtype, width, 1e-6), "model.visual", width // heads // 4
        rope = blocks.op(
            Rope, heads=heads, kv_heads=heads, head_dim=width // heads, sections=(0, pairs, pairs), restarts=True,
            theta=positive("rope_theta", parameters.get("rope_theta", 1e4)),
            max_positions=_MOST_PATCHES // merge,  # a grid's other side has at least one square
        )  # fmt: skip

        def layer(name: str) -> list[Step]:
            attention = VisionAttention(blocks, f"{name}.attn", heads=heads, qkv="qkv", out="proj", rope=rope).steps
            mlp = blocks.plain_mlp(f"{name}.mlp.linear_fc", (width, inner, width), read_activation(config))
            first, second = blocks.norm(f"{name}.norm1"), blocks.norm(f"{name}.norm2")
            return blocks.residual(first, *attention) + blocks.residual(second, *mlp)

        super().__init__(
            blocks,
            Patching(patch, merge, _MOST_PATCHES, repeats),
            project=blocks.patch_projection(f"{name}.patch_embed.proj", (3, repeats, patch, patch)),
            table=blocks.embedding(f"{name}.pos_embed", cells),
            layers=[layer(f"{name}.blocks.{index}") for index in range(depth)],
            norm=blocks.norm(f"{name}.merger.norm"),
            merge=blocks.plain_mlp(
                f"{name}.merger.linear_fc", (width * merge**2, width * merge**2, text_width), "gelu"
            ),
        )

    def position_vectors(self, table: Tensor, grid: tuple[int, int]) -> Tensor:
        side = math.isqrt(len(table))
        square = table[: side**2].float().view(1, side, side, -1).permute(0, 3, 1, 2)
        return functional.interpolate(square, grid, mode="bilinear", align_corners=True)[0].permute(1, 2, 0)


class GridReader(ImageReader):
    """An image is one frame, as near to its own size as whole squares of patches allow."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "resample": Image.Resampling.BICUBIC,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    }

    def configure(self, settings: Mapping[str, Any]) -> None:
        size, merge, _, repeats = self.patching
        require(settings, patch_size=size, merge_size=merge, temporal_patch_size=repeats)
        self._square = size * merge
        self._least, self._most = (
            int(settings.get(older) or read_count(settings, "size", key))
            for older, key in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        )

    def tokens(self, size: Size) -> list[int]:
        return [self.placeholder] * math.prod(self._grid(size))

    def frames(self, image: Image.Image) -> np.ndarray:
        columns, rows = self._grid(image.size)
        size = columns * self._square, rows * self._square
        return cut_frames([resize(image, size, self.resample)], size)

    def positions(self, length: int, pictures: Sequence[Picture]) -> np.ndarray:
        """An image's tokens stand still in time, and spread over height and width. Text resumes past the largest."""
        positions = np.tile(np.arange(length), (3, 1))
        for picture in pictures:
            rows, columns = (side // self._square for side in picture.pixels.shape[1:3])
            start, stop = picture.places[0], picture.places[-1] + 1
            positions[:, start:stop] = positions[0, start] + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, stop:] -= rows * columns - max(rows, columns)
        return positions

    def _grid(self, size: Size) -> Size:
        """Columns and rows of squares."""
        square, area = self._square, size[0] * size[1]
        columns, rows = (round(side / square) for side in size)
        if columns * rows * square**2 > self._most:
            columns, rows = (max(math.floor(side / math.sqrt(area / self._most) / square), 1) for side in size)
        elif columns * rows * square**2 < self._least:
            columns, rows = (math.ceil(side * math.sqrt(self._least / area) / square) for side in size)
        if (patches := columns * rows * self.patching.merge**2) > _MOST_PATCHES:
            raise RequestError(f"the image is too large: it makes {patches} patches, and the limit is {_MOST_PATCHES}")
        return columns, rows


class Qwen35(Qwen35Text):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3_5ForConditionalGeneration",)
    ignored_tensors: tuple[str, ...] = ("mtp.*",)
    position_axes = 3
    tower: QwenTower

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        super().__init__(config, dtype)
        self.tower = QwenTower(config.vision_config, dtype, self.blocks.width)
        self._placeholder = config.image_token_id

    def image_reader(self, files: ModelFiles, tokenizer: Any) -> ImageReader | None:
        if processor_settings(files) is None:
            return None
        return GridReader(files, self.tower.patching, self._placeholder, tokenizer)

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
