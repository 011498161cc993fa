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
from polyport_backends.cpu.kernel import NativeKernel, address, weight_address
from polyport_backends.cpu.rowwise import normalise
from polyport_backends.cpu.vectors import (
    LANES,
    Address,
    ahead,
    at,
    int64s,
    lane_sum,
    load,
    load_until,
    splat,
    store,
    store_until,
)
from polyport_platforms.cpu.native import inlined

_ROWS_PER_TASK = 4
_ROPE_FIELDS = ("rotary_dim", "interleaved", "scaling", "sections", "interleaved_sections", "restarts", "only")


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


@inlined
def _rotate(a: Preparation, head: Address, gain: int, row: int, scratch: Address) -> None:
    """`scratch` has zeros on both sides, for the channels that have no partner there."""
    if gain:
        normalise(head, a.dim, gain, 0, a.eps, a.offset, 0, scratch)
    else:
        for channel in range(0, a.dim, LANES):
            store(scratch, channel, load_until(head, channel, a.dim))
    padded = a.dim + -a.dim % LANES
    factors = at(a.table, scratch, row * 3 * padded)
    for channel in range(0, a.dim, LANES):
        value = load(scratch, channel)
        if a.table:
            value = value * load(factors, channel) + load(scratch, channel + a.shift) * load(factors, padded + channel)
            value += load(scratch, channel - a.shift) * load(factors, 2 * padded + channel)
        store_until(head, channel, a.dim, value)


def _prepare_rows(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    margin = a.dim + -a.dim % LANES
    for index in range(0, 3 * margin, LANES):
        store(scratch, index, 0.0)
    for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, a.rows)):
        for head in range(a.heads):
            _rotate(a, at(a.q, like, row * a.q_row + head * a.q_head), a.q_gain, row, ahead(scratch, margin))
        slot = int64s(a.slots)[row] if a.slots else -1
        for head in range(a.kv_heads):
            k, v = at(a.k, like, row * a.k_row + head * a.k_head), at(a.v, like, row * a.v_row + head * a.v_head)
            _rotate(a, k, a.k_gain, row, ahead(scratch, margin))
            if slot >= 0:
                place = slot // a.page_size * a.page_stride + slot % a.page_size * a.token_stride
                place += head // a.layer_heads * a.layer_stride + head % a.layer_heads * a.head_stride
                for channel in range(0, a.dim, LANES):
                    store_until(at(a.keys, like, place), channel, a.dim, load_until(k, channel, a.dim))
                    store_until(at(a.values, like, place), channel, a.dim, load_until(v, channel, a.dim))


class PrepareHeads(NativeKernel):
    claims = (
        Claim(HeadNorm, "offset", optional=True),
        Claim(Rope, *_ROPE_FIELDS, optional=True),
        Claim(CacheWrite, "layout", "page_size", "layers", optional=True),
    )

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        norm, rope, write = ops
        if rope and rope.only and (norm or (write and rope.only == "q")):
            yield "fuses nothing that uses what the rope leaves alone"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._tabulate, self._prepare = self.task(_tabulate, Angles), self.task(_prepare_rows, Preparation)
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
        (slots, table), (norm, rope, write), (rows, heads, dim) = plan, steps, tensors[0].shape
        only = rope and rope.op.only
        cache: tuple[int, ...] = (0,) * 9
        if write:
            keys, values = write.cache.keys, write.cache.values
            cache = (slots.data_ptr(), keys.data_ptr(), values.data_ptr(), keys.shape[1], *keys.stride()[:3])
            cache += (keys.shape[2], keys.numel() // write.op.layers)
        preparation = Preparation._make((
            *(each for x in tensors for each in (x.data_ptr(), *x.stride()[:2])),
            rows, heads * (only != "k"), tensors[1].shape[1] * (only != "q"), dim, address(table), self._shift,
            weight_address(norm, "q"), weight_address(norm, "k"), *((norm.op.eps, norm.op.offset) if norm else (0, 0)),
            *cache,
        ))  # fmt: skip
        self.team.run(self._prepare.call(-(-rows // _ROWS_PER_TASK), preparation))
        return tensors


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
