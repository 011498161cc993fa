"""Record a step once, and replay it without Python between its kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from torch import Tensor

from polyport.registry.kernel import DEVICE_GRAPH

if TYPE_CHECKING:
    from polyport.batch import Batch
    from polyport.registry.kernel import Kernel, Steps

_T = TypeVar("_T")


class Recorder(Protocol):
    """A platform's way to capture kernels instead of running them."""

    mechanism: str
    """Kernels that list this in `recorded_by` can be captured."""

    def begin(self) -> None:
        """Start a segment."""

    def end(self) -> Callable[[Batch], None]:
        """Finish the segment, and return what runs it for a batch. Its memory stays valid while that lives."""


def holds_torch_calls(recorder: Recorder) -> bool:
    """Other recorders capture only their own backends' kernels."""
    return recorder.mechanism == DEVICE_GRAPH


class Recording(Generic[_T]):
    """Captured segments, with the kernels that cannot be captured run between them.

    A replay reads the tensors of the recorded batch, so the caller must put each new batch at the same addresses.
    """

    def __init__(self, recorder: Recorder, function: Callable[[Batch], _T], batch: Batch) -> None:
        self._recorder, self._batch = recorder, batch
        self._actions: list[Callable[[Batch], object]] = []
        self._host_plans: dict[tuple[Kernel, Batch], Any] = {}
        try:
            recorder.begin()
            # Kept, because the segments read the plans that it holds.
            self._planned = replace(batch, recording=self)
            self.output = function(self._planned)
        finally:
            self._actions.append(recorder.end())

    def replay(self, batch: Batch) -> _T:
        for action in self._actions:
            action(batch)
        return self.output

    def add_call(self, function: Callable[[], object]) -> None:
        """Torch calls that work in place, on tensors that never move."""
        if holds_torch_calls(self._recorder):
            function()
        else:
            with self._paused():
                self._actions.append(lambda _batch: function())

    def add(self, kernel: Kernel, steps: Steps, batch: Batch, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        if not kernel.is_recorded_by(self._recorder.mechanism):
            return self._add_between_segments(kernel, steps, batch, inputs)
        if not kernel.replans:
            return kernel.run(batch.plan(kernel), steps, *inputs)
        if (kernel, batch) not in self._host_plans:
            with self._paused():
                plan = self._host_plans[kernel, batch] = kernel.replan(batch, None)
            self._actions.append(lambda current: kernel.replan(_like(batch, current), plan))
        return kernel.run(self._host_plans[kernel, batch], steps, *inputs)

    def _add_between_segments(
        self, kernel: Kernel, steps: Steps, batch: Batch, inputs: list[Tensor]
    ) -> tuple[Tensor, ...]:
        with self._paused():
            outputs = kernel.run(replace(batch, recording=None).plan(kernel), steps, *inputs)

        def run_again(current: Batch) -> None:
            plan = _like(batch, current).plan(kernel)
            for fixed, fresh in zip(outputs, kernel.run(plan, steps, *inputs), strict=True):
                fixed.copy_(fresh)

        self._actions.append(run_again)
        return outputs

    @contextmanager
    def _paused(self) -> Iterator[None]:
        try:
            self._actions.append(self._recorder.end())
            self._actions[-1](self._batch)  # so that what follows sees real inputs
            yield
        finally:
            self._recorder.begin()


def _like(recorded: Batch, current: Batch) -> Batch:
    return current.select() if recorded.is_selection else current
