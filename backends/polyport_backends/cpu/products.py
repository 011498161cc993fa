"""Linear layers on packed weights, with the norm before them and the activation or residual after.

Each thread arranges the rows that it multiplies in its own scratch. That repeats a little work, but a layer is then one
call, and its operand never passes from one core's cache to another's.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Add, Embedding, GatedActivation, Linear, Op, PlainActivation, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.cpu.kernel import NativeKernel, stored_dtype, weight_address
from polyport_backends.cpu.operands import BYTE_BIAS, PITCH, fill_operand
from polyport_backends.cpu.panels import PANEL, Matrix, Panels, quantization_objections
from polyport_backends.cpu.rowwise import ACTIVATIONS, NORM, activate, norm_arguments, normalise, width_objections
from polyport_backends.cpu.tiles import group_of, multiply, scales_at
from polyport_backends.cpu.vectors import (
    FLOAT8_UNIT,
    LANES,
    Address,
    Vector,
    ahead,
    at,
    bytes_of,
    int64s,
    load,
    load_until,
    prefetch,
    scalar,
    store,
    store_until,
)
from polyport_platforms.cpu.native import inlined, prefetch_to_write
from polyport_platforms.cpu.team import SCRATCH_FLOATS

MOST_BLOCK_ROWS = 192
"""Rows that pass over each panel while it is in the cache."""
_FEWEST_BLOCK_ROWS = 64
"""With fewer, a thread would wait for the weights."""
UP_SUMS = MOST_BLOCK_ROWS * PANEL
_ROW = 2 * UP_SUMS
"""In a thread's scratch, the sums are followed by one row of float32, and that by the operand."""


class Multiplication(NamedTuple):
    weight: Matrix
    gain: int
    norm_bias: int
    eps: float
    offset: float
    subtract_mean: int
    x: int
    residual: int
    y: int
    bias: int
    rows: int
    block_rows: int
    depth: int
    width: int
    digits: int
    """The operand's rows for each row of x. A second one holds what rounding to int8 took from the first."""
    scale: float
    activation: int
    gated: int
    float32_output: int


@inlined
def fill_row(floats: Address, depth: int, m: Matrix, words: Address, rows: int, like: Address, stored: Address) -> None:
    """One row, as `normalise` leaves it, of an operand that is [stretch, rows, PITCH words]."""
    store(floats, depth + -depth % LANES, 0.0)
    for first in range(0, depth, m.stretch):
        fill_operand(ahead(floats, first), min(m.stretch, depth - first), words, 0, like, stored)
        words = ahead(words, rows * PITCH)


