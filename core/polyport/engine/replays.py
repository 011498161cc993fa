"""Which steps are replayed, and their recordings."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from polyport.batch import Batch, RowKind
from polyport.engine.answer import Answer
from polyport.engine.capacity import Capacity
from polyport.engine.inputs import PROMPT_SEQUENCES, InputBuilder, StepInputs, StepShape
from polyport.engine.scheduler import Schedule
from polyport.layers.chain import Chain
from polyport.layers.model import Model
from polyport.platform import Platform
from polyport.progress import progress_bar
from polyport.recording import Recording
from polyport.registry.kernel import Kernel
from polyport.vision.tower import Tower


class Replay(NamedTuple):
    model: Recording
    choice: Recording | None
    """The head and the sampler. They are apart, since some requests read or adjust the logits between them."""


class Replays:
    """The recordings of one function, which runs the chains of `module`."""

    def __init__(
        self,
        run: Callable[[Batch], Tensor],
        module: nn.Module,
        inputs: InputBuilder,
        platform: Platform,
        capacity: Capacity,
        kinds: RowKind,
        choose: Callable[[Batch, Tensor, StepInputs], Tensor] | None = None,
    ) -> None:
        self._run, self._choose, self._inputs = run, choose, inputs
        self._chains = _chains(module)
        self._warms = platform.records_at_start
        self._made: dict[StepShape, Replay] = {}
        shapes = [
            StepShape(kind, size, size)
            for kind, most in ((RowKind.DECODE, capacity.sequences), (RowKind.VERIFY, capacity.verify_rows))
            for size in sorted({min(size, most) for size in platform.replay_sizes})
            if size > (kind is RowKind.VERIFY)
        ]
        # A fresh prompt is also a continued one, with nothing cached.
        prompt_sizes = [size for size in platform.prompt_replay_sizes if PROMPT_SEQUENCES < size <= capacity.rows]
        shapes += [StepShape(RowKind.CONTINUED, size, PROMPT_SEQUENCES) for size in prompt_sizes]
        self._takes_adapters = bool(capacity.adapters) and isinstance(module, Model)
        most_adapted = capacity.replayed_adapter_rows * self._takes_adapters
        shapes += [shape._replace(adapted=True) for shape in shapes if shape.rows <= most_adapted]
        self.reads_shared = isinstance(module, Model) and any(
            self._reads_shared(StepShape(kind, capacity.sequences, capacity.sequences))
            for kind in (RowKind.DECODE, RowKind.DECODE | RowKind.PROMPT)
        )
        if self.reads_shared:
            decoding = [shape for shape in shapes if shape.kind is RowKind.DECODE and shape.rows > 1]
            shapes += [shape._replace(shared=True) for shape in decoding if self._reads_shared(shape)]
        self.shapes = [shape for shape in shapes if shape.kind in kinds]
        if self.shapes:
            self._recorder = platform.recorder()
            self.shapes = list(filter(self._worth_recording, self.shapes))

    def shape_for(self, schedule: Schedule[Answer]) -> StepShape | None:
        rows, chunks = len(schedule.decodes) + schedule.drafts, schedule.chunks
        adapted = self._takes_adapters and schedule.is_adapted
        if not chunks:
            shape = self.fitting(RowKind.VERIFY if schedule.drafts else RowKind.DECODE, rows, adapted)
            sharing = shape._replace(shared=True) if shape and schedule.shared else None
            return sharing if sharing and sharing in self.shapes else shape
        unusual = any(not chunk.samples or chunk.sequence.scores_prompt for chunk in chunks)
        if rows or unusual or len(chunks) >= PROMPT_SEQUENCES:
            return None
        return self.fitting(RowKind.CONTINUED, sum(chunk.stop - chunk.start for chunk in chunks), adapted)

    def fitting(self, kind: RowKind, rows: int, adapted: bool = False) -> StepShape | None:
        """The smallest recorded shape that holds these rows."""
        fits = (each for each in self.shapes if each.kind is kind and each.rows >= rows and each.adapted == adapted)
        return next(fits, None)

    def get(self, shape: StepShape) -> Replay:
        """Recording uses the step's buffers, so call this before building the step's own inputs."""
        if shape not in self._made:
            if self._warms:
                self._run_plainly(shape)
            inputs, choose = self._inputs.build(Schedule(), shape), self._choose
            model = Recording(self._recorder, self._run, inputs.batch)
            choice = choose and Recording(
                self._recorder, lambda batch: choose(batch, model.output, inputs), inputs.batch
            )
            self._made[shape] = Replay(model, choice or None)
        return self._made[shape]

    def record(self, function: Callable[[Batch], Tensor], batch: Batch) -> Recording:
        """Another part of a replayed step."""
        return Recording(self._recorder, function, batch)

    def record_all(self) -> None:
        """Largest first, so that the others fit in its memory. Shapes with sharing wait until a step needs them."""
        shapes = sorted(self.shapes, key=lambda shape: -shape.rows)
        if sharing := next((shape for shape in shapes if shape.shared), None):
            self._run_plainly(sharing)
        shapes = [shape for shape in shapes if not shape.shared]
        with progress_bar("Recording steps", len(shapes), "size") as bar:
            for shape in shapes:
                self.get(shape)
                bar.update()

    def _run_plainly(self, shape: StepShape) -> None:
        """On padding alone. It compiles and loads the kernels, which a capture must not do."""
        inputs = self._inputs.build(Schedule(), shape)
        hidden = self._run(inputs.batch)
        if self._choose:
            self._choose(inputs.batch, hidden, inputs)

    def _kernels(self, shape: StepShape) -> list[Kernel]:
        return [kernel for chain in self._chains for kernel, *_ in chain.kernels(shape.kind, shape.rows, shape.adapted)]

    def _reads_shared(self, shape: StepShape) -> bool:
        return any(kernel.reads_shared_once for kernel in self._kernels(shape))

    def _worth_recording(self, shape: StepShape) -> bool:
        """A kernel between segments costs a copy, and keeps its memory for good."""
        kernels = self._kernels(shape)
        working = [
            kernel for kernel in kernels if not all(op is None or op.free or not op.needs_kernel for op in kernel.ops)
        ]
        recorded = sum(kernel.is_recorded_by(self._recorder.mechanism) for kernel in working)
        return recorded == len(working) if shape.kind in RowKind.PROMPT else 2 * recorded > len(working)


def _chains(module: nn.Module) -> list[Chain]:
    """A tower runs before a step, not in it."""
    if isinstance(module, Chain):
        return [module]
    return [chain for child in module.children() if not isinstance(child, Tower) for chain in _chains(child)]
