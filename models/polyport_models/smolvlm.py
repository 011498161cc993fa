"""SmolVLM and Idefics3: Llama, with a SigLIP tower that sees an image's tiles, and then the whole of it made small."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from polyport.checkpoint.files import ModelFiles
from polyport.errors import CheckpointError
from polyport.layers.config import positive, read_activation, read_sizes, unsupported
from polyport.ops import Step
from polyport.vision.attention import VisionAttention
from polyport.vision.blocks import TowerBlocks
from polyport.vision.patch_tower import Patching, PatchTower
from polyport.vision.reader import ImageReader, processor_settings, read_count, require
from polyport.vision.strips import Size, cut_frames, resize
from polyport_models.llama import Llama

_LONGEST_EDGE = 4096


class SiglipTower(PatchTower):
    def __init__(self, whole: Any, dtype: torch.dtype) -> None:
        config, name = whole.vision_config, "model.vision_model"
        width, inner, depth, heads, image_size, patch = read_sizes(
            config, "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "image_size",
            "patch_size",
        )  # fmt: skip
        if config.num_channels != 3:
            raise unsupported("num_channels", config.num_channels, "3")
        [merge], side = read_sizes(whole, "scale_factor"), image_size // patch
        blocks = TowerBlocks(dtype, width, positive("layer_norm_eps", config.layer_norm_eps))

        def layer(name: str) -> list[Step]:
            attention = VisionAttention(blocks, f"{name}.self_attn", heads=heads).steps
            mlp = blocks.plain_mlp(f"{name}.mlp.fc", (width, inner, width), read_activation(config))
            return [
                *blocks.residual(blocks.norm(f"{name}.layer_norm1"), *attention),
                *blocks.residual(blocks.norm(f"{name}.layer_norm2"), *mlp),
            ]

        connector = {"model.connector.modality_projection.proj": whole.text_config.hidden_size}
        super().__init__(
            blocks,
            Patching(patch, merge, most_patches=side**2),
            project=blocks.patch_projection(f"{name}.embeddings.patch_embedding", (3, patch, patch)),
            table=blocks.embedding(f"{name}.embeddings.position_embedding", side**2),
            layers=[layer(f"{name}.encoder.layers.{index}") for index in range(depth)],
            norm=blocks.norm(f"{name}.post_layernorm"),
            merge=[blocks.linear(width * merge**2, connector)],
        )

    def position_vectors(self, table: Tensor, grid: tuple[int, int]) -> Tensor:
        """The cell of the table in which each patch begins. float32 decides that at the edges, as in transformers."""
        side = math.isqrt(len(table))
        edges = torch.arange(1 / side, 1.0, 1 / side)
        rows, columns = (torch.bucketize(torch.arange(n) * (1 / torch.tensor(n)), edges, right=True) for n in grid)
        cells = self.platform.upload((rows[:, None] * side + columns).flatten().numpy())
        return table.index_select(0, cells).unflatten(0, grid)


class TileReader(ImageReader):
    """Every tile is a whole square, so none is padded or masked."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "resample": Image.Resampling.LANCZOS,
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": True,
    }

    def configure(self, settings: Mapping[str, Any]) -> None:
        self._longest, self._tile = (read_count(settings, name, "longest_edge") for name in ("size", "max_image_size"))
        self._splits = settings["do_image_splitting"]
        side, merge = self._tile // self.patching.size, self.patching.merge
        if side % merge or not 0 < side**2 <= self.patching.most_patches or self._longest > _LONGEST_EDGE:
            raise CheckpointError(f"tiles of {self._tile} pixels, from {self._longest}, do not fit the vision tower")
        self._embeddings = (side // merge) ** 2
        require(settings, image_seq_len=self._embeddings)
        self._grid_tokens = cache(self._find_grid_tokens)

    def tokens(self, size: Size) -> list[int]:
        return self._grid_tokens(*self._grid(self._fitted(size)))

    def frames(self, image: Image.Image) -> np.ndarray:
        tile, fitted = (self._tile, self._tile), self._fitted(image.size)
        columns, rows = self._grid(fitted)
        image = resize(resize(image, fitted, self.resample), (columns * self._tile, rows * self._tile), self.resample)
        return cut_frames([image, resize(image, tile, self.resample)] if columns * rows > 1 else [image], tile)

    def _fitted(self, size: Size) -> Size:
        """With its longer side at the set length, and its shorter side even."""
        shorter = _shorter_side(size, self._longest)
        shorter = max(shorter + shorter % 2, 1)
        return (self._longest, shorter) if size[0] >= size[1] else (shorter, self._longest)

    def _grid(self, fitted: Size) -> Size:
        """Columns and rows of tiles."""
        if not self._splits:
            return 1, 1
        most = math.ceil(max(fitted) / self._tile)
        fewest = max(math.ceil(_shorter_side(fitted, most * self._tile) / self._tile), 1)
        return (most, fewest) if fitted[0] >= fitted[1] else (fewest, most)

    def _find_grid_tokens(self, columns: int, rows: int) -> list[int]:
        edge, frame = "<fake_token_around_image>", self.tokenizer.decode([self.placeholder]) * self._embeddings
        lines = ["".join(f"{edge}<row_{y + 1}_col_{x + 1}>{frame}" for x in range(columns)) for y in range(rows)]
        tiles = "\n".join(lines) + "\n\n" if columns * rows > 1 else ""
        return self.tokenizer.encode(f"{tiles}{edge}<global-img>{frame}{edge}", add_special_tokens=False, verbose=False)


def _shorter_side(size: Size, longer: int) -> int:
    """Rounded as transformers does it."""
    ratio = size[0] / size[1]
    return int(longer / ratio if ratio >= 1 else longer * ratio)


class SmolVLM(Llama):
    architectures = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    renames: ClassVar[Mapping[str, str]] = {"model.text_model.": "model."}
    tower: SiglipTower

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        if config.text_config.model_type != "llama":
            raise unsupported("text_config.model_type", config.text_config.model_type, "llama")
        super().__init__(config, dtype)
        self.tower, self._placeholder = SiglipTower(config, dtype), config.image_token_id

    def image_reader(self, files: ModelFiles, tokenizer: Any) -> ImageReader | None:
        if tokenizer is None or processor_settings(files) is None:
            return None
        return TileReader(files, self.tower.patching, self._placeholder, tokenizer)
