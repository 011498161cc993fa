"""A mixture of experts in six calls: route, group, arrange, expand, contract and combine.

A pair is a row and one of its experts. Pairs are sorted by expert and cut into blocks, each of which is multiplied as
a linear layer's rows are. Only native code knows how many blocks there are, so the tasks cover the most there can be.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from polyport.batch import Batch
from polyport.ops import Add, Experts, Op, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport.weights import Shape
from polyport_backends.cpu.kernel import NativeKernel, address, stored_dtype
from polyport_backends.cpu.operands import PITCH, fill_operand
from polyport_backends.cpu.panels import PANEL, Matrix, Panels, quantization_objections
from polyport_backends.cpu.products import MOST_BLOCK_ROWS, UP_SUMS, fill_row, sum_panel
from polyport_backends.cpu.rowwise import ACTIVATIONS, activate, normalise, width_objections
from polyport_backends.cpu.tiles import multiply
from polyport_backends.cpu.vectors import (
    INFINITY,
    LANES,
    LOG2_E,
    Address,
    ahead,
    at,
    exp2,
    if_less,
    int32s,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_until,
    maximum,
    sigmoid,
    splat,
    store,
    store_until,
)
from polyport_platforms.cpu.native import inlined

_LOWEST = -3e38
"""Stands for NaN and -inf among the logits, so that -inf can mark the experts that are taken."""


@dataclass(frozen=True)
class StackedPanels(Panels):
    """Matrices of `size` values each, one below the other. Each starts a panel of its own."""

    size: int

    def pack(self, dense: Tensor) -> Tensor:
        height = self.size // dense.shape[1]
        if height % PANEL:
            dense = functional.pad(dense.unflatten(0, (-1, height)), (0, 0, 0, -height % PANEL)).flatten(0, 1)
        return super().pack(dense)

    def unpack(self, packed: Tensor, shape: Shape) -> Tensor:
        return self.rows(packed, shape, torch.arange(shape[0]))

    def rows(self, packed: Tensor, shape: Shape, indices: Tensor) -> Tensor:
        height = self.size // shape[1]
        return super().rows(packed, shape, indices + indices // height * (-height % PANEL))


class Mixture(NamedTuple):
    x: int
    logits: int
    shared: int
    y: int
    gate_up: Matrix
    down: Matrix
    places: int
    """int32 [rows, top_k]: first each pair's expert, and once they are grouped, its place among the sorted pairs."""
    shares: int
    ends: int
    """int32 [experts]."""
    blocks: int
    """int32: their count, and then each one's expert, first place and count of pairs."""
    operand: int
    inner_operand: int
    outputs: int
    """[panel, place, PANEL]."""
    pairs: int
    most_blocks: int
    width: int
    inner: int
    experts: int
    top_k: int
    activation: int
    renormalise: int
    add: int


@inlined
def _logits(a: Mixture, row: int, scratch: Address) -> Address:
    return at(a.logits, scratch, row * (a.experts + (a.shared != 0)))


