"""The convolution and the delta rule, row by row for every kind of row.

A task owns some channels of one sequence's state. It keeps them in its scratch, which stays in the nearest cache, and
copies them out after each row that has a target. Sequences vary fastest among the tasks, so that every thread gets its
share of the long ones and of the padding.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from polyport.batch import Batch
from polyport.ops import CausalConv, DeltaRule, Op, Step, Tensors
from polyport.ops.recurrent import L2_EPS
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Limits, Ops, Steps
from polyport.weights import Shape, WeightLayout
from polyport_backends.cpu.kernel import NativeKernel, address, weight_address
from polyport_backends.cpu.vectors import (
    LANES,
    LOG2_E,
    Address,
    Vector,
    ahead,
    at,
    exp2,
    int32s,
    lane_sum,
    load,
    load_until,
    prefetch,
    scalar,
    sigmoid,
    splat,
    store,
    store_until,
    stream,
)
from polyport_platforms.cpu.native import inlined, outlined

_CHANNELS = 512
"""Of one task of the convolution."""
_COLUMNS = 4 * LANES
"""The value channels of one task of the delta rule."""
_MOST_KEY_DIM = 1024
_QUERY, _KEYS, _TILE = 0, _MOST_KEY_DIM, 3 * _MOST_KEY_DIM
"""Where each buffer starts in a thread's scratch. This row's key and the next one's take turns in two places."""
_FLOOR = 1e-18
"""Added as a state decays, which costs nothing and keeps it from the subnormal numbers that slow some CPUs."""

Four = tuple[Vector, Vector, Vector, Vector]


def _slot_arguments(batch: Batch, step: Step) -> tuple[int, ...]:
    tensors = batch.query_starts, batch.states.sources, batch.states.targets, step.state.data
    return batch.sequences, *map(address, tensors)


@dataclass(frozen=True)
class Transposed(WeightLayout):
    def pack(self, dense: Tensor) -> Tensor:
        return dense.T.contiguous()

    def unpack(self, packed: Tensor, shape: Shape) -> Tensor:
        return packed.T

    def rows(self, packed: Tensor, shape: Shape, indices: Tensor) -> Tensor:
        return packed.T[indices]


class Convolution(NamedTuple):
    sequences: int
    starts: int
    sources: int
    targets: int
    pool: int
    x: int
    x_row: int
    y: int
    weight: int
    channels: int
    taps: int


