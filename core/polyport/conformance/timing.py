"""How long one kernel takes by itself."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.conformance.batches import Extent
from polyport.conformance.trial import make_scene
from polyport.platform import Platform
from polyport.recording import Recording
from polyport.registry.kernel import Candidate, line_up

_ROUNDS = 5
_ROUND_SECONDS = 0.005
_MOST_CALLS = 32


@torch.inference_mode()
def seconds_per_call(candidate: Candidate, platform: Platform, extents: Sequence[Extent]) -> float:
    """Calls share one plan, as layers do, and are replayed if they can be, as small steps are.

    They repeat on one set of tensors, so whatever fits in the device's cache is served from there.
    """
    with platform.active():
        scene, kernel = make_scene(candidate, platform, extents), candidate.kernel(candidate.ops, platform)
        steps = line_up(candidate.ops, scene.steps)

        def call(count: int, batch: Batch) -> Tensor:
            for _ in range(count):
                outputs = batch.run(kernel, steps, scene.inputs)
            return outputs[0]

        def timed(run: Callable[[Batch], Tensor]) -> float:
            platform.fence().synchronize()
            start = time.perf_counter()
            run(scene.batch)
            platform.fence().synchronize()
            return time.perf_counter() - start

        once = min(timed(partial(call, 1)) for _ in range(2))
        count = min(max(int(_ROUND_SECONDS / once), 1), _MOST_CALLS)
        run: Callable[[Batch], Tensor] = partial(call, count)
        if platform.replay_sizes and kernel.is_recorded_by((recorder := platform.recorder()).mechanism):
            run = Recording(recorder, run, scene.batch).replay
        return statistics.median(timed(run) for _ in range(_ROUNDS)) / count
