"""Which steps are replayed, and their recordings."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Generic, TypeVar

from torch import nn

from polyport.batch import Batch, RowKind
from polyport.engine.answer import Answer
from polyport.engine.capacity import Capacity
from polyport.engine.inputs import InputBuilder, StepInputs
from polyport.engine.schedule import Schedule
from polyport.engine.shapes import MIXED, StepShape, basic_shapes
from polyport.layers.chain import Chain
from polyport.layers.model import Model
from polyport.ops import Experts, Linear, Op
from polyport.platform import Platform
from polyport.progress import progress_bar
from polyport.recording import Recorder, Recording
from polyport.registry.kernel import Kernel
from polyport.vision.tower import Tower

_T = TypeVar("_T")
_U = TypeVar("_U")
_MOST_RARE_SHAPES = 96
"""Each keeps a few megabytes. After these, a step takes a larger shape that is recorded, or none."""


class Replays(Generic[_T]):
    """The recordings of one function, which runs the chains of `module`."""

    def __init__(
        self,
        run: Callable[[StepInputs, Batch], _T],
        module: nn.Module,
        inputs: InputBuilder,
        platform: Platform,
        capacity: Capacity,
        kinds: RowKind,
    ) -> None:
        self._run, self._inputs, self._platform = run, inputs, platform
        self._chains = _chains(module)
        self._made: dict[StepShape, Recording[_T]] = {}
        self._rare_left = _MOST_RARE_SHAPES
        is_model, kernels = isinstance(module, Model), cache(self._kernels)

        @cache
        def reads_shared(kind: RowKind, rows: int) -> bool:
            return is_model and any(kernel.reads_shared_once for kernel in kernels(kind, rows, False))

        @cache
        def worth_recording(kind: RowKind, rows: int, adapted: bool) -> bool:
            """A kernel between segments costs a copy, and keeps its memory for good."""
            working = kernels(kind, rows, adapted)
            recorded = sum(kernel.is_recorded_by(self.recorder.mechanism) for kernel in working)
            return recorded == len(working) if kind & RowKind.PROMPT else 2 * recorded > len(working)

        @cache
        def hides_launches(rows: int) -> bool:
            working = kernels(RowKind.CONTINUED, rows, False)
            flops = 2 * rows * sum(_weights_per_row(op) for each in working for op in each.ops)
            return flops > platform.launch_flops * len(working)

        shapes = [shape for shape in basic_shapes(platform, capacity) if shape.kind in kinds]
        shapes = [shape for shape in shapes if not (shape.is_long and hides_launches(shape.rows))]
        self._takes_adapters = bool(capacity.adapters) and is_model
        most_adapted = capacity.replayed_adapter_rows * self._takes_adapters
        shapes += [shape._replace(adapted=True) for shape in shapes if shape.rows <= most_adapted]
        self.reads_shared = any(reads_shared(kind, capacity.sequences) for kind in (RowKind.DECODE, MIXED))
        if self.reads_shared:
            decoding = [shape for shape in shapes if RowKind.DECODE in shape.kind and shape.decodes > 1]
            shapes += [shape._replace(shared=True) for shape in decoding if reads_shared(shape.kind, shape.rows)]
        self.shapes = [shape for shape in shapes if worth_recording(shape.kind, shape.rows, shape.adapted)]

    @cached_property
    def recorder(self) -> Recorder:
        return self._platform.recorder()

    @property
    def shapes(self) -> list[StepShape]:
        return self._shapes

    @shapes.setter
    def shapes(self, shapes: list[StepShape]) -> None:
        self._shapes = sorted(shapes, key=lambda shape: (shape.rows, shape.sequences))
        self._families = defaultdict[tuple[RowKind, bool, bool], list[StepShape]](list)
        for shape in self._shapes:
            self._families[shape.kind, shape.adapted, shape.shared].append(shape)

    def shape_for(self, schedule: Schedule[Answer]) -> StepShape | None:
        decodes, chunks = schedule.decode_rows, schedule.chunks
        adapted = self._takes_adapters and schedule.is_adapted
        if not chunks:
            step = StepShape(RowKind.VERIFY if schedule.drafts else RowKind.DECODE, decodes, decodes, 0, adapted)
        elif schedule.drafts or any(chunk.sequence.scores_prompt for chunk in chunks):
            return None
        else:
            rows = decodes + sum(chunk.stop - chunk.start for chunk in chunks)
            step = StepShape(MIXED if decodes else RowKind.CONTINUED, rows, decodes, len(chunks) + 1, adapted)
        shape, sharing = self.fitting(step), self.fitting(step._replace(shared=True)) if schedule.shared else None
        return sharing if sharing and not (shape and shape.rows < sharing.rows) else shape

    def fitting(self, step: StepShape) -> StepShape | None:
        """The smallest shape that holds both parts of this one."""
        kind, rows, decodes, prompts, adapted, shared = step
        for each in self._families[kind, adapted, shared]:
            fits = each.decodes >= decodes and each.prompts >= prompts and each.rows - each.decodes >= rows - decodes
            if fits and self._may_use(each):
                return each
        return None

    def get(self, shape: StepShape) -> Recording[_T]:
        """Recording uses the step's buffers, so call this before building the step's own inputs."""
        if shape not in self._made:
            self._made[shape] = self.record(self._run, shape)
            self._rare_left -= shape.is_rare
        return self._made[shape]

    def record(self, function: Callable[[StepInputs, Batch], _U], shape: StepShape) -> Recording[_U]:
        """On padding alone. A plain run first compiles and loads the kernels, which a device's capture must not do."""
        if self._platform.records_at_start:
            self._run_plainly(function, shape)
        inputs = self._inputs.build(Schedule(), shape)
        return Recording(self.recorder, partial(function, inputs), inputs.batch)

    def record_all(self, then: Callable[[StepShape], object] | None = None) -> None:
        """All but the rare shapes. The longest prompt comes first even so, and then all others fit in its memory."""
        sharing = self._families[RowKind.DECODE, False, True]
        if sharing:
            self._run_plainly(self._run, sharing[-1])
        longest = [shape for shape in self._families[RowKind.CONTINUED, False, False][-1:] if shape.is_long]
        shapes = longest + [shape for shape in reversed(self.shapes) if not shape.is_rare]
        with progress_bar("Recording steps", len(shapes), "size") as bar:
            for shape in shapes:
                self.get(shape)
                if then:
                    then(shape)
                bar.update()

    def _may_use(self, shape: StepShape) -> bool:
        return self._rare_left > 0 or shape in self._made or not shape.is_rare

    def _run_plainly(self, function: Callable[[StepInputs, Batch], object], shape: StepShape) -> None:
        inputs = self._inputs.build(Schedule(), shape)
        function(inputs, inputs.batch)

    def _kernels(self, kind: RowKind, rows: int, adapted: bool) -> list[Kernel]:
        """Those that do any work, once for each layer."""
        kernels = [kernel for chain in self._chains for kernel, *_ in chain.kernels(kind, rows, adapted)]
        working = {each for each in set(kernels) if any(op and not op.free and op.needs_kernel for op in each.ops)}
        return [kernel for kernel in kernels if kernel in working]


def _weights_per_row(op: Op | None) -> int:
    """Only a few rows reach the head."""
    if isinstance(op, Experts):
        return 3 * op.top_k * op.width * op.inner
    return op.in_features * op.out_features if isinstance(op, Linear) and not op.float32_output else 0


def _chains(module: nn.Module) -> list[Chain]:
    """A tower runs before a step, not in it."""
    if isinstance(module, Chain):
        return [module]
    return [chain for child in module.children() if not isinstance(child, Tower) for chain in _chains(child)]
