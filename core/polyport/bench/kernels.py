"""Each bound kernel by itself, on the model's own shapes."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from polyport.batch import Batch, RowKind
from polyport.conformance.batches import Extent
from polyport.conformance.trial import make_scene
from polyport.platform import Platform
from polyport.recording import Recording
from polyport.registry.binding import Binding
from polyport.registry.kernel import Candidate, line_up

STEPS = {
    "decode 1 x 1k": [Extent(RowKind.DECODE, 1, 1024)],
    "decode 16 x 1k": [Extent(RowKind.DECODE, 1, 1024)] * 16,
    "prompt 512": [Extent(RowKind.FRESH, 512, 512)],
}
_CALLS, _ROUNDS = 10, 5


def time_kernels(binding: Binding) -> Iterator[dict[str, Any]]:
    """The calls repeat on one set of tensors, so whatever fits in the device's cache is served from there."""
    for title, extents in STEPS.items():
        rows = sum(extent.rows for extent in extents)
        chosen = [
            each.candidate for phase, each in binding.choices() if phase.kinds == extents[0].kind and rows in phase.rows
        ]
        for candidate in dict.fromkeys(chosen):
            if not all(op.free for op in candidate.run):
                sizes = [f"{op.name}{list(op.weight_shapes().get('weight', ())) or ''}" for op in candidate.run]
                value = round(_seconds(candidate, binding.platform, extents) * 1e6, 1)
                yield {
                    "workload": title,
                    "value": value,
                    "unit": "us",
                    "kernel": candidate.name,
                    "ops": " + ".join(sizes),
                }


@torch.inference_mode()
def _seconds(candidate: Candidate, platform: Platform, extents: list[Extent]) -> float:
    """Replayed where the kernel allows it, since Python takes longer than a small kernel does."""
    with platform.active():
        scene, kernel = make_scene(candidate, platform, extents), candidate.kernel(candidate.ops, platform)
        steps = line_up(candidate.ops, scene.steps)

        def calls(batch: Batch) -> torch.Tensor:
            for _ in range(_CALLS):
                outputs = kernel.run(batch.plan(kernel), steps, *scene.inputs)
            return outputs[0]

        calls(scene.batch)
        recorder = platform.recorder() if platform.replay_sizes else None
        recordable = recorder and kernel.is_recorded_by(recorder.mechanism)
        run = Recording(recorder, calls, scene.batch).replay if recorder and recordable else calls
        times = []
        for _ in range(_ROUNDS):
            platform.fence().synchronize()
            start = time.perf_counter()
            run(scene.batch)
            platform.fence().synchronize()
            times.append((time.perf_counter() - start) / _CALLS)
    return statistics.median(times)
