"""Sending each sequence of a mixed batch to the kernel that was bound for its kind and length."""

from bisect import bisect_right
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Kernel, Ops, Steps, line_up
from polyport.registry.rules import Phase

Part = tuple[Kernel, tuple[slice, ...], Any]


class Router(Kernel):
    def __init__(self, ops: Ops, platform: Platform, kernels: dict[Phase, Kernel]) -> None:
        super().__init__(ops, platform)
        self._kernels = {(phase.kinds, phase.rows.start): kernel for phase, kernel in kernels.items()}
        self._band_starts = sorted({start for _, start in self._kernels})
        self.reads_shared_once = any(kernel.reads_shared_once for kernel in kernels.values())

    def is_recorded_by(self, mechanism: str) -> bool:
        """A recording fixes each sequence's kind, but not its length. So no kind may have two kernels."""
        routes = {(kind, kernel) for (kind, _), kernel in self._kernels.items()}
        is_fixed = len(routes) == len({kind for kind, _ in routes})
        return is_fixed and all(kernel.is_recorded_by(mechanism) and not kernel.replans for _, kernel in routes)

    def plan(self, batch: Batch) -> list[Part]:
        decodes = batch.kinds.count(RowKind.DECODE)
        kernels = [self._kernels[RowKind.DECODE, 1]] * decodes if decodes else []
        for kind, rows in zip(batch.kinds[decodes:], batch.host_query_lens[decodes:].tolist(), strict=True):
            kernels.append(self._kernels[kind, self._band_starts[bisect_right(self._band_starts, rows) - 1]])
        parts, first = [], 0
        for kernel, group in groupby(kernels):
            stop = first + len(list(group))
            part = batch if stop - first == batch.sequences else batch.part(first, stop)
            parts.append((kernel, self.ops[0].input_rows(batch, first, stop), part.plan(kernel)))
            first = stop
        return parts

    def run(self, plan: list[Part], steps: Steps, *tensors: Tensor) -> Tensors:
        results = [
            kernel.run(own_plan, line_up(kernel.ops, steps), *map(Tensor.__getitem__, tensors, rows))
            for kernel, rows, own_plan in plan
        ]
        if len(results) == 1:
            return results[0]
        with self.platform.between_kernels():
            return tuple(map(torch.cat, zip(*results, strict=True)))
