"""Reading the parts of a transformers config that model families share. What we cannot honour is refused."""

import math
from typing import Any

from polyport.errors import CheckpointError
from polyport.fields import number
from polyport.ops.dense import Activation
from polyport.ops.rope import LinearScaling, Llama3Scaling, YarnScaling

_POSITIVE = number(0, 1e30, above_low=True)
_ROPE_NUMBERS = (
    "rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor",
    "attention_factor", "beta_fast", "beta_slow",
)  # fmt: skip
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def unsupported(field: str, value: object, supported: str = "") -> CheckpointError:
    hint = f": choose from {supported}" if supported else ""
    return CheckpointError(f"config.json has {field}={value!r:.200}, which is not supported{hint}")


def read_sizes(config: Any, *names: str) -> list[int]:
    for name in names:
        if not isinstance(getattr(config, name), int) or getattr(config, name) < 1:
            raise CheckpointError(f"{name} in config.json must be a positive integer, not {getattr(config, name)!r}")
    return [getattr(config, name) for name in names]


def positive(name: str, value: Any) -> float:
    if not _POSITIVE.accepts(value):
        raise CheckpointError(f"{name} in config.json must be a positive number, not {value!r}")
    return float(value)


def read_activation(config: Any) -> Activation:
    if config.hidden_act not in _ACTIVATIONS:
        raise unsupported("hidden_act", config.hidden_act, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[config.hidden_act]


def read_rope(config: Any, partial: bool = False) -> dict[str, Any]:
    """The fields of a `Rope` spec, for one-axis positions. Only some families rotate a `partial` head."""
    width, heads, kv_heads = read_sizes(config, "hidden_size", "num_attention_heads", "num_key_value_heads")
    head_dim = getattr(config, "head_dim", None) or width // heads
    parameters = config.rope_parameters
    share = positive("partial_rotary_factor", parameters.get("partial_rotary_factor", 1))
    if share != 1 and not partial:  # transformers ignores it for these families, and vLLM does not
        raise unsupported("partial_rotary_factor", share)
    for name in _ROPE_NUMBERS:
        if parameters.get(name) is not None:
            positive(name, parameters[name])
    scaling = _read_scaling(parameters, config.max_position_embeddings)
    return {
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "rotary_dim": None if share == 1 else int(head_dim * share),
        "theta": float(parameters["rope_theta"]),
        "scaling": scaling,
        "max_positions": _read_max_context(config, scaling),
    }


def _read_scaling(parameters: dict[str, Any], max_positions: int) -> LinearScaling | None:
    match parameters["rope_type"]:
        case "default":
            return None
        case "linear":
            return LinearScaling(factor=float(parameters["factor"]))
        case "llama3":
            return Llama3Scaling(
                original_context=parameters["original_max_position_embeddings"],
                **{name: float(parameters[name]) for name in ("factor", "low_freq_factor", "high_freq_factor")},
            )
        case "yarn":
            original = parameters["original_max_position_embeddings"]
            factor = parameters["factor"] or max_positions / original
            return YarnScaling(
                factor=factor,
                amplitude=parameters.get("attention_factor") or _yarn_amplitude(parameters, factor),
                original_context=original,
                beta_fast=parameters.get("beta_fast") or 32,
                beta_slow=parameters.get("beta_slow") or 1,
                truncate=parameters.get("truncate", True),
            )
    raise unsupported("rope_type", parameters["rope_type"], "default, linear, llama3, yarn")


def _yarn_amplitude(parameters: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return (1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"])
    return 1 + growth


def _read_max_context(config: Any, scaling: LinearScaling | None) -> int:
    """YaRN is switched on by adding it to a config, whose `max_position_embeddings` stays as it was."""
    stretched = int(scaling.original_context * scaling.factor) if isinstance(scaling, YarnScaling) else 0
    return max(*read_sizes(config, "max_position_embeddings"), stretched)


def read_layer_window(config: Any, layer: int) -> int | None:
    """The window of a family that lists its `layer_types`."""
    kind = config.layer_types[layer]
    if kind not in ("full_attention", "sliding_attention"):
        raise unsupported("layer_types", kind, "full_attention, sliding_attention")
    return read_sizes(config, "sliding_window")[0] if kind == "sliding_attention" else None


def read_experts(config: Any, layer: int) -> dict[str, Any] | None:
    """The arguments of `Blocks.experts` in Qwen's families, or None for a layer with a plain MLP."""
    [every] = read_sizes(config, "decoder_sparse_step") if hasattr(config, "decoder_sparse_step") else [1]
    if (
        not getattr(config, "num_experts", 0)
        or (layer + 1) % every
        or layer in (getattr(config, "mlp_only_layers", None) or ())
    ):
        return None
    sizes = read_sizes(config, "num_experts", "num_experts_per_tok", "moe_intermediate_size")
    return dict(zip(("experts", "top_k", "inner"), sizes, strict=True), activation=read_activation(config))
