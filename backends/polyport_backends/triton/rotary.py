"""Head norm, rope and the cache write in one pass, in place."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import CacheWrite, HeadNorm, Rope, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.triton.eight_bits import narrow
from polyport_backends.triton.heads import (
    CACHE_FIELDS,
    CACHE_LIMITS,
    Heads,
    Strides,
    cache_arguments,
    cache_offset,
    load_heads,
    store_heads,
)
from polyport_backends.triton.launch import TritonKernel, await_inputs, let_next_start, power_of_two, weight_of

_ROPE_FIELDS = ("rotary_dim", "interleaved", "scaling", "sections", "interleaved_sections", "restarts", "only")
PREPARATION = (
    Claim(HeadNorm, "offset", optional=True),
    Claim(Rope, *_ROPE_FIELDS, optional=True),
    Claim(CacheWrite, *CACHE_FIELDS, optional=True),
)


@dataclass(frozen=True)
class Rotation:
    eps: float | None
    """None without a norm."""
    offset: float
    rotary_dim: int
    shift: int
    """From the first channel of a pair to the second."""
    only: str | None


NO_ROTATION = Rotation(None, 0.0, 0, 1, None)


@triton.jit(do_not_specialize=["axis_stride"], do_not_specialize_on_alignment=["POSITIONS"])
def _tabulate(
    POSITIONS: tl.tensor, axis_stride: tl.tensor, AXES: tl.tensor, FREQUENCIES: tl.tensor, ANGLES: tl.tensor,
    AMPLITUDE: tl.constexpr, R: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's cos and signed sin for every channel: 1 and 0 where rope does not reach."""
    row, channels = tl.program_id(0), tl.arange(0, DIM)
    turns = channels < R.rotary_dim
    pair = channels // (2 * R.shift) * R.shift + channels % R.shift
    position = tl.load(POSITIONS + tl.load(AXES + pair, turns, 0) * axis_stride + row)
    angle = position.to(tl.float32) * tl.load(FREQUENCIES + pair, turns, 0.0)
    sign = tl.where(channels // R.shift % 2 == 0, -AMPLITUDE, AMPLITUDE)
    tl.store(ANGLES + row * 2 * DIM + channels, tl.where(turns, tl.cos(angle) * AMPLITUDE, 1.0))
    tl.store(ANGLES + row * 2 * DIM + DIM + channels, tl.sin(angle) * sign)


@triton.jit
def _load_partners(starts: tl.tensor, valid: tl.tensor, H: tl.constexpr, R: tl.constexpr) -> tl.tuple:
    """Their sum is each channel's partner. Two shifted loads stay vectorised, which a gather would not."""
    channels = tl.arange(0, H.tile_dim)[None, :]
    turns = valid[:, None] & (channels < R.rotary_dim)
    first = channels < R.shift if R.shift > 1 else channels % 2 < 1
    second = channels >= R.shift if R.shift > 1 else channels % 2 > 0
    ahead = tl.load(starts[:, None] + R.shift + channels, turns & first, 0.0)
    return ahead, tl.load(starts[:, None] - R.shift + channels, turns & second, 0.0)


@triton.jit
def head_factors(GAIN: tl.tensor, ANGLES: tl.tensor, rows: tl.tensor, H: tl.constexpr, R: tl.constexpr) -> tl.tuple:
    """What multiplies a channel and its partner: the norm's gain times cos and sin.

    With one of `rows` for each head, no thread needs what another has loaded.
    """
    at = rows[:, None] * 2 * H.tile_dim + tl.arange(0, H.tile_dim)[None, :]
    own = tl.full(at.shape, 1.0, tl.float32)
    partner = own
    if ANGLES is not None:
        own, partner = tl.load(ANGLES + at), tl.load(ANGLES + at + H.tile_dim)
    if GAIN is not None:
        gains, always = GAIN + 0 * rows, rows >= 0
        own *= load_heads(gains, None, H).to(tl.float32) + R.offset
        if ANGLES is not None:
            ahead, behind = _load_partners(gains, always, H, R)
            partner *= (ahead + behind).to(tl.float32) + R.offset
    return own, partner


@triton.jit
def load_pairs(starts: tl.tensor, valid: tl.tensor, H: tl.constexpr, R: tl.constexpr) -> tl.tuple:
    x = load_heads(starts, valid, H)
    return x, _load_partners(starts, valid, H, R) if R.rotary_dim else (x, x)


@triton.jit
def rotate(pairs: tl.tuple, factors: tl.tuple, H: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    x = pairs[0].to(tl.float32)
    y = x * factors[0]
    if R.rotary_dim:
        y += (pairs[1][0] + pairs[1][1]).to(tl.float32) * factors[1]
    if R.eps is not None:
        y *= tl.rsqrt(tl.sum(x * x, 1) / H.dim + R.eps)[:, None]
    return y.to(pairs[0].dtype)


@triton.jit
def _rotate_in_place(
    starts: tl.tensor, valid: tl.tensor, factors: tl.tuple, H: tl.constexpr, R: tl.constexpr
) -> tl.tensor:
    y = rotate(load_pairs(starts, valid, H, R), factors, H, R)
    tl.debug_barrier()  # a channel's partner belongs to another thread
    store_heads(starts, y, valid, H)
    return y


@triton.jit(do_not_specialize=["layer_slots"], do_not_specialize_on_alignment=["SLOTS"])
def _prepare(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, STRIDES: tl.constexpr, Q_GAIN: tl.tensor, K_GAIN: tl.tensor,
    ANGLES: tl.tensor, SLOTS: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor,
    layer_slots: tl.tensor, H: tl.constexpr, R: tl.constexpr, TILES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One row of one layer."""
    let_next_start(EARLY)
    row, layer = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    Q, K, V = (
        Q + layer * H.heads * STRIDES.q_head,
        K + layer * H.kv_heads * STRIDES.k_head,
        V + layer * H.kv_heads * STRIDES.v_head,
    )
    rows = row + tl.arange(0, 1)
    await_inputs(EARLY)
    q_factors, k_factors = head_factors(Q_GAIN, ANGLES, rows, H, R), head_factors(K_GAIN, ANGLES, rows, H, R)
    for first in tl.static_range(0, tl.constexpr(0 if R.only == "k" else H.heads), tl.constexpr(TILES[0])):
        heads = first + tl.arange(0, TILES[0])
        _rotate_in_place(Q + row * STRIDES.q_row + heads * STRIDES.q_head, heads < H.heads, q_factors, H, R)
    for first in tl.static_range(0, tl.constexpr(0 if R.only == "q" else H.kv_heads), tl.constexpr(TILES[1])):
        heads = first + tl.arange(0, TILES[1])
        valid = heads < H.kv_heads
        if KEYS is not None:
            v, slot = load_heads(V + row * STRIDES.v_row + heads * STRIDES.v_head, valid, H), tl.load(SLOTS + row)
        k = _rotate_in_place(K + row * STRIDES.k_row + heads * STRIDES.k_head, valid, k_factors, H, R)
        if KEYS is not None:
            if SCALES is not None:
                k, v = as_stored(k, v, KEYS, SCALES + 2 * layer)
            write_cache(KEYS, VALUES, tl.where(slot < 0, slot, slot + layer * layer_slots), heads, valid, k, v, H)


@triton.jit
def as_stored(k: tl.tensor, v: tl.tensor, KEYS: tl.tensor, SCALES: tl.tensor) -> tl.tuple:
    k, v = k.to(tl.float32) / tl.load(SCALES), v.to(tl.float32) / tl.load(SCALES + 1)
    return narrow(k, KEYS.dtype.element_ty), narrow(v, KEYS.dtype.element_ty)


@triton.jit
def write_cache(
    KEYS: tl.tensor, VALUES: tl.tensor, slot: tl.tensor, heads: tl.tensor, valid: tl.tensor,
    k: tl.tensor, v: tl.tensor, H: tl.constexpr,
) -> None:  # fmt: skip
    at = cache_offset(slot // H.page_size, slot, heads, H)
    written = tl.where(valid, slot, -1) >= 0
    store_heads(KEYS + at, k, written, H)
    store_heads(VALUES + at, v, written, H)


@triton.jit
def _normalise_all_heads(
    X: tl.tensor, GAIN: tl.tensor, STRIDES: tl.constexpr, COUNT: tl.constexpr, TILE: tl.constexpr,
    OP: tl.constexpr, H: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    heads = tl.arange(0, TILE)
    starts = X + tl.program_id(0).to(tl.int64) * STRIDES.q_row + heads * STRIDES.q_head
    gain = load_heads(GAIN + heads * H.dim, heads < COUNT, H).to(tl.float32) + OP.offset
    await_inputs(EARLY)
    x = load_heads(starts, heads < COUNT, H).to(tl.float32)
    store_heads(starts, x * tl.rsqrt(tl.sum(x * x) / (COUNT * H.dim) + OP.eps) * gain, heads < COUNT, H)


class NormaliseAllHeads(TritonKernel):
    claims = (Claim(HeadNorm, "offset", "whole"),)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        if not ops[0].whole:
            yield "takes only a norm over the whole width"

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        for name, x in zip("qk", tensors, strict=False):
            _normalise_all_heads[(x.shape[0],)](
                x, steps[0].tensor(name), Strides.of(x, x, x), x.shape[1], power_of_two(x.shape[1]), self.ops[0],
                Heads.of(self.ops[0]), **self.launch,
            )  # fmt: skip
        return tensors


class RotatingKernel(TritonKernel):
    """Its first three claims are `PREPARATION`."""

    limits = CACHE_LIMITS

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        norm, rope, write, *attention = ops
        if rope and rope.only and (norm or (write if rope.only == "q" else attention)):
            yield "fuses nothing that uses what the rope leaves alone"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        norm, rope = ops[:2]
        self.heads = Heads.of([op for op in ops if op][-1])
        turning = (2 * rope.pairs, 1 if rope.interleaved else rope.pairs, rope.only) if rope else (0, 1, None)
        self.rotation = Rotation(norm and norm.eps, norm.offset if norm else 0.0, *turning)
        self._rope = rope and (rope.axes().to(platform.device), rope.frequencies().to(platform.device))

    def angles(self, batch: Batch) -> Tensor | None:
        """Once per step, so that no layer computes a sine."""
        if not self._rope:
            return None
        positions, dim = batch.positions, self.heads.tile_dim
        angles = torch.empty((batch.rows, 2, dim), dtype=torch.float32, device=positions.device)
        axis_stride = positions.stride(0) if positions.ndim > 1 else 0
        amplitude = float(self.ops[1].amplitude)
        _tabulate[(batch.rows,)](positions, axis_stride, *self._rope, angles, amplitude, self.rotation, dim)
        return angles


class PrepareHeads(RotatingKernel):
    claims = (*PREPARATION[:2], Claim(CacheWrite, *CACHE_FIELDS, "layers", optional=True))

    @cached_property
    def _tiles(self) -> tuple[int, ...]:
        """Of query heads, and of KV heads. Each tile waits for memory anew."""
        most = max(4096 // self.heads.tile_dim, 1)
        return tuple(min(power_of_two(count), most) for count in (self.heads.heads, self.heads.kv_heads))

    def plan(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return batch.slots, self.angles(batch)

    def run(self, plan: tuple[Tensor | None, Tensor | None], steps: Steps, *tensors: Tensor) -> Tensors:
        (slots, angles), (norm, _, write), (q, k, v) = plan, steps, tensors
        pools = cache_arguments(write.cache, self.platform) if write else (None,) * 3
        layers = write.op.layers if write else 1
        layer_slots = write.cache.keys.shape[0] // layers * write.op.page_size if write else 0
        _prepare[(q.shape[0], layers)](
            q, k, v, Strides.of(q, k, v), weight_of(norm, "q"), weight_of(norm, "k"), angles, slots, *pools,
            layer_slots, self.heads, self.rotation, self._tiles, **self.launch,
        )  # fmt: skip
        return tensors
