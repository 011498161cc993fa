"""Linear layers on packed weights, with the norm before them and the activation or residual after."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Add, Embedding, GatedActivation, Linear, Op, PlainActivation, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.cpu.kernel import NativeKernel, weight_address
from polyport_backends.cpu.rowwise import ACTIVATIONS, NORM, activate, norm_arguments, normalise, width_objections
from polyport_backends.cpu.tiles import (
    HAS_PAIR_PRODUCTS,
    MOST_WORDS,
    PANEL,
    PITCH,
    Panels,
    as_operand,
    group_of,
    multiply,
)
from polyport_backends.cpu.vectors import (
    LANES,
    Address,
    Vector,
    ahead,
    at,
    int64s,
    load,
    load_until,
    store,
    store_until,
)
from polyport_platforms.cpu import CpuPlatform
from polyport_platforms.cpu.native import inlined

_ROWS_PER_ARRANGING_TASK = 8
MOST_BLOCK_ROWS = 192
"""Rows that pass over each panel while it is in the cache."""
UP_SUMS = MOST_BLOCK_ROWS * PANEL


class Arrangement(NamedTuple):
    """The left operand is [stretch of the depth, row, PITCH words]."""

    x: int
    operand: int
    rows: int
    depth: int
    stretch: int
    gain: int
    bias: int
    eps: float
    offset: float
    subtract_mean: int


@inlined
def operand_row(operand: int, rows: int, row: int, stretch: int, floats: Address) -> Address:
    return at(operand, floats, (stretch * rows + row) * PITCH)


def _arrange_rows(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    for row in range(task * _ROWS_PER_ARRANGING_TASK, min((task + 1) * _ROWS_PER_ARRANGING_TASK, a.rows)):
        normalise(at(a.x, like, row * a.depth), a.depth, a.gain, a.bias, a.eps, a.offset, a.subtract_mean, scratch)
        for first in range(0, a.depth, a.stretch):
            target = as_operand(operand_row(a.operand, a.rows, row, first // a.stretch, scratch), like)
            for column in range(0, min(a.stretch, a.depth - first), LANES):
                store(target, column, load(scratch, first + column))


class Multiplication(NamedTuple):
    operand: int
    weight: int
    bias: int
    y: int
    rows: int
    block_rows: int
    depth: int
    stretch: int
    width: int
    scale: float
    activation: int
    gated: int
    add: int
    float32_output: int


@inlined
def _biased(a: Multiplication, sums: Vector, column: int, stop: int, like: Address) -> Vector:
    return (sums + load_until(at(a.bias, like, 0), column, stop) if a.bias else sums) * a.scale


@inlined
def sum_panel(
    operand: int, rows: int, first_row: int, count: int, panel: Address, depth: int, stretch: int, sums: Address,
    multiply: Any,
) -> None:  # fmt: skip
    """Some of an operand's rows by one panel, over the whole depth."""
    for first in range(0, depth, stretch):
        words = operand_row(operand, rows, first_row, first // stretch, sums)
        multiply(words, count, ahead(panel, first * PANEL), min(stretch, depth - first), sums, first > 0, panel)


@inlined
def multiply_panel(a: Multiplication, task: int, scratch: Address, like: Address, multiply: Any) -> None:
    """One block of rows by one panel, or by a gate's panel and its partner."""
    panels = -(-a.width // PANEL)
    first_row, panel = task // panels * a.block_rows, task % panels
    rows, depth = min(a.block_rows, a.rows - first_row), a.depth + -a.depth % group_of(like)
    for half in range(1 + a.gated):
        weights, sums = at(a.weight, like, (half * panels + panel) * depth * PANEL), ahead(scratch, half * UP_SUMS)
        sum_panel(a.operand, a.rows, first_row, rows, weights, depth, a.stretch, sums, multiply)
    for row in range(rows):
        y = at(a.y, like, (first_row + row) * a.width)
        for lane in range(0, min(PANEL, a.width - panel * PANEL), LANES):
            column = panel * PANEL + lane
            value = _biased(a, load(scratch, row * PANEL + lane), column, a.width, like)
            if a.activation:
                value = activate(value, a.activation)
            if a.gated:
                value *= _biased(a, load(scratch, UP_SUMS + row * PANEL + lane), a.width + column, 2 * a.width, like)
            if a.float32_output:
                store_until(at(a.y, scratch, (first_row + row) * a.width), column, a.width, value)
            else:
                store_until(y, column, a.width, value + load_until(y, column, a.width) if a.add else value)


def _multiply_panel(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    multiply_panel(arguments[0], task, scratch, like, multiply)


class _PackedKernel(NativeKernel):
    @classmethod
    def matrix_layout(cls, op: Op, platform: Platform) -> Panels:
        return Panels(cast(CpuPlatform, platform).arena)


class Product(_PackedKernel):
    claims = (
        Claim(NORM.op, *NORM.honours, optional=True),
        Claim(Linear, "bias", "scale", "float32_output"),
        Claim(GatedActivation, "activation", optional=True),
        Claim(PlainActivation, "activation", optional=True),
        Claim(Add, optional=True),
    )
    function: Any = _multiply_panel
    rows_at_once = 12
    """Its multiplier may run past the last row, up to a multiple of this."""

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        _, linear, gated, plain, add = ops
        yield from width_objections(linear.in_features)
        if gated and gated.width % PANEL:
            yield f"fuses a gated activation only if its width is a multiple of {PANEL}"
        if gated and plain:
            yield "fuses only one activation"
        if linear.float32_output and (gated or plain or add):
            yield "fuses nothing after a float32 output"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._arrange, self._multiply = (
            self.task(_arrange_rows, Arrangement),
            self.task(type(self).function, Multiplication),
        )
        self._stretch = stretch_of(ops[1].in_features, self.dtype)
        self._stretches = -(-ops[1].in_features // self._stretch)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        (_, linear, gated, plain, add), x = self.ops, tensors[-1]
        activation = gated or plain
        rows, depth, width = x.shape[0], linear.in_features, activation.width if activation else linear.out_features
        operand = self.team.empty((self._stretches * rows + self.rows_at_once, PITCH), torch.float32)
        y = tensors[0] if add else self.team.empty((rows, width), linear.output_dtype)
        block_rows = _even_share(rows, MOST_BLOCK_ROWS, self.rows_at_once)
        arrangement = Arrangement(
            x.data_ptr(), operand.data_ptr(), rows, depth, self._stretch, *norm_arguments(steps[0])
        )
        multiplication = Multiplication(
            operand.data_ptr(), weight_address(steps[1]), weight_address(steps[1], "bias"), y.data_ptr(),
            rows, block_rows, depth, self._stretch, width, linear.scale,
            ACTIVATIONS[activation and activation.activation], bool(gated), bool(add), linear.float32_output,
        )  # fmt: skip
        self.team.run(
            self._arrange.call(-(-rows // _ROWS_PER_ARRANGING_TASK), arrangement),
            self._multiply.call(-(-rows // block_rows) * -(-width // PANEL), multiplication),
        )
        return (y,)


def stretch_of(depth: int, dtype: torch.dtype) -> int:
    """How much of the depth goes in one row of an operand."""
    return _even_share(depth, MOST_WORDS * (2 if HAS_PAIR_PRODUCTS and dtype == torch.bfloat16 else 1), PANEL)


def _even_share(total: int, most: int, multiple: int) -> int:
    """The size that cuts `total` into the fewest, nearly equal parts."""
    parts = -(-total // most)
    return -(-total // (parts * multiple)) * multiple


class Tokens(NamedTuple):
    ids: int
    table: int
    y: int
    width: int


def _look_up(arguments: Address, row: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    token, group = int64s(a.ids)[row], group_of(like)
    panel = at(a.table, like, token // PANEL * PANEL * (a.width + -a.width % group) + token % PANEL * group)
    for column in range(a.width):
        at(a.y, like, row * a.width)[column] = panel[column // group * group * PANEL + column % group]


class Lookup(_PackedKernel):
    """Reads rows out of panels, so that a tied head needs no second copy."""

    claims = (Claim(Embedding),)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._task = self.task(_look_up, Tokens)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [ids], width = tensors, self.ops[0].width
        y = self.team.empty((ids.shape[0], width), self.dtype)
        self.team.run(
            self._task.call(ids.shape[0], Tokens(ids.data_ptr(), weight_address(steps[0]), y.data_ptr(), width))
        )
        return (y,)
