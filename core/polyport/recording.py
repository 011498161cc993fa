"""Record a step once, and replay it without Python between its kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from polyport.batch import Batch
    from polyport.registry.kernel import Kernel, Steps


class Recorder(Protocol):
    """A platform's way to capture kernels instead of running them."""

    mechanism: str
    """Kernels that list this in `recorded_by` can be captured."""

    def begin(self) -> None:
        """Start a segment."""

    def end(self) -> Callable[[], None]:
        """Finish the segment, and return what runs it. The memory that it uses stays valid while that lives."""


class Recording:
    """Captured segments, with the kernels that cannot be captured run between them.

    A replay reads the tensors of the recorded batch, so the caller must put each new batch at the same addresses.
    """

    def __init__(self, recorder: Recorder, function: Callable[[Batch], Tensor], batch: Batch) -> None:
        self._recorder = recorder
        self._batch = batch
        self._actions: list[Callable[[Batch], None]] = []
        recorder.begin()
        try:
            # Kept, because the segments read the plans that it holds.
            self._planned = replace(batch, recording=self)
            self.output = function(self._planned)
        finally:
            self._end_segment()

    def replay(self, batch: Batch) -> Tensor:
        for action in self._actions:
            action(batch)
        return self.output

    def add(self, kernel: Kernel, steps: Steps, batch: Batch, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        if kernel.is_recorded_by(self._recorder.mechanism):
            return kernel.run(batch.plan(kernel), steps, *inputs)
        self._end_segment()
        try:
            self._actions[-1](self._batch)  # so that the kernel sees real inputs
            outputs = kernel.run(self._batch.plan(kernel), steps, *inputs)
        finally:
            self._recorder.begin()

        def run_again(current: Batch) -> None:
            for fixed, fresh in zip(outputs, kernel.run(current.plan(kernel), steps, *inputs), strict=True):
                fixed.copy_(fresh)

        self._actions.append(run_again)
        return outputs

    def _end_segment(self) -> None:
        segment = self._recorder.end()
        self._actions.append(lambda _: segment())
