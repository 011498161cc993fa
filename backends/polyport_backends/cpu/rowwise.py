"""Norms, activations and sums: the row arithmetic that products fuse, and each as a kernel of its own."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Add, GatedActivation, Norm, PlainActivation, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.cpu.kernel import NativeKernel, weight_address
from polyport_backends.cpu.vectors import (
    LANES,
    LOG2_E,
    Address,
    Vector,
    at,
    exp2,
    if_less,
    lane_numbers,
    lane_sum,
    load,
    load_until,
    maximum,
    prefetch,
    sigmoid,
    splat,
    store,
    store_until,
)
from polyport_platforms.cpu.native import inlined, outlined

NORM = Claim(Norm, "offset", "subtract_mean", "bias")
ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "gelu": 3}
_WIDEST = 2**18


@inlined
def activate(x: Vector, activation: int) -> Vector:
    if activation == 1:
        return x * sigmoid(x)
    if activation == 2:
        return x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    # The normal tail, by formula 7.1.26 of Abramowitz and Stegun, within 1e-7.
    t = 1 / (1 + 0.3275911 / math.sqrt(2) * maximum(x, 0 - x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = 0.5 * series * exp2(x * x * (-0.5 * LOG2_E))
    return x * if_less(x, 0.0, tail, 1 - tail)


@outlined
def normalise(
    x: Address, width: int, gain: int, bias: int, eps: float, offset: float, subtract_mean: int, out: Address
) -> None:
    """One row into float32, padded with zeros to whole vectors. `gain` and `bias` are addresses, or 0 for none."""
    sums, squares = splat(0.0), splat(0.0)
    for column in range(0, width, LANES):
        prefetch(at(gain, x, 0) if gain else x, column)
        value = load_until(x, column, width)
        store(out, column, value)
        sums += value
        squares += value * value
    if not gain:
        return
    if subtract_mean:
        mean, squares = lane_sum(sums) / width, splat(0.0)
        for column in range(0, width, LANES):
            value = if_less(lane_numbers(), width - column, load(out, column) - mean, 0.0)
            store(out, column, value)
            squares += value * value
    scale = 1 / math.sqrt(lane_sum(squares) / width + eps)
    for column in range(0, width, LANES):
        value = load(out, column) * scale * (load_until(at(gain, x, 0), column, width) + offset)
        store(out, column, value + load_until(at(bias, x, 0), column, width) if bias else value)


def norm_arguments(step: Any) -> tuple[int, int, float, float, int]:
    """What `normalise` takes between the width and the output."""
    if step is None:
        return 0, 0, 0.0, 0.0, 0
    return weight_address(step), weight_address(step, "bias"), step.op.eps, step.op.offset, step.op.subtract_mean


def width_objections(width: int) -> Iterator[str]:
    if width > _WIDEST:
        yield f"takes rows of at most {_WIDEST} values"


class Rows(NamedTuple):
    x: int
    y: int
    width: int
    activation: int = 0
    gain: int = 0
    bias: int = 0
    eps: float = 0.0
    offset: float = 0.0
    subtract_mean: int = 0


def _normalise_row(arguments: Address, row: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    normalise(at(a.x, like, row * a.width), a.width, a.gain, a.bias, a.eps, a.offset, a.subtract_mean, scratch)
    for column in range(0, a.width, LANES):
        store_until(at(a.y, like, row * a.width), column, a.width, load(scratch, column))


def _activate_row(arguments: Address, row: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    gates, ups = at(a.x, like, 2 * row * a.width), at(a.x, like, (2 * row + 1) * a.width)
    for column in range(0, a.width, LANES):
        value = activate(load_until(gates, column, a.width), a.activation) * load_until(ups, column, a.width)
        store_until(at(a.y, like, row * a.width), column, a.width, value)


def _activate_plain_row(arguments: Address, row: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    x, y = at(a.x, like, row * a.width), at(a.y, like, row * a.width)
    for column in range(0, a.width, LANES):
        store_until(y, column, a.width, activate(load_until(x, column, a.width), a.activation))


def _add_row(arguments: Address, row: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    x, y = at(a.x, like, row * a.width), at(a.y, like, row * a.width)
    for column in range(0, a.width, LANES):
        store_until(y, column, a.width, load_until(x, column, a.width) + load_until(y, column, a.width))


class RowKernel(NativeKernel):
    function: Any

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._task = self.task(type(self).function, Rows)

    def each_row(self, x: Tensor, *options: Any, y: Tensor | None = None) -> Tensors:
        rows, width = x.shape[0], self.ops[0].width
        y = self.team.empty((rows, width), self.dtype) if y is None else y
        self.team.run(self._task.call(rows, Rows(x.data_ptr(), y.data_ptr(), width, *options)))
        return (y,)


class Normalise(RowKernel):
    claims = (NORM,)
    function = _normalise_row

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        yield from width_objections(ops[0].width)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        return self.each_row(tensors[0], 0, *norm_arguments(steps[0]))


class Activate(RowKernel):
    claims = (Claim(GatedActivation, "activation"),)
    function: Any = _activate_row

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        return self.each_row(tensors[0], ACTIVATIONS[self.ops[0].activation])


class ActivatePlainly(Activate):
    claims = (Claim(PlainActivation, "activation"),)
    function = _activate_plain_row


class Sum(RowKernel):
    claims = (Claim(Add),)
    function = _add_row

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        return self.each_row(tensors[1], y=tensors[0])
