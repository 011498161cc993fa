"""Which steps are replayed, and their recordings."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.engine.answer import Answer
from polyport.engine.capacity import Capacity
from polyport.engine.inputs import PROMPT_SEQUENCES, InputBuilder, StepInputs, StepShape
from polyport.engine.scheduler import Schedule
from polyport.layers.model import Model
from polyport.platform import Platform
from polyport.progress import progress_bar
from polyport.recording import Recording


class Replay(NamedTuple):
    model: Recording
    choice: Recording
    """The head and the sampler. They are apart, since some requests read or adjust the logits between them."""


class Replays:
    def __init__(
        self,
        model: Model,
        choose: Callable[[Batch, Tensor, StepInputs], Tensor],
        inputs: InputBuilder,
        platform: Platform,
        capacity: Capacity,
        enabled: bool,
    ) -> None:
        self._model, self._choose, self._inputs = model, choose, inputs
        self._made: dict[StepShape, Replay] = {}
        sizes = sorted({min(size, capacity.sequences) for size in platform.replay_sizes})
        shapes = [StepShape(RowKind.DECODE, size, size) for size in sizes]
        # A fresh prompt is also a continued one, with nothing cached.
        prompt_sizes = [size for size in platform.prompt_replay_sizes if size <= capacity.rows]
        shapes += [StepShape(RowKind.CONTINUED, size, PROMPT_SEQUENCES) for size in prompt_sizes]
        self._shapes: list[StepShape] = []
        if enabled and shapes:
            self._recorder = platform.recorder()
            self._shapes = list(filter(self._worth_recording, shapes))

    def shape_for(self, schedule: Schedule[Answer]) -> StepShape | None:
        """The smallest recorded shape that the step fits."""
        kind, rows, chunks = RowKind.DECODE, len(schedule.decodes), schedule.chunks
        if chunks:
            unusual = any(not chunk.samples or chunk.sequence.scores_prompt for chunk in chunks)
            if rows or unusual or len(chunks) >= PROMPT_SEQUENCES:
                return None
            kind, rows = RowKind.CONTINUED, sum(chunk.stop - chunk.start for chunk in chunks)
        return next((shape for shape in self._shapes if shape.rows >= rows and shape.kind is kind), None)

    def get(self, shape: StepShape) -> Replay:
        """Recording uses the step's buffers, so call this before building the step's own inputs."""
        if shape not in self._made:
            inputs = self._inputs.build(Schedule(), shape)
            model = Recording(self._recorder, self._model, inputs.batch)
            choice = Recording(self._recorder, lambda batch: self._choose(batch, model.output, inputs), inputs.batch)
            self._made[shape] = Replay(model, choice)
        return self._made[shape]

    def record_all(self) -> None:
        """Largest first, so that the others fit in its memory."""
        with progress_bar("Recording steps", len(self._shapes), "size") as bar:
            for shape in sorted(self._shapes, key=lambda shape: -shape.rows):
                inputs = self._inputs.build(Schedule(), shape)
                self._choose(inputs.batch, self._model(inputs.batch), inputs)
                self.get(shape)
                bar.update()

    def _worth_recording(self, shape: StepShape) -> bool:
        """A kernel between segments costs a copy, and keeps its memory for good."""
        kernels = [kernel for chain in self._model.chains() for kernel, *_ in chain.kernels(shape.kind, shape.rows)]
        working = [kernel for kernel in kernels if not all(op is None or op.free for op in kernel.ops)]
        recorded = sum(kernel.is_recorded_by(self._recorder.mechanism) for kernel in working)
        return 2 * recorded > len(working) if shape.kind is RowKind.DECODE else recorded == len(working)
