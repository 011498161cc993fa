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
SHAPES = {
    "0.6B": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, True, 40960),
    "1B": ("llama", 2048, 8192, 16, 32, 8, 64, 128256, True, 131072),
    "8B": ("llama", 4096, 14336, 32, 32, 8, 128, 128256, False, 131072),
}


@contextmanager
def resolve_shape(model: str, options: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A model and its options. A shape's name becomes a passing folder, with dummy weights."""
    if model not in SHAPES:
        yield model, options
        return
    with TemporaryDirectory() as folder:
        config = dict(zip(_FIELDS, SHAPES[model], strict=True), dtype="bfloat16")
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder, options | {"load_format": "dummy"}