def _route_row(arguments: Address, row: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    chosen, shares = ahead(int32s(a.places), row * a.top_k), at(a.shares, scratch, row * a.top_k)
    for first in range(0, a.experts, LANES):
        logits = maximum(splat(_LOWEST), load_until(_logits(a, row, scratch), first, a.experts))
        store(scratch, first, if_less(lane_numbers(), a.experts - first, logits, -INFINITY))
    for rank in range(a.top_k):
        peaks, places = splat(-INFINITY), splat(0.0)
        for first in range(0, a.experts, LANES):
            peaks, places = maximum(peaks, load(scratch, first)), if_less(peaks, load(scratch, first), first, places)
        shares[rank] = lane_max(peaks)
        chosen[rank] = int(-lane_max(if_less(peaks, shares[rank], -INFINITY, 0 - places - lane_numbers())))
        scratch[chosen[rank]] = -INFINITY
    peak, total = shares[0], 0.0
    for first in range(0, 0 if a.renormalise else a.experts, LANES):
        total += lane_sum(exp2((load(scratch, first) - peak) * LOG2_E))
    for rank in range(a.top_k):
        shares[rank] = math.exp(shares[rank] - peak)
        total += shares[rank]
    for rank in range(a.top_k):
        shares[rank] /= total


def _group_pairs(arguments: Address, task: int, scratch: Address, like: Address) -> None:
    """A counting sort."""
    a = arguments[0]
    places, ends, blocks = int32s(a.places), int32s(a.ends), int32s(a.blocks)
    for expert in range(a.experts):
        ends[expert] = 0
    for pair in range(a.pairs):
        ends[places[pair]] += 1
    start = blocks[0] = 0
    for expert in range(a.experts):
        count, ends[expert] = ends[expert], start
        parts = -(-count // MOST_BLOCK_ROWS)
        for part in range(parts):
            block, first = ahead(blocks, 1 + 3 * blocks[0]), count * part // parts
            block[0], block[1], block[2] = expert, start + first, count * (part + 1) // parts - first
            blocks[0] += 1
        start += count
    for pair in range(a.pairs):
        expert = places[pair]
        places[pair] = ends[expert]
        ends[expert] += 1


def _arrange_row(arguments: Address, row: int, scratch: Address, like: Address, stored: Address) -> None:
    a = arguments[0]
    for pair in range(row * a.top_k, (row + 1) * a.top_k):
        normalise(at(a.x, like, row * a.width), a.width, 0, 0, 0.0, 0.0, 0, scratch)
        words = at(a.operand, scratch, int32s(a.places)[pair] * PITCH)
        fill_row(scratch, a.width, a.gate_up, words, a.pairs, like, stored)


@inlined
def _block(a: Mixture, slot: int) -> tuple[int, int, int]:
    """The blocks are spread evenly over the slots, and so over the threads. A slot between them has no pairs."""
    blocks = int32s(a.blocks)
    index = slot * blocks[0] // a.most_blocks
    block = ahead(blocks, 1 + 3 * index)
    return block[0], block[1], block[2] * ((slot + 1) * blocks[0] // a.most_blocks - index)


@inlined
def expand_panel(a: Mixture, task: int, scratch: Address, like: Address, stored: Address, multiply: Any) -> None:
    """One block by a gate's panel and its partner, straight into the operand of the second product."""
    panels = -(-a.inner // PANEL)
    (expert, first, count), panel = _block(a, task // panels), task % panels
    for half in range(2 if count else 0):
        words, own = at(a.operand, scratch, first * PITCH), (2 * expert + half) * panels + panel
        sum_panel(words, a.pairs, count, a.gate_up, own, ahead(scratch, half * UP_SUMS), like, stored, multiply)
    stretch, column = divmod(panel * PANEL, a.down.stretch)
    for row in range(count):
        sums = ahead(scratch, row * PANEL)
        for lane in range(0, PANEL, LANES):
            store(sums, lane, activate(load(sums, lane), a.activation) * load(sums, UP_SUMS + lane))
        words = at(a.inner_operand, scratch, (stretch * a.pairs + first + row) * PITCH)
        fill_operand(sums, PANEL, words, column, like, stored)


@inlined
def contract_panel(a: Mixture, task: int, scratch: Address, like: Address, stored: Address, multiply: Any) -> None:
    panels = -(-a.width // PANEL)
    (expert, first, count), panel = _block(a, task // panels), task % panels
    if count:
        words = at(a.inner_operand, scratch, first * PITCH)
        sum_panel(words, a.pairs, count, a.down, expert * panels + panel, scratch, like, stored, multiply)
    for index in range(0, count * PANEL, LANES):
        store(at(a.outputs, like, (panel * a.pairs + first) * PANEL), index, load(scratch, index))


def _expand_panel(arguments: Address, task: int, scratch: Address, like: Address, stored: Address) -> None:
    expand_panel(arguments[0], task, scratch, like, stored, multiply)


def _contract_panel(arguments: Address, task: int, scratch: Address, like: Address, stored: Address) -> None:
    contract_panel(arguments[0], task, scratch, like, stored, multiply)


def _combine_panel(arguments: Address, panel: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    outputs = at(a.outputs, like, panel * a.pairs * PANEL)
    for row in range(a.pairs // a.top_k):
        y, shared = at(a.y, like, row * a.width), at(a.shared, like, row * a.width)
        for column in range(panel * PANEL, min((panel + 1) * PANEL, a.width), LANES):
            total = load_until(y, column, a.width) if a.add else splat(0.0)
            if a.shared:
                total += load_until(shared, column, a.width) * sigmoid(splat(_logits(a, row, scratch)[a.experts]))
            for pair in range(row * a.top_k, (row + 1) * a.top_k):
                total += at(a.shares, scratch, pair)[0] * load(outputs, int32s(a.places)[pair] * PANEL + column % PANEL)
            store_until(y, column, a.width, total)


class MixExperts(NativeKernel):
    claims = (Claim(Experts, "activation", "renormalise", "shared", "quantization"), Claim(Add, optional=True))
    products: tuple[Any, Any] = (_expand_panel, _contract_panel)
    rows_at_once = 0
    """Its multiplier may read this many rows past the last."""

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        yield from width_objections(max(ops[0].experts, ops[0].width))
        yield from quantization_objections(ops[0])
        if ops[0].quantization and (ops[0].width % PANEL or ops[0].inner % PANEL):
            yield f"takes 8-bit experts only if their sizes are multiples of {PANEL}"

    @classmethod
    def matrix_layout(cls, op: Op, platform: Platform) -> StackedPanels:
        assert isinstance(op, Experts)
        return StackedPanels.of(op, platform, op.width * op.inner)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        op = ops[0]
        self._tasks = [
            *(self.task(function, Mixture) for function in (_route_row, _group_pairs)),
            *(self.task(function, Mixture, stored_dtype(op)) for function in (_arrange_row, *self.products)),
            self.task(_combine_panel, Mixture),
        ]
        self._matrices = {"gate_up": Matrix.shaped(op, op.width), "down": Matrix.shaped(op, op.inner)}

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        (op, add), (x, logits) = self.ops, tensors[-2:]
        rows, pairs = x.shape[0], x.shape[0] * op.top_k
        most_blocks = min(op.experts, pairs) + pairs // MOST_BLOCK_ROWS
        panels, inner_panels = -(-op.width // PANEL), -(-op.inner // PANEL)
        y = tensors[0] if add else self.team.empty(x.shape, self.dtype)
        operands = [(each.stretches * pairs + self.rows_at_once) * PITCH for each in self._matrices.values()]
        # The first operand is done with by the time that the outputs are written, so they take its place.
        operands[0] = max(operands[0], panels * pairs * PANEL * self.dtype.itemsize // 4)
        words = [pairs, pairs, op.experts, 1 + 3 * most_blocks, *operands]
        buffers = [self.team.empty((count,), torch.int32) for count in words]
        mixture = (
            *map(address, (x, logits, tensors[-3] if op.shared else None, y)),
            *(word for name, each in self._matrices.items() for word in each.holding(steps[0].weights[name])),
            *map(address, (*buffers, buffers[-2])), pairs, most_blocks, op.width, op.inner, op.experts, op.top_k,
            ACTIVATIONS[op.activation], op.renormalise, bool(add),
        )  # fmt: skip
        counts = (rows, 1, rows, most_blocks * inner_panels, most_blocks * panels, panels)
        self.team.run(*(task.call(count, mixture) for task, count in zip(self._tasks, counts, strict=True)))
        return (y,)