@inlined
def sum_panel(
    words: Address, rows: int, count: int, m: Matrix, panel: int, sums: Address, like: Address, stored: Address,
    multiply: Any,
) -> None:  # fmt: skip
    """`count` of an operand's rows by one panel, over the whole depth."""
    for first in range(0, m.depth, m.stretch):
        values = at(m.values, stored, (panel * m.depth + first) * PANEL)
        scales = m.scales + (panel * m.blocks + first // m.block) * m.scale_bytes
        multiply(words, count, values, min(m.stretch, m.depth - first), sums, first > 0, like, scales, m.block)
        words = ahead(words, rows * PITCH)


@inlined
def _arrange(
    a: Multiplication, first_row: int, rows: int, operand: Address, floats: Address, like: Address, stored: Address
) -> None:
    for row in range(rows):
        x = at(a.x, like, (first_row + row) * a.depth)
        for column in range(a.depth, 2 * a.depth if row + 1 < rows else 0, 64 // bytes_of(like)):
            prefetch(x, column)
        normalise(x, a.depth, a.gain, a.norm_bias, a.eps, a.offset, a.subtract_mean, floats)
        for digit in range(a.digits):
            words = ahead(operand, (digit * rows + row) * PITCH)
            fill_row(floats, a.depth, a.weight, words, rows * a.digits, like, stored)


@inlined
def _biased(a: Multiplication, sums: Vector, column: int, stop: int, like: Address) -> Vector:
    return (sums + load_until(at(a.bias, like, 0), column, stop) if a.bias else sums) * a.scale


@inlined
def _finish(a: Multiplication, start: int, sums: Address, column: int, like: Address) -> Vector:
    value = _biased(a, load(sums, 0), column, a.width, like)
    if a.activation:
        value = activate(value, a.activation)
    if a.gated:
        value *= _biased(a, load(sums, UP_SUMS), a.width + column, 2 * a.width, like)
    return value + load_until(at(a.residual, like, start), column, a.width) if a.residual else value


@inlined
def multiply_panel(
    a: Multiplication, task: int, scratch: Address, like: Address, stored: Address, multiply: Any
) -> None:
    """One block of rows by one panel, or by a gate's panel and its partner."""
    panels = -(-a.width // PANEL)
    block, panel = divmod(task, panels)
    first_row, operand = block * a.block_rows, ahead(scratch, _ROW + a.depth + -a.depth % PANEL + LANES)
    rows, y_bytes = min(a.block_rows, a.rows - first_row), 4 if a.float32_output else bytes_of(like)
    if scratch[-1] != block + 1:
        scratch[-1] = block + 1
        _arrange(a, first_row, rows, operand, ahead(scratch, _ROW), like, stored)
    for row in range(first_row, first_row + rows):
        for byte in range(0, PANEL * y_bytes, 64):
            prefetch_to_write(int64s(a.y + (row * a.width + panel * PANEL) * y_bytes + byte), 0)
    for half in range(1 + a.gated):
        count, sums = rows * a.digits, ahead(scratch, half * UP_SUMS)
        sum_panel(operand, count, count, a.weight, half * panels + panel, sums, like, stored, multiply)
    for index in range(0, rows * PANEL * (a.digits - 1), LANES):
        store(scratch, index, load(scratch, index) + load(scratch, rows * PANEL + index))
    for lane in range(0, min(PANEL, a.width - panel * PANEL), LANES):
        column = panel * PANEL + lane
        for row in range(rows):
            start = (first_row + row) * a.width
            value = _finish(a, start, ahead(scratch, row * PANEL + lane), column, like)
            if a.float32_output:
                store_until(at(a.y, scratch, start), column, a.width, value)
            else:
                store_until(at(a.y, like, start), column, a.width, value)


def _multiply_panel(arguments: Address, task: int, scratch: Address, like: Address, stored: Address) -> None:
    multiply_panel(arguments[0], task, scratch, like, stored, multiply)


@lru_cache
def _block_rows(rows: int, most: int, multiple: int, threads: int) -> int:
    """If there are enough, each thread gets whole blocks, and so keeps the same rows from one call to the next."""
    blocks = -(-rows // most)
    blocks = max(blocks, min(blocks + -blocks % threads, rows // _FEWEST_BLOCK_ROWS))
    return min(-(-rows // (blocks * multiple)) * multiple, most)


class _PackedKernel(NativeKernel):
    @classmethod
    def matrix_layout(cls, op: Op, platform: Platform) -> Panels:
        return Panels.of(op, platform)


class Product(_PackedKernel):
    claims = (
        Claim(NORM.op, *NORM.honours, optional=True),
        Claim(Linear, "bias", "scale", "float32_output", "quantization"),
        Claim(GatedActivation, "activation", optional=True),
        Claim(PlainActivation, "activation", optional=True),
        Claim(Add, optional=True),
    )
    function: Any = _multiply_panel
    rows_at_once = 1
    """Its multiplier may run past the last row, up to a multiple of this."""

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        _, linear, gated, plain, add = ops
        yield from width_objections(linear.in_features)
        yield from quantization_objections(linear)
        if gated and gated.width % PANEL:
            yield f"fuses a gated activation only if its width is a multiple of {PANEL}"
        if gated and plain:
            yield "fuses only one activation"
        if linear.float32_output and (gated or plain or add):
            yield "fuses nothing after a float32 output"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        _, linear, gated, plain, _ = ops
        activation, depth = gated or plain, linear.in_features
        self._task = self.task(type(self).function, Multiplication, stored_dtype(linear))
        self._matrix = Matrix.shaped(linear, depth)
        self._width = activation.width if activation else linear.out_features
        # Rounding the inputs of the logits would cost a quarter of all that int8 loses, and they have few rows.
        digits = 2 if linear.float32_output and self.matrix_layout(linear, platform).group == 4 else 1
        room = (SCRATCH_FLOATS - _ROW - depth - 2 * PANEL) // PITCH - self.rows_at_once
        self._most_rows = min(MOST_BLOCK_ROWS, room // self._matrix.stretches) // digits
        self._panel_bytes = self._matrix.depth * PANEL * stored_dtype(linear).itemsize
        self._spec = (
            depth, self._width, digits, linear.scale, ACTIVATIONS[activation and activation.activation], bool(gated),
            linear.float32_output,
        )  # fmt: skip

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        x, residual = tensors[-1].data_ptr(), tensors[0].data_ptr() if steps[4] else 0
        rows = tensors[-1].shape[0]
        # One thread may read x after another has begun to write.
        y = tensors[0] if residual not in (0, x) else self.team.empty((rows, self._width), self.ops[1].output_dtype)
        matrix, block_rows = (
            self._matrix.holding(steps[1].weights["weight"]),
            _block_rows(rows, self._most_rows, self.rows_at_once, self.team.threads),
        )
        arguments = (
            *matrix, *norm_arguments(steps[0]), x, residual, y.data_ptr(), weight_address(steps[1], "bias"),
            rows, block_rows, *self._spec,
        )  # fmt: skip
        stream = (matrix[0], self._panel_bytes) if rows <= block_rows else (0, 0)
        self.team.run(self._task.call(-(-rows // block_rows) * -(-self._width // PANEL), arguments, stream))
        return (y,)


class Tokens(NamedTuple):
    table: Matrix
    ids: int
    y: int
    width: int
    unit: float
    """What a loaded value is multiplied by, beside its scale."""


def _look_up(arguments: Address, row: int, scratch: Address, like: Address, stored: Address) -> None:
    a, m, group = arguments[0], arguments[0].table, group_of(stored, like)
    panel, lane = divmod(int64s(a.ids)[row], PANEL)
    values, y = at(m.values, stored, panel * m.depth * PANEL + lane * group), at(a.y, like, row * a.width)
    for first in range(0, a.width, LANES):
        for column in range(first, min(first + LANES, a.width)):
            value = scalar(values, column // group * group * PANEL + column % group)
            scratch[column - first] = value - math.copysign(BYTE_BIAS, value) if group == 4 else value
        scales = scales_at(m.scales + (panel * m.blocks + first // m.block) * m.scale_bytes, stored)
        store_until(y, first, a.width, load(scratch, 0) * (scalar(scales, lane) * a.unit if m.scales else 1.0))


class Lookup(_PackedKernel):
    """Reads rows out of panels, so that a tied head needs no second copy."""

    claims = (Claim(Embedding, "quantization"),)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        yield from quantization_objections(ops[0])

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        [op], stored = ops, stored_dtype(ops[0])
        self._task, self._matrix = self.task(_look_up, Tokens, stored), Matrix.shaped(op, op.width)
        self._spec = op.width, FLOAT8_UNIT if stored.is_floating_point else 1.0

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [ids], table = tensors, self._matrix.holding(steps[0].weights["weight"])
        y = self.team.empty((ids.shape[0], self.ops[0].width), self.dtype)
        self.team.run(self._task.call(ids.shape[0], (*table, ids.data_ptr(), y.data_ptr(), *self._spec)))
        return (y,)
