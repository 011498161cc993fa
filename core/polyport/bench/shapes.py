"""The shapes of well-known models, to run with random weights where their checkpoints are not at hand."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

_FIELDS = (
    "model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings", "max_position_embeddings",
)  # fmt: skip


def _shape(*values: Any, **others: Any) -> dict[str, Any]:
    """What is not given here is the default of the family's config class."""
    return dict(zip(_FIELDS, values, strict=True), dtype="bfloat16", **others)


SHAPES = {
    "0.6B": _shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, True, 40960),
    "1B": _shape("llama", 2048, 8192, 16, 32, 8, 64, 128256, True, 131072),
    "8B": _shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, False, 131072),
    "8B-SwiftKV": _shape("llama_swiftkv", 4096, 14336, 32, 32, 8, 128, 128256, False, 131072, num_key_value_layers=16),
    "0.8B": _shape("qwen3_5_text", 1024, 3584, 24, 8, 2, 256, 248320, True, 262144, linear_num_value_heads=16),
    "9B": _shape("qwen3_5_text", 4096, 12288, 32, 16, 4, 256, 248320, False, 262144),
    "35B-A3B": _shape("qwen3_5_moe_text", 2048, 512, 40, 16, 2, 256, 248320, False, 262144),
}


@contextmanager
def resolve_shape(model: str, options: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A model and its options. A shape's name becomes a passing folder, with dummy weights."""
    if model not in SHAPES:
        yield model, options
        return
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[model]))
        yield folder, options | {"load_format": "dummy"}
