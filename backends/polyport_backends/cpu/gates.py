"""Elementwise products with a gate or a weight."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Gate, Scale, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.cpu.kernel import NativeKernel, weight_address
from polyport_backends.cpu.rowwise import RowKernel, normalise, width_objections
from polyport_backends.cpu.vectors import LANES, Address, at, load, load_until, sigmoid, store_until


class Gating(NamedTuple):
    gate: int
    gate_row: int
    x: int
    y: int
    heads: int
    dim: int
    silu: int
    gain: int
    eps: float


def _gate_row(arguments: Address, row: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    for head in range(a.heads):
        gates, start = at(a.gate, like, row * a.gate_row + head * a.dim), (row * a.heads + head) * a.dim
        normalise(at(a.x, like, start), a.dim, a.gain, 0, a.eps, 0.0, 0, scratch)
        for channel in range(0, a.dim, LANES):
            gate = load_until(gates, channel, a.dim)
            value = load(scratch, channel) * sigmoid(gate)
            store_until(at(a.y, like, start), channel, a.dim, value * gate if a.silu else value)


class ApplyGate(NativeKernel):
    claims = (Claim(Gate, "activation", "eps"),)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        yield from width_objections(ops[0].head_dim)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._task = self.task(_gate_row, Gating)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [op], (gate, x) = self.ops, tensors
        y = self.team.empty(x.shape, self.dtype)
        gating = Gating(
            gate.data_ptr(), gate.stride(0), x.data_ptr(), y.data_ptr(), op.heads, op.head_dim,
            op.activation == "silu", weight_address(steps[0]), op.eps or 0.0,
        )  # fmt: skip
        self.team.run(self._task.call(x.shape[0], gating))
        return (y,)


def _scale_row(arguments: Address, row: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    x, y, gain = at(a.x, like, row * a.width), at(a.y, like, row * a.width), at(a.gain, like, 0)
    for column in range(0, a.width, LANES):
        store_until(y, column, a.width, load_until(x, column, a.width) * (1 + load_until(gain, column, a.width)))


class ApplyScale(RowKernel):
    claims = (Claim(Scale),)
    function = _scale_row

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        return self.each_row(tensors[0], 0, weight_address(steps[0]))
