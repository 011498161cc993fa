"""Head norm, rope and the cache write in one pass, in place."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import CacheWrite, HeadNorm, Rope, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.cpu.heads import PAGING_FIELDS
from polyport_backends.cpu.kernel import NativeKernel, address, stored_dtype, weight_address
from polyport_backends.cpu.rowwise import normalise
from polyport_backends.cpu.vectors import (
    FLOAT8_UNIT,
    LANES,
    Address,
    ahead,
    at,
    bytes_of,
    int64s,
    lane_sum,
    load,
    load_until,
    prefetch,
    splat,
    store,
    store_until,
)
from polyport_platforms.cpu.native import inlined, prefetch_to_write

_ROWS_PER_TASK = 4
ROPE_FIELDS = ("rotary_dim", "interleaved", "scaling", "sections", "interleaved_sections", "restarts", "only")


class Angles(NamedTuple):
    """For each row, three factors per channel: of itself, of the channel `shift` ahead, and of the one behind."""

    table: int
    positions: int
    axis_stride: int
    axes: int
    frequencies: int
    amplitude: float
    pairs: int
    shift: int
    padded_dim: int


def _tabulate(arguments: Address, row: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    factors = at(a.table, scratch, row * 3 * a.padded_dim)
    for index in range(0, 3 * a.padded_dim, LANES):
        store(factors, index, 1.0 if index < a.padded_dim else 0.0)
    for pair in range(a.pairs):
        position = int64s(a.positions)[int64s(a.axes)[pair] * a.axis_stride + row]
        angle = np.float32(position) * at(a.frequencies, scratch, pair)[0]
        cos, sin = math.cos(angle) * a.amplitude, math.sin(angle) * a.amplitude
        first = 2 * pair if a.shift == 1 else pair
        factors[first] = factors[first + a.shift] = cos
        factors[a.padded_dim + first], factors[2 * a.padded_dim + first + a.shift] = -sin, sin


class Preparation(NamedTuple):
    q: int
    q_row: int
    q_head: int
    k: int
    k_row: int
    k_head: int
    v: int
    v_row: int
    v_head: int
    rows: int
    heads: int
    kv_heads: int
    dim: int
    table: int
    shift: int
    q_gain: int
    k_gain: int
    eps: float
    offset: float
    slots: int
    keys: int
    values: int
    page_size: int
    page_stride: int
    token_stride: int
    head_stride: int
    layer_heads: int
    layer_stride: int
    scales: int


@inlined
def padded_head(dim: int, scratch: Address) -> Address:
    """Room for a head with zeros on both sides, for the channels that have no partner there."""
    margin = dim + -dim % LANES
    for index in range(0, 3 * margin, LANES):
        store(scratch, index, 0.0)
    return ahead(scratch, margin)


@inlined
def rotate(a: Preparation, head: Address, gain: int, row: int, padded: Address, target: Address) -> None:
    if gain:
        normalise(head, a.dim, gain, 0, a.eps, a.offset, 0, padded)
    else:
        for channel in range(0, a.dim, LANES):
            store(padded, channel, load_until(head, channel, a.dim))
    width = a.dim + -a.dim % LANES
    factors = at(a.table, padded, row * 3 * width)
    for channel in range(0, a.dim, LANES):
        value = load(padded, channel)
        if a.table:
            value = value * load(factors, channel) + load(padded, channel + a.shift) * load(factors, width + channel)
            value += load(padded, channel - a.shift) * load(factors, 2 * width + channel)
        store_until(target, channel, a.dim, value)


@inlined
def _place(a: Preparation, row: int, head: int) -> int:
    """In the cache, or -1 for none."""
    slot = int64s(a.slots)[row] if a.slots else -1
    if slot < 0:
        return -1
    (page, token), (layer, own) = divmod(slot, a.page_size), divmod(head, a.layer_heads)
    return page * a.page_stride + token * a.token_stride + layer * a.layer_stride + own * a.head_stride


@inlined
def fetch_key(a: Preparation, row: int, head: int, like: Address, stored: Address) -> None:
    """All that `prepare_key` will touch."""
    place = _place(a, row, head)
    for channel in range(0, a.dim, 64 // bytes_of(like)):
        prefetch_to_write(at(a.k, like, row * a.k_row + head * a.k_head), channel)
        prefetch(at(a.v, like, row * a.v_row + head * a.v_head), channel)
        if place >= 0:
            prefetch_to_write(at(a.keys, stored, place), channel)
            prefetch_to_write(at(a.values, stored, place), channel)


@inlined
def prepare_key(a: Preparation, row: int, head: int, padded: Address, like: Address, stored: Address) -> None:
    """Also writes it and its value to the cache."""
    k, v = at(a.k, like, row * a.k_row + head * a.k_head), at(a.v, like, row * a.v_row + head * a.v_head)
    rotate(a, k, a.k_gain, row, padded, k)
    place, k_factor, v_factor = _place(a, row, head), 1.0, 1.0
    if bytes_of(stored) == 1:
        scales = at(a.scales, padded, head // a.layer_heads * 2)
        k_factor, v_factor = 1 / (scales[0] * FLOAT8_UNIT), 1 / (scales[1] * FLOAT8_UNIT)
    for channel in range(0, a.dim if place >= 0 else 0, LANES):
        store_until(at(a.keys, stored, place), channel, a.dim, load_until(k, channel, a.dim) * k_factor)
        store_until(at(a.values, stored, place), channel, a.dim, load_until(v, channel, a.dim) * v_factor)


def _prepare_rows(arguments: Address, task: int, scratch: Address, like: Address, stored: Address) -> None:
    a = arguments[0]
    padded = padded_head(a.dim, scratch)
    for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, a.rows)):
        for head in range(a.kv_heads if row + 1 < a.rows else 0):
            fetch_key(a, row + 1, head, like, stored)
        for head in range(a.heads):
            q = at(a.q, like, row * a.q_row + head * a.q_head)
            for channel in range(0, a.dim, 64 // bytes_of(like)):
                prefetch(q, a.q_row + channel)
            rotate(a, q, a.q_gain, row, padded, q)
        for head in range(a.kv_heads):
            prepare_key(a, row, head, padded, like, stored)


class PrepareHeads(NativeKernel):
    claims = (
        Claim(HeadNorm, "offset", optional=True),
        Claim(Rope, *ROPE_FIELDS, optional=True),
        Claim(CacheWrite, *PAGING_FIELDS, "layers", optional=True),
    )

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        norm, rope, write = ops
        if rope and rope.only and (norm or (write and rope.only == "q")):
            yield "fuses nothing that uses what the rope leaves alone"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._tabulate, self._prepare = (
            self.task(_tabulate, Angles),
            self.task(_prepare_rows, Preparation, stored_dtype(ops[2]) if ops[2] else self.dtype),
        )
        rope = ops[1]
        self._shift = rope.pairs if rope and not rope.interleaved else 1
        self._rope = rope and (rope.axes(), rope.frequencies())

    def plan(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The angles are worked out once per step, so that no layer computes a sine."""
        rope, positions = self.ops[1], batch.positions
        if rope is None:
            return batch.slots, None
        padded_dim = rope.head_dim + -rope.head_dim % LANES
        table = self.team.empty((batch.rows, 3, padded_dim), torch.float32)
        angles = Angles._make((
            table.data_ptr(), positions.data_ptr(), positions.stride(0) if positions.ndim > 1 else 0,
            *map(address, self._rope), rope.amplitude, rope.pairs, self._shift, padded_dim,
        ))  # fmt: skip
        self.team.run(self._tabulate.call(batch.rows, angles))
        return batch.slots, table

    def run(self, plan: tuple[Tensor, Tensor | None], steps: Steps, *tensors: Tensor) -> Tensors:
        preparation = self.describe(plan, steps, tensors)
        self.team.run(self._prepare.call(-(-preparation.rows // _ROWS_PER_TASK), preparation))
        return tensors

    def describe(self, plan: tuple[Tensor, Tensor | None], steps: Steps, tensors: Tensors) -> Preparation:
        (slots, table), (norm, rope, write), (rows, heads, dim) = plan, steps, tensors[0].shape
        only = rope and rope.op.only
        cache: tuple[int, ...] = (0,) * 10
        if write:
            keys, values = write.cache.keys, write.cache.values
            cache = (slots.data_ptr(), keys.data_ptr(), values.data_ptr(), keys.shape[1], *keys.stride()[:3])
            cache += (keys.shape[2], keys.numel() // write.op.layers, address(write.cache.scales))
        return Preparation._make((
            *(each for x in tensors for each in (x.data_ptr(), *x.stride()[:2])),
            rows, heads * (only != "k"), tensors[1].shape[1] * (only != "q"), dim, address(table), self._shift,
            weight_address(norm, "q"), weight_address(norm, "k"), *((norm.op.eps, norm.op.offset) if norm else (0, 0)),
            *cache,
        ))  # fmt: skip


class AllHeads(NamedTuple):
    x: int
    row_stride: int
    head_stride: int
    heads: int
    dim: int
    gain: int
    eps: float
    offset: float


def _normalise_all_heads(arguments: Address, row: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    squares = splat(0.0)
    for head in range(a.heads):
        for channel in range(0, a.dim, LANES):
            value = load_until(at(a.x, like, row * a.row_stride + head * a.head_stride), channel, a.dim)
            squares += value * value
    scale = 1 / math.sqrt(lane_sum(squares) / (a.heads * a.dim) + a.eps)
    for head in range(a.heads):
        x, gain = at(a.x, like, row * a.row_stride + head * a.head_stride), at(a.gain, like, head * a.dim)
        for channel in range(0, a.dim, LANES):
            own_gain = load_until(gain, channel, a.dim) + a.offset
            store_until(x, channel, a.dim, load_until(x, channel, a.dim) * scale * own_gain)


class NormaliseAllHeads(NativeKernel):
    claims = (Claim(HeadNorm, "offset", "whole"),)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        if not ops[0].whole:
            yield "takes only a norm over the whole width"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._task = self.task(_normalise_all_heads, AllHeads)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [op] = self.ops
        for name, x in zip("qk", tensors, strict=False):
            arguments = x.data_ptr(), *x.stride()[:2], *x.shape[1:], weight_address(steps[0], name), op.eps, op.offset
            self.team.run(self._task.call(x.shape[0], AllHeads._make(arguments)))
        return tensors
