"""Which of a model's weights and caches are kept in 8 bits."""

from dataclasses import replace

from polyport.layers.model import Model
from polyport.ops import CacheOp, Embedding, Linear, MatrixOp, Step
from polyport.options import EngineOptions
from polyport.platform import Platform
from polyport.quantization import SCHEMES


def lower_precision(model: Model, options: EngineOptions, platform: Platform) -> None:
    """Change the specs, before they are bound."""
    steps = list(dict.fromkeys(model.steps()))
    if options.quantization:
        head = {weight for step in model.head.steps for weight in step.weights.values()}
        for step in steps:
            if isinstance(step.op, MatrixOp) and (not head.isdisjoint(step.weights.values()) or _gains(step)):
                step.op = replace(step.op, quantization=SCHEMES[options.quantization])
                for weight in step.weights.values():
                    weight.quantization = step.op.quantization if len(weight.shape) > 1 else None
    if options.kv_cache_dtype != "auto":
        for step in (step for step in steps if isinstance(step.op, CacheOp)):
            step.op = replace(step.op, cache_dtype=platform.fp8_cache_dtype)
            for cache in (step.cache, *step.cache.layers):
                cache.stored_dtype = platform.fp8_cache_dtype


def _gains(step: Step) -> bool:
    """A step reads little of an embedding. Routers and vision towers are small, and sensitive."""
    op = step.op
    return not (isinstance(op, Embedding) or op.role == "vision" or (isinstance(op, Linear) and op.float32_output))