def _convolve(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    sequence, first = task % a.sequences, task // a.sequences * _CHANNELS
    count, kept, source = min(_CHANNELS, a.channels - first), a.taps - 1, int32s(a.sources)[sequence]
    first_row, stop = int32s(a.starts)[sequence], int32s(a.starts)[sequence + 1]
    if first_row == stop:
        return
    weights = ahead(scratch, kept * _CHANNELS)
    for tap in range(a.taps):
        weight = at(a.weight, like, tap * a.channels + first)
        earlier = at(a.pool, like, (source * kept + tap) * a.channels + first)
        for channel in range(0, count, LANES):
            store(weights, tap * _CHANNELS + channel, load_until(weight, channel, count))
            if tap < kept:
                value = load_until(earlier, channel, count) if source >= 0 else splat(0.0)
                store(scratch, tap * _CHANNELS + channel, value)
    for row in range(first_row, stop):
        x, y = at(a.x, like, row * a.x_row + first), at(a.y, like, row * a.channels + first)
        for channel in range(0, count, LANES):
            prefetch(x, 2 * a.x_row + channel)
            prefetch(y, 2 * a.channels + channel)
            newer = load_until(x, channel, count)
            total = newer * load(weights, kept * _CHANNELS + channel)
            for place in range((kept - 1) * _CHANNELS + channel, -1, -_CHANNELS):
                older = load(scratch, place)
                store(scratch, place, newer)
                total, newer = total + older * load(weights, place), older
            store_until(y, channel, count, total * sigmoid(total))
        target = int32s(a.targets)[row]
        for tap in range(kept if target >= 0 else 0):
            state = at(a.pool, like, (target * kept + tap) * a.channels + first)
            for channel in range(0, count, LANES):
                store_until(state, channel, count, load(scratch, tap * _CHANNELS + channel))


class Convolve(NativeKernel):
    claims = (Claim(CausalConv),)
    limits: ClassVar[Limits] = {"taps": range(257)}

    @classmethod
    def matrix_layout(cls, op: Op, platform: Platform) -> WeightLayout:
        return Transposed()

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._task = self.task(_convolve, Convolution)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [op], [step], [x] = self.ops, steps, tensors
        y = self.team.empty(x.shape, self.dtype)
        convolution = Convolution._make((
            *_slot_arguments(plan, step), x.data_ptr(), x.stride(0), y.data_ptr(), weight_address(step),
            op.channels, op.taps,
        ))  # fmt: skip
        self.team.run(self._task.call(plan.sequences * -(-op.channels // _CHANNELS), convolution))
        return (y,)


class Recurrence(NamedTuple):
    sequences: int
    starts: int
    sources: int
    targets: int
    pool: int
    ba: int
    ba_row: int
    qkv: int
    qkv_row: int
    y: int
    a_log: int
    dt_bias: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int


@inlined
def _load_four(source: Address, count: int) -> Four:
    if count == _COLUMNS:
        return load(source, 0), load(source, LANES), load(source, 2 * LANES), load(source, 3 * LANES)
    return _load_fewer(source, count)


@outlined
def _load_fewer(source: Address, count: int) -> Four:
    first, second = load_until(source, 0, count), load_until(source, LANES, count)
    return first, second, load_until(source, 2 * LANES, count), load_until(source, 3 * LANES, count)


@inlined
def _store_four(target: Address, count: int, x: Four) -> None:
    store_until(target, 0, count, x[0])
    store_until(target, LANES, count, x[1])
    store_until(target, 2 * LANES, count, x[2])
    store_until(target, 3 * LANES, count, x[3])


@inlined
def _four(x: float) -> Four:
    return splat(x), splat(x), splat(x), splat(x)


@inlined
def _plus(sums: Four, factor: Vector, x: Four) -> Four:
    return sums[0] + factor * x[0], sums[1] + factor * x[1], sums[2] + factor * x[2], sums[3] + factor * x[3]


@inlined
def _widen(head: Address, dim: int, upcoming: int, target: Address) -> Vector:
    """Returns what would give it a length of 1."""
    squares = splat(0.0)
    for channel in range(0, dim, LANES):
        prefetch(head, upcoming + channel)
        value = load_until(head, channel, dim)
        store(target, channel, value)
        squares += value * value
    return splat(1 / math.sqrt(lane_sum(squares) + L2_EPS))


@inlined
def _keep(a: Recurrence, tile: Address, state: Address, count: int, just_read: bool) -> None:
    """Each draft leaves a whole state, so how it is written decides what a verify step costs."""
    streams = not just_read and (a.pool // 4 | a.value_dim) % LANES == 0
    for index in range(a.key_dim):
        for column in range(0, count, LANES):
            values = load(tile, index * _COLUMNS + column)
            if streams:
                stream(state, index * a.value_dim + column, values)
            else:
                store_until(ahead(state, index * a.value_dim), column, count, values)


def _recur(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    """One pass over the tile for each row decays it, adds to it, and reads it with the query and the next key."""
    a = arguments[0]
    tiles = -(-a.value_dim // _COLUMNS)
    head, sequence, column = task // tiles // a.sequences, task // tiles % a.sequences, task % tiles * _COLUMNS
    first_row, stop = int32s(a.starts)[sequence], int32s(a.starts)[sequence + 1]
    if first_row == stop:
        return
    count, size, source = min(_COLUMNS, a.value_dim - column), a.key_dim * a.value_dim, int32s(a.sources)[sequence]
    q = at(a.qkv, like, head // (a.heads // a.key_heads) * a.key_dim)
    k = ahead(q, a.key_heads * a.key_dim)
    v = at(a.qkv, like, 2 * a.key_heads * a.key_dim + head * a.value_dim + column)
    rate, dt_bias = -math.exp(at(a.a_log, scratch, head)[0]) * LOG2_E, at(a.dt_bias, scratch, head)[0]
    tile, query = ahead(scratch, _TILE), ahead(scratch, _QUERY)
    key, next_key = ahead(scratch, _KEYS), ahead(scratch, _KEYS + _MOST_KEY_DIM)

    k_scale, recalled = _widen(ahead(k, first_row * a.qkv_row), a.key_dim, a.qkv_row, key), _four(0.0)
    state = at(a.pool, scratch, (source * a.heads + head) * size + column)
    for index in range(a.key_dim):
        values = _load_four(ahead(state, index * a.value_dim), count) if source >= 0 else _four(0.0)
        _store_four(ahead(tile, index * _COLUMNS), _COLUMNS, values)
        recalled = _plus(recalled, splat(key[index]), values)

    for row in range(first_row, stop):
        ba, y = at(a.ba, like, row * a.ba_row + head), at(a.y, like, (row * a.heads + head) * a.value_dim + column)
        prefetch(ba, a.ba_row)
        prefetch(ba, a.ba_row + a.heads)
        for channel in range(0, count, LANES):
            prefetch(v, (row + 1) * a.qkv_row + channel)
            prefetch(y, channel)
        time = scalar(ba, a.heads) + dt_bias
        decay = exp2(splat(rate * (max(time, 0) + math.log1p(math.exp(-abs(time))))))
        error = _plus(_load_four(ahead(v, row * a.qkv_row), count), 0 - decay * k_scale, recalled)
        change = _plus(_four(0.0), sigmoid(splat(scalar(ba, 0))) * k_scale, error)
        q_scale = _widen(ahead(q, row * a.qkv_row), a.key_dim, a.qkv_row, query) * (1 / math.sqrt(a.key_dim))
        k_scale = _widen(ahead(k, min(row + 1, stop - 1) * a.qkv_row), a.key_dim, a.qkv_row, next_key)
        answer = recalled = _four(0.0)
        for index in range(a.key_dim):
            own = ahead(tile, index * _COLUMNS)
            values = _plus(_plus(_four(_FLOOR), decay, _load_four(own, _COLUMNS)), splat(key[index]), change)
            _store_four(own, _COLUMNS, values)
            answer, recalled = (
                _plus(answer, splat(query[index]), values),
                _plus(recalled, splat(next_key[index]), values),
            )
        _store_four(y, count, _plus(_four(0.0), q_scale, answer))
        key, next_key, target = next_key, key, int32s(a.targets)[row]
        if target >= 0:
            _keep(a, tile, at(a.pool, scratch, (target * a.heads + head) * size + column), count, target == source)


class Recur(NativeKernel):
    claims = (Claim(DeltaRule),)
    limits: ClassVar[Limits] = {"key_dim": range(_MOST_KEY_DIM + 1)}

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._task = self.task(_recur, Recurrence)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [op], [step], (ba, qkv) = self.ops, steps, tensors
        y = self.team.empty((qkv.shape[0], op.value_heads * op.value_dim), self.dtype)
        recurrence = Recurrence._make((
            *_slot_arguments(plan, step), ba.data_ptr(), ba.stride(0), qkv.data_ptr(), qkv.stride(0), y.data_ptr(),
            weight_address(step, "A_log"), weight_address(step, "dt_bias"),
            op.key_heads, op.value_heads, op.key_dim, op.value_dim,
        ))  # fmt: skip
        self.team.run(self._task.call(op.value_heads * plan.sequences * -(-op.value_dim // _COLUMNS), recurrence))
        return (y,)
