"""From `config.json` to a model without weights."""

from typing import Any

import torch
from transformers import AutoConfig

from polyport.checkpoint.files import ModelFiles, reporting
from polyport.errors import CheckpointError
from polyport.layers.config import unsupported
from polyport.layers.model import Model
from polyport.platform import Platform
from polyport.registry.plugins import MODELS

# Each changes the result when it has any other value than these.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "quantization": (None,),
    "dual_chunk_attention_config": (None,),
    "per_layer_config": (None, {}),
    "is_causal": (None, True),
}


def read_config(files: ModelFiles) -> tuple[type[Model], Any]:
    """The model's class, and its transformers config with old and new spellings made alike."""
    data = files.read_json("config.json")
    model_type, architectures = data.get("model_type"), data.get("architectures") or []
    if model_type not in MODELS.names():
        raise CheckpointError(
            f"unknown architecture {architectures or ''} with model_type {model_type!r}: "
            f"the supported model types are {', '.join(MODELS.names())}"
        )
    kind: type[Model] = MODELS.load(model_type)
    if architectures and not (isinstance(architectures, list) and any(map(architectures.count, kind.architectures))):
        raise unsupported("architectures", architectures, ", ".join(kind.architectures))
    for field, neutral in _NEUTRAL_VALUES.items():
        for part in (data, data.get("text_config"), data.get("vision_config")):
            if isinstance(part, dict) and part.get(field) not in neutral:
                raise unsupported(field, part[field])
    with reporting(f"config.json of {files.name} is not valid"):
        return kind, AutoConfig.for_model(**data | {"model_type": kind.config_type or model_type})


def choose_dtype(name: str, config: Any, platform: Platform) -> torch.dtype:
    if name == "auto":
        stored = config.dtype or config.get_text_config().dtype or torch.float32
        return stored if stored in platform.dtypes else platform.dtypes[0]
    return platform.dtype_named(name)
