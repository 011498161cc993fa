"""How much the engine can hold: the user's limits, fitted to the model and the device's memory."""

import logging
import math
from dataclasses import dataclass

from polyport.batch import MOST_VERIFY_ROWS
from polyport.errors import OptionError, OutOfMemoryError
from polyport.layers.model import Model
from polyport.ops import Experts, Linear
from polyport.options import EngineOptions
from polyport.platform import Platform

logger = logging.getLogger(__name__)

SCORED_ROWS_AT_ONCE = 128
"""Prompt rows whose logits exist at the same time."""
KEPT_IMAGE_ROWS = 32768
"""Embeddings of images that exist at the same time."""
_LOGIT_COPIES = 8
"""Log-probabilities make passing copies."""
_LEAST_SNAPSHOTS = 16
_STATE_SHARE = 0.4
"""The most of the spare memory that recurrent states take."""


@dataclass(frozen=True)
class Capacity:
    max_len: int
    sequences: int
    rows: int
    """Tokens in one step."""
    pages: int
    page_size: int
    states: int = 0
    """Slots of recurrent state."""
    drafts: int = 0
    """The most of one sequence in a step."""
    verify_rows: int = 0
    """Drafts are cut short so that a step's decoding rows stay within this."""
    drafts_in_cache: bool = False
    """A draft head shares the pages."""
    adapters: int = 0
    """Slots for them."""
    replayed_adapter_rows: int = 2**31
    """Beyond this, Ulysses gives each rank its own rows' adapters, which no recording can follow."""
    stages: int = 1


def _size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**28 else f"{count / 2**20:.2f} MiB"


def check_room(model: Model, platform: Platform, options: EngineOptions, adapter_bytes: int) -> None:
    """Refuse, before anything is loaded, what cannot work."""
    if options.max_model_len and options.max_model_len > model.max_context:
        raise OptionError(f"max_model_len is {options.max_model_len}, but the model takes at most {model.max_context}")
    weights, cache = sum(weight.nbytes for weight in model.weights()), options.kv_cache_memory_bytes or 0
    if weights + cache + adapter_bytes > (free := platform.spare_memory(1.0)):
        asked = f" and kv_cache_memory_bytes asks for {_size(cache)}" if cache else ""
        asked += f" and max_loras with max_lora_rank for {_size(adapter_bytes)}" if adapter_bytes else ""
        raise OutOfMemoryError(
            f"too little memory: the weights need {_size(weights)}{asked}, but {platform.name} has {_size(free)} free"
        )


def fit_capacity(model: Model, platform: Platform, options: EngineOptions, page_size: int, reserved: int) -> Capacity:
    """Call it with the weights loaded. `reserved` is memory that something else may take later."""
    rows = options.max_num_batched_tokens or platform.max_batched_tokens
    sequences = min(options.max_num_seqs, rows)
    max_len = options.max_model_len or model.max_context
    drafts = options.speculation.num_speculative_tokens if options.speculation else 0
    # Past the largest replayed size, a row is no longer nearly free, so a draft seldom pays.
    verify_rows = min(sequences * (1 + drafts), max(MOST_VERIFY_ROWS, *platform.replay_sizes, 0), rows) if drafts else 0
    spare = platform.spare_memory(options.gpu_memory_utilization or platform.memory_utilization)
    reserved += _working_memory(model, rows, max(sequences, verify_rows))
    budget = max(spare - reserved, 0)
    remedy = "free the device, raise gpu_memory_utilization, or lower max_num_batched_tokens and max_num_seqs"

    states = 0
    if slot_bytes := sum(math.prod(op.state_shape) * op.stored_dtype.itemsize for op in model.states().values()):
        running, room = max(sequences, verify_rows), budget
        # At least one more: a sequence that starts from a snapshot holds two for a step.
        wanted = running + (max(sequences, _LEAST_SNAPSHOTS) if options.enable_prefix_caching else 1)
        if options.kv_cache_memory_bytes:  # which gpu_memory_utilization does not limit
            room = min(room, platform.spare_memory(1.0) - reserved - options.kv_cache_memory_bytes)
        states = min(wanted, int(room * _STATE_SHARE // slot_bytes))
        if states < 2:
            states = 2
            if budget < states * slot_bytes:
                raise OutOfMemoryError(f"too little memory: recurrent state needs {_size(2 * slot_bytes)}: {remedy}")
        if (fewer := max(sequences * states // wanted, 1)) < sequences:
            logger.warning("Lowering max_num_seqs from %d to %d to fit the recurrent states' memory.", sequences, fewer)
        sequences, verify_rows = fewer, min(verify_rows, max(running * states // wanted, 2))
        budget -= states * slot_bytes
    if options.kv_cache_memory_bytes:
        budget, remedy = options.kv_cache_memory_bytes, "raise kv_cache_memory_bytes"

    page_bytes = max(page_size * sum(cache.bytes_per_token for cache in model.caches()), 1)
    widest = max((cache.kv_heads * cache.head_dim for cache in model.caches()), default=1)
    addressable = platform.largest_pool // (page_size * widest)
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
    return Capacity(
        max_len, sequences, rows, pages, page_size, states, drafts, verify_rows, options.uses_draft_heads,
        adapters=options.max_loras * options.enable_lora,
        replayed_adapter_rows=options.shift_threshold if options.ulysses_sequence_parallel_size > 1 else rows,
        stages=options.pipeline_parallel_size,
    )  # fmt: skip


def _working_memory(model: Model, rows: int, sequences: int) -> int:
    """An upper estimate of what a step allocates."""
    ops = {step.op for step in model.steps()}
    widths = [op.in_features + op.out_features for op in ops if isinstance(op, Linear) and not op.float32_output]
    widths += [op.top_k * (op.width + op.inner) for op in ops if isinstance(op, Experts)]
    tower = model.tower
    images = tower.working_memory + (KEPT_IMAGE_ROWS + 2 * rows) * tower.width * model.dtype.itemsize if tower else 0
    logits = _LOGIT_COPIES * max(sequences, min(rows, SCORED_ROWS_AT_ONCE)) * model.vocabulary * 4
    return 3 * rows * max(widths) * model.dtype.itemsize + logits + images
