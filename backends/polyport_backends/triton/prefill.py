"""Flash attention for any ragged batch, over pages or over dense keys."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Attention, AttentionOp, PagedAttention, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.triton.eight_bits import widen
from polyport_backends.triton.heads import (
    CACHE_FIELDS,
    CACHE_LIMITS,
    Heads,
    Strides,
    cache_arguments,
    cache_offset,
    for_keys,
    load_heads,
    of_values,
    store_heads,
)
from polyport_backends.triton.launch import TritonKernel, await_inputs, let_next_start, settle
from polyport_backends.triton.ragged import find_tile, tile_count
from polyport_backends.triton.softmax import (
    SCORING_FIELDS,
    Scoring,
    absorb,
    absorb_sinks,
    empty_state,
)

_FEW_TILES = tl.constexpr(3)
"""Masking so many costs less than starting another sweep."""


@dataclass(frozen=True)
class Tiling:
    queries: int
    """Counts (token, head) pairs: the heads that share a KV head share a tile, and so its loads."""
    keys: int
    warps: int
    stages: int
    registers: int | None = None

    @property
    def options(self) -> dict[str, int]:
        limit = {"maxnreg": self.registers} if self.registers else {}  # only NVIDIA's compiler knows this one
        return {"num_warps": self.warps, "num_stages": self.stages, **limit}


def flash_tiling(op: AttentionOp, platform: Platform) -> Tiling:
    heads, is_16_bit = Heads.of(op), op.dtype.itemsize == 2 and not getattr(op, "cache_dtype", None)
    if "warp_groups" in platform.features and heads.page_size and heads.tile_dim == 128 and is_16_bit:
        return Tiling(128, 64, 8, 3, 128)  # two fit a processor, so one's softmax runs beside the other's products
    for tiling in (Tiling(128, 64, 8, 5), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3)):
        # Where the page table is read first, two stages make one buffer.
        buffers = (tiling.stages + 1) // 2 if heads.page_size else tiling.stages
        size = (tiling.queries + 2 * buffers * tiling.keys) * heads.tile_dim * op.dtype.itemsize
        if size <= platform.local_memory * 0.8 and op.dtype != torch.float32:  # which uses no matrix unit
            return tiling
    return Tiling(16, 16, 4, 1)


@triton.jit
def sweep(
    state: tl.tuple, q: tl.tensor, query_at: tl.tensor, heads: tl.tensor, K: tl.tensor, V: tl.tensor,
    PAGES: tl.tensor, SLOPES: tl.tensor, start: tl.tensor, stop: tl.tensor, context: tl.tensor,
    STRIDES: tl.constexpr, H: tl.constexpr, S: tl.constexpr, T: tl.constexpr, EDGE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Keys `start` up to `stop`. Away from an edge, every query sees every one of them."""
    for first in range(start, stop, T.keys):
        key_at = tl.multiple_of(first, tl.constexpr(T.keys)) + tl.arange(0, T.keys)
        valid = key_at < context if EDGE else None
        if PAGES is not None:
            page = tl.load(PAGES + tl.minimum(key_at, context - 1) // H.page_size)
            k_at = cache_offset(page, key_at, 0, H)
            v_at = k_at
        else:
            k_at, v_at = key_at.to(tl.int64) * STRIDES.k_row, key_at.to(tl.int64) * STRIDES.v_row
        products = tl.dot(q, tl.trans(widen(load_heads(K + k_at, valid, H), q.dtype)), input_precision="ieee")
        distance = query_at[:, None] - key_at[None, :]
        visible = (key_at[None, :] < context) & (distance <= S.left) & (distance >= -S.right) if EDGE else None
        v = widen(load_heads(V + v_at, valid, H), q.dtype)
        state = absorb(state, products, v, visible, distance, SLOPES, heads, S)
    return state


@triton.jit(
    do_not_specialize=["sequences", "table_width"],
    do_not_specialize_on_alignment=["STARTS", "CONTEXTS", "PAGES", "KEY_ENDS"],
)
def _attend(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, SCALES: tl.tensor, OUT: tl.tensor, STARTS: tl.tensor,
    CONTEXTS: tl.tensor, PAGES: tl.tensor, KEY_ENDS: tl.tensor, SLOPES: tl.tensor, SINKS: tl.tensor,
    sequences: tl.tensor, table_width: tl.tensor,
    STRIDES: tl.constexpr, H: tl.constexpr, S: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    kv_head = tl.program_id(0) % H.kv_heads
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // H.kv_heads  # late queries have the most keys: start there
    sequence, first_row, rows, first_pair = find_tile(STARTS, sequences, tile, T.queries, H.group)
    context = tl.load(CONTEXTS + sequence)
    if (first_pair >= rows * H.group) | (context == 0):
        if tl.program_id(0) == 0:
            await_inputs(EARLY)  # so that this kernel ends after the one before
        return
    if PAGES is not None:
        PAGES += sequence.to(tl.int64) * table_width
        K += kv_head * H.head_stride
        V += kv_head * H.head_stride
    else:
        first_key = tl.load(KEY_ENDS + sequence) - context
        K += first_key * STRIDES.k_row + kv_head * STRIDES.k_head
        V += first_key * STRIDES.v_row + kv_head * STRIDES.v_head

    pairs = first_pair + tl.arange(0, T.queries)
    tokens, heads = pairs // H.group, kv_head * H.group + pairs % H.group
    own_rows = (first_row + tokens).to(tl.int64)
    await_inputs(EARLY)
    q = for_keys(load_heads(Q + own_rows * STRIDES.q_row + heads * STRIDES.q_head, tokens < rows, H), SCALES)
    query_at = context - rows + tokens
    earliest = context - rows + first_pair // H.group
    latest = tl.minimum(context - rows + (first_pair + T.queries - 1) // H.group, context - 1)
    inner_stop = tl.minimum(earliest + S.right + 1, context) // T.keys * T.keys
    inner_stop = tl.where(inner_stop > _FEW_TILES * T.keys, inner_stop, 0)
    inner_start = tl.minimum(tl.cdiv(tl.maximum(latest - S.left, 0), T.keys) * T.keys, inner_stop)

    state = empty_state(T.queries, H)
    if S.windowed:
        start = tl.maximum(earliest - S.left, 0) // T.keys * T.keys
        state = sweep(
            state, q, query_at, heads, K, V, PAGES, SLOPES, start, inner_start, context, STRIDES, H, S, T, True
        )
    state = sweep(
        state, q, query_at, heads, K, V, PAGES, SLOPES, inner_start, inner_stop, context, STRIDES, H, S, T, False
    )
    stop = tl.minimum(latest + S.right + 1, context)
    peak, total, sums = sweep(
        state, q, query_at, heads, K, V, PAGES, SLOPES, inner_stop, stop, context, STRIDES, H, S, T, True
    )
    peak, total, sums = absorb_sinks(peak, total, sums, SINKS, heads)
    store_heads(OUT + (own_rows * H.heads + heads) * H.dim, of_values(sums, total, SCALES), tokens < rows, H)


class _FlashAttention(TritonKernel):
    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        [op] = ops
        self.heads, self.scoring, self.slopes = Heads.of(op), Scoring.of(op), op.slopes(platform.device)
        self.tiling = flash_tiling(op, platform)

    def plan(self, batch: Batch) -> Any:
        settle(batch.context_lens)
        return batch

    def _launch(
        self,
        batch: Batch,
        steps: Steps,
        tensors: Tensors,
        pools: tuple[Tensor | None, ...],
        pages: Tensor | None,
        key_ends: Tensor | None,
    ) -> Tensors:
        q, heads, tiling = tensors[0], self.heads, self.tiling
        out = q.new_empty((q.shape[0], heads.heads * heads.dim))
        tiles = tile_count(q.shape[0] * heads.group, batch.sequences, tiling.queries)
        _attend[(tiles * heads.kv_heads,)](
            q, *pools, out, batch.query_starts, batch.context_lens, pages, key_ends, self.slopes,
            steps[0].tensor("sinks"), batch.sequences, batch.page_table.stride(0),
            Strides.of(*tensors), heads, self.scoring, tiling,
            **tiling.options, **self.launch,
        )  # fmt: skip
        return (out,)


class PromptAttention(_FlashAttention):
    claims = (Claim(PagedAttention, *SCORING_FIELDS, *CACHE_FIELDS),)
    limits = CACHE_LIMITS

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        return self._launch(plan, steps, tensors, cache_arguments(steps[0].cache, self.platform), plan.page_table, None)


class DenseAttention(_FlashAttention):
    claims = (Claim(Attention, *SCORING_FIELDS),)

    def plan(self, batch: Batch) -> tuple[Batch, Tensor]:
        key_ends = batch.context_lens.cumsum(0)
        return super().plan(batch), key_ends

    def run(self, plan: tuple[Batch, Tensor], steps: Steps, *tensors: Tensor) -> Tensors:
        return self._launch(plan[0], steps, tensors, (*tensors[1:], None), None, plan[1])
