"""How much the engine can hold: the user's limits, fitted to the model and the device's memory."""

import logging
from dataclasses import dataclass

from polyport.errors import OptionError, OutOfMemoryError
from polyport.layers.model import Model
from polyport.ops import Linear
from polyport.options import EngineOptions
from polyport.platform import Platform

logger = logging.getLogger(__name__)

SCORED_ROWS_AT_ONCE = 128
"""Prompt rows whose logits exist at the same time."""
_LOGIT_COPIES = 8
"""Log-probabilities make passing copies."""


@dataclass(frozen=True)
class Capacity:
    max_len: int
    sequences: int
    rows: int
    """Tokens in one step."""
    pages: int
    page_size: int


def _size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**28 else f"{count / 2**20:.2f} MiB"


def check_room(model: Model, platform: Platform, options: EngineOptions) -> None:
    """Refuse, before anything is loaded, what cannot work."""
    if options.max_model_len and options.max_model_len > model.max_context:
        raise OptionError(f"max_model_len is {options.max_model_len}, but the model takes at most {model.max_context}")
    weights, cache = sum(weight.nbytes for weight in model.weights()), options.kv_cache_memory_bytes or 0
    if weights + cache > (free := platform.spare_memory(1.0)):
        asked = f" and kv_cache_memory_bytes asks for {_size(cache)}" if cache else ""
        raise OutOfMemoryError(
            f"too little memory: the weights need {_size(weights)}{asked}, but {platform.name} has {_size(free)} free"
        )


def fit_capacity(model: Model, platform: Platform, options: EngineOptions, page_size: int) -> Capacity:
    """Call it with the weights loaded."""
    rows = options.max_num_batched_tokens or platform.max_batched_tokens
    sequences = min(options.max_num_seqs, rows)
    max_len = options.max_model_len or model.max_context
    page_bytes = page_size * sum(cache.bytes_per_token for cache in model.caches())
    if options.kv_cache_memory_bytes:
        budget, remedy = options.kv_cache_memory_bytes, "raise kv_cache_memory_bytes"
    else:
        spare = platform.spare_memory(options.gpu_memory_utilization or platform.memory_utilization)
        budget = max(spare - _working_memory(model, rows, sequences), 0)
        remedy = "free the device, raise gpu_memory_utilization, or lower max_num_batched_tokens and max_num_seqs"
    addressable = platform.largest_pool // (
        page_size * max(cache.kv_heads * cache.head_dim for cache in model.caches())
    )
    pages = min(budget // page_bytes, sequences * -(-max_len // page_size), addressable)
    if pages * page_size < max_len:
        if options.max_model_len or not pages:
            tokens = options.max_model_len or page_size
            raise OutOfMemoryError(
                f"too little memory: a cache for {tokens} tokens needs {_size(-(-tokens // page_size) * page_bytes)}, "
                f"and it has {_size(budget)}. Lower max_model_len, or {remedy}"
            )
        logger.warning(
            "Lowering the context from %d to %d tokens to fit the cache's memory.", max_len, pages * page_size
        )
        max_len = pages * page_size
    return Capacity(max_len, sequences, rows, pages, page_size)


def _working_memory(model: Model, rows: int, sequences: int) -> int:
    """An upper estimate of what a step allocates."""
    linears = [step.op for step in model.steps() if isinstance(step.op, Linear) and not step.op.float32_output]
    widest = max(op.in_features + op.out_features for op in linears)
    logits = _LOGIT_COPIES * max(sequences, min(rows, SCORED_ROWS_AT_ONCE)) * model.vocabulary * 4
    return 3 * rows * widest * model.dtype.itemsize + logits
