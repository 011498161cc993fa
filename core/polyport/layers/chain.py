"""A composite op: a short sequence of steps, which binding covers with kernels."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from polyport.batch import Batch, RowKind
from polyport.ops import Op, Step
from polyport.registry.kernel import Kernel, Steps, line_up
from polyport.registry.rules import Phase
from polyport.tracing import run_chain, serial_number


class Call(NamedTuple):
    kernel: Kernel
    span: range
    """The steps that it runs."""
    inputs: int
    """How many tensors it takes from the stack."""


class Leg(NamedTuple):
    """Steps of a spread chain between two changes in the count of rows."""

    chain: "Chain"
    share: tuple[int, int] | None
    """This rank's place and the count of places, if it has only its own rows here."""


class Chain(nn.Module):
    def __init__(self, *steps: Step) -> None:
        super().__init__()
        self.steps, self._serial = steps, serial_number(self)
        self._twin: tuple[Chain, ...] = ()
        """In a tuple, or torch would list it among the model's modules."""
        self.legs: list[Leg] = []
        self._spread_above = 0
        self._band_starts: list[int] = []
        self._table: dict[tuple[RowKind, int], list[tuple[Kernel, Steps, int]]] = {}

    @property
    def ops(self) -> tuple[Op, ...]:
        return tuple(step.op for step in self.steps)

    def adapt(self, twin: "Chain") -> None:
        """The twin runs in its place, in steps where any row has an adapter."""
        self._twin = (twin,)

    def spread(self, legs: list[Leg], above: int) -> None:
        """In a step with more rows than this, the legs run in its place, with the rows shared out among ranks."""
        self.legs, self._spread_above = legs, above

    def append(self, step: Step) -> None:
        self.steps += (step,)
        if self.legs:
            self.legs.append(Leg(Chain(step), None))

    def install(self, table: Mapping[Phase, Sequence[Call]]) -> None:
        self._band_starts = sorted({phase.rows.start for phase in table})
        lined_up = {
            call: (call.kernel, line_up(call.kernel.ops, self.steps[call.span.start : call.span.stop]), call.inputs)
            for call in set().union(*table.values())
        }
        self._table = {
            (kinds, rows.start): [lined_up[call] for call in calls] for (kinds, rows), calls in table.items()
        }

    def kernels(self, kinds: RowKind, rows: int, adapted: bool = False) -> list[tuple[Kernel, Steps, int]]:
        """The table's entry for a step."""
        if adapted and self._twin:
            return self._twin[0].kernels(kinds, rows)
        return self._table[kinds, self._band_starts[bisect_right(self._band_starts, rows) - 1]]

    def run(self, batch: Batch, *tensors: Tensor) -> list[Tensor]:
        """The stack after the last step. Inputs may be overwritten, where an op allows it."""
        stack = list(tensors)
        if not (self.legs and batch.rows > self._spread_above):
            return self._work(batch, stack, tensors[0].shape[0])
        for chain, share in self.legs:
            chain._work(batch.for_own_rows(share), stack, stack[-1].shape[0])
        return stack

    def _work(self, batch: Batch, stack: list[Tensor], rows: int) -> list[Tensor]:
        for kernel, steps, count in self.kernels(batch.kind, rows, batch.adapters is not None):
            stack[-count:] = batch.run(kernel, steps, stack[-count:])
        return stack

    def forward(self, batch: Batch, *tensors: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return run_chain(self._serial, batch.serial, list(tensors))
        return self.run(batch, *tensors)[-1]
