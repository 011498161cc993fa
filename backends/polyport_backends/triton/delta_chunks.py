"""The delta rule for prompts, a chunk of rows at a time on the matrix units.

With c the running sum of g within a chunk and D[i, j] = exp(c[i] - c[j]) for i >= j, a chunk does:

    U = inverse(I + strictly_lower(beta K K' * D)) beta (V - exp(c) K S)
    O = exp(c) Q S + (Q K' * D) U
    S = exp(c[last]) S + (exp(c[last] - c) K)' U

The two square matrices do not depend on S, so one kernel makes them for all chunks at once. A second walks the chunks
with S in its registers, and no state between chunks ever reaches memory.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Limits, Ops, Steps
from polyport.state import MOST_SNAPSHOTS
from polyport_backends.triton.delta_steps import DELTA_RULE, L2_EPS, log_decay, state_tile
from polyport_backends.triton.launch import TritonKernel, await_inputs, ceil_div, let_next_start, power_of_two
from polyport_backends.triton.ragged import find_tile, first_tile, tile_count

_PARTS = tl.constexpr(MOST_SNAPSHOTS + 1)
"""Each sequence is cut where its state is kept, into this many parts, of which some are empty."""


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    values: int
    warps: int
    stages: int


@triton.jit(do_not_specialize_on_alignment=["STARTS", "TARGETS"])
def _cut(STARTS: tl.tensor, TARGETS: tl.tensor, CUTS: tl.tensor) -> None:
    sequence = tl.program_id(0)
    cut, stop = tl.load(STARTS + sequence), tl.load(STARTS + sequence + 1)
    for part in range(_PARTS):
        tl.store(CUTS + sequence * _PARTS + part, cut)
        following = stop
        for first in range(cut, stop, 2048):
            rows = first + tl.arange(0, 2048)
            following = tl.minimum(
                following, tl.min(tl.where(tl.load(TARGETS + rows, rows < stop, -1) >= 0, rows + 1, stop))
            )
        cut = following
    tl.store(CUTS + sequence * _PARTS + _PARTS, stop)


@triton.jit
def _load_rows(STARTS: tl.tensor, real: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(STARTS[:, None] + columns[None, :], real[:, None] & (columns < WIDTH)[None, :], 0.0)


@triton.jit
def _invert(lower: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Of I + a strictly lower matrix, by doubling the diagonal blocks that are inverted. A series would overflow."""
    index = tl.arange(0, lower.shape[0])
    apart = index[:, None] ^ index[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(KIND)
    for level in tl.static_range(1, 6):
        if 1 << level < lower.shape[0]:
            corners = tl.where(apart >> level == 1, -lower, 0.0).to(KIND)
            partial = tl.dot(inverse, corners, input_precision="ieee").to(KIND)
            inverse += tl.dot(partial, inverse, input_precision="ieee").to(KIND)
    return inverse


@triton.jit(do_not_specialize=["parts"])
def _prepare(
    BA: tl.tensor, QKV: tl.tensor, A_LOG: tl.tensor, DT_BIAS: tl.tensor, CUTS: tl.tensor, parts: tl.tensor,
    SQUARES: tl.tensor, FACTORS: tl.tensor,
    BA_ROW: tl.constexpr, QKV_ROW: tl.constexpr, OP: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """q and k stay as they are stored: their norms go into the factors of each row."""
    let_next_start(EARLY)
    chunk, key_head = tl.program_id(0) // OP.key_heads, tl.program_id(0) % OP.key_heads
    await_inputs(EARLY)
    _, first_row, count, first = find_tile(CUTS, parts, chunk, T.rows)
    if first >= count:
        return
    index, keys = tl.arange(0, T.rows), tl.arange(0, T.keys)
    rows, real = (first_row + first + index).to(tl.int64), first + index < count
    q = _load_rows(QKV + rows * QKV_ROW + key_head * OP.key_dim, real, keys, OP.key_dim)
    k = _load_rows(QKV + rows * QKV_ROW + (OP.key_heads + key_head) * OP.key_dim, real, keys, OP.key_dim)
    q_scale = tl.rsqrt((tl.sum(q.to(tl.float32) * q.to(tl.float32), 1) + L2_EPS) * OP.key_dim)
    k_scale = tl.rsqrt(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1) + L2_EPS)
    kind: tl.constexpr = tl.float32 if q.dtype == tl.float32 else tl.float16  # whose range is ample here
    qk = (tl.dot(q, tl.trans(k), input_precision="ieee") * q_scale[:, None] * k_scale[None, :]).to(kind)
    kk = (tl.dot(k, tl.trans(k), input_precision="ieee") * k_scale[:, None] * k_scale[None, :]).to(kind)
    group: tl.constexpr = OP.value_heads // OP.key_heads
    for member in range(group):
        head = key_head * group + member
        beta = tl.where(real, tl.sigmoid(tl.load(BA + rows * BA_ROW + head, real, 0.0).to(tl.float32)), 0.0)
        a = tl.load(BA + rows * BA_ROW + OP.value_heads + head, real, 0.0)
        g = tl.where(real, log_decay(a, tl.exp(tl.load(A_LOG + head)), tl.load(DT_BIAS + head)), 0.0)
        sums, total = tl.cumsum(g, 0), tl.sum(g)
        behind = index[:, None] - index[None, :]
        decays = tl.exp(tl.where(behind >= 0, sums[:, None] - sums[None, :], -float("inf")))
        own = chunk.to(tl.int64) * OP.value_heads + head
        square = SQUARES + own * (2 * T.rows * T.rows) + index[:, None] * T.rows + index[None, :]
        tl.store(square + T.rows * T.rows, qk * decays)
        tl.store(square, _invert(tl.where(behind > 0, kk * decays * beta[:, None], 0.0), kind) * beta[None, :])
        factors = FACTORS + own * (4 * T.rows) + index
        tl.store(factors, tl.exp(sums) * k_scale)
        tl.store(factors + T.rows, tl.exp(sums) * q_scale)
        tl.store(factors + 2 * T.rows, tl.exp(tl.minimum(total - sums, 0.0)) * k_scale)
        tl.store(FACTORS + (own * 4 + 3) * T.rows, tl.exp(total))


@triton.jit
def _load_factors(FACTORS: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The walk asks for them a chunk ahead, since Triton pipelines only the larger loads."""
    rows = FACTORS + tl.arange(0, T.rows)[:, None]
    return tl.load(rows), tl.load(rows + T.rows), tl.load(rows + 2 * T.rows), tl.load(FACTORS + 3 * T.rows)


@triton.jit(do_not_specialize_on_alignment=["CONTEXTS", "SOURCES", "TARGETS"])
def _walk(
    QKV: tl.tensor, SQUARES: tl.tensor, FACTORS: tl.tensor, STATE: tl.tensor, OUT: tl.tensor,
    CUTS: tl.tensor, CONTEXTS: tl.tensor, SOURCES: tl.tensor, TARGETS: tl.tensor,
    QKV_ROW: tl.constexpr, OP: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    tiles: tl.constexpr = (OP.value_dim + T.values - 1) // T.values
    sequence, head = tl.program_id(0) // tiles // OP.value_heads, tl.program_id(0) // tiles % OP.value_heads
    await_inputs(EARLY)
    if tl.load(CONTEXTS + sequence) == 0:
        return
    index, keys = tl.arange(0, T.rows), tl.arange(0, T.keys)
    values = tl.program_id(0) % tiles * T.values + tl.arange(0, T.values)
    places, inside = state_tile(STATE, tl.load(SOURCES + sequence), head, keys, values, OP)
    state = tl.load(places, inside, 0.0).to(tl.float32)
    q_at = head // (OP.value_heads // OP.key_heads) * OP.key_dim
    k_at, v_at = OP.key_heads * OP.key_dim + q_at, 2 * OP.key_heads * OP.key_dim + head * OP.value_dim
    kind: tl.constexpr = QKV.dtype.element_ty
    for part in range(sequence * _PARTS, (sequence + 1) * _PARTS):
        start, stop = tl.load(CUTS + part), tl.load(CUTS + part + 1)
        first = first_tile(start, part, T.rows).to(tl.int64) * OP.value_heads + head
        upcoming = _load_factors(FACTORS + first * (4 * T.rows), T)
        for chunk in range(tl.cdiv(stop - start, T.rows)):
            rows = (start + chunk * T.rows + index).to(tl.int64)
            real, ROWS = rows < stop, QKV + rows * QKV_ROW
            own = first + chunk * OP.value_heads
            square = SQUARES + own * (2 * T.rows * T.rows) + index[:, None] * T.rows + index[None, :]
            k_factors, q_factors, fading, decay = upcoming
            upcoming = _load_factors(FACTORS + (own + OP.value_heads) * (4 * T.rows), T)
            q, k = _load_rows(ROWS + q_at, real, keys, OP.key_dim), _load_rows(ROWS + k_at, real, keys, OP.key_dim)
            v, rounded = _load_rows(ROWS + v_at, real, values, OP.value_dim), state.to(kind)
            errors = v - k_factors * tl.dot(k, rounded, input_precision="ieee")
            out = q_factors * tl.dot(q, rounded, input_precision="ieee")
            changes = tl.dot(tl.load(square), errors.to(kind), input_precision="ieee")
            state *= decay
            state = tl.dot(tl.trans(k), (changes * fading).to(kind), state, input_precision="ieee")
            out = tl.dot(tl.load(square + T.rows * T.rows), changes.to(kind), out, input_precision="ieee")
            at = (rows[:, None] * OP.value_heads + head) * OP.value_dim + values[None, :]
            tl.store(OUT + at, out, real[:, None] & (values < OP.value_dim)[None, :])
        places, inside = state_tile(STATE, tl.load(TARGETS + stop - 1, stop > start, -1), head, keys, values, OP)
        tl.store(places, state, inside)


class DeltaChunks(TritonKernel):
    claims = (DELTA_RULE,)
    kinds = RowKind.PROMPT
    limits: ClassVar[Limits] = {"key_dim": range(257)}

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        [op] = ops
        keys = power_of_two(op.key_dim, 16)
        if op.dtype == torch.float32:  # exact float32 products use no matrix unit, and many registers
            self.tiling = Tiling(16, keys, 16, warps=4, stages=1)
        else:
            values = 32 if op.value_heads * op.value_dim >= 24 * platform.parallelism else 16
            stage_bytes = 64 * (2 * keys + 2 * 64 + values) * op.dtype.itemsize
            self.tiling = Tiling(64, keys, values, 4, stages=max(platform.local_memory // stage_bytes - 1, 1))

    def plan(self, batch: Batch) -> tuple[Batch, Tensor]:
        cuts = batch.query_starts.new_empty(batch.sequences * _PARTS.value + 1)
        _cut[(batch.sequences,)](batch.query_starts, batch.states.targets, cuts)
        return batch, cuts

    def run(self, plan: tuple[Batch, Tensor], steps: Steps, *tensors: Tensor) -> Tensors:
        (batch, cuts), [op], [step], (ba, qkv), tiling = plan, self.ops, steps, tensors, self.tiling
        parts = batch.sequences * _PARTS.value
        chunks = tile_count(batch.rows, parts, tiling.rows)
        squares = qkv.new_empty((chunks, op.value_heads, 2, tiling.rows, tiling.rows))
        factors = qkv.new_empty((chunks + 1, op.value_heads, 4, tiling.rows), dtype=torch.float32)
        out = qkv.new_empty((batch.rows, op.value_heads * op.value_dim))
        _prepare[(chunks * op.key_heads,)](
            ba, qkv, step.tensor("A_log"), step.tensor("dt_bias"), cuts, parts, squares, factors,
            ba.stride(0), qkv.stride(0), op, tiling, num_stages=1, **self.launch,
        )  # fmt: skip
        programs = op.value_heads * ceil_div(op.value_dim, tiling.values)
        # With fewer stages, two programs fit on a processor. In a recording, most of the sequences are padding.
        crowded = not batch.recording and batch.sequences * programs > self.platform.parallelism
        _walk[(batch.sequences * programs,)](
            qkv, squares, factors, step.state.data, out, cuts, batch.context_lens, batch.states.sources,
            batch.states.targets, qkv.stride(0), op, tiling,
            num_warps=tiling.warps, num_stages=min(tiling.stages, 2 if crowded else 3), **self.launch,
        )  # fmt: skip
        return (out,)
