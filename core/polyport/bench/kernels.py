"""The backends side by side, op by op, on the model's own shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

from polyport.batch import RowKind
from polyport.conformance.batches import Extent
from polyport.conformance.cases import in_accepted_format
from polyport.conformance.timing import seconds_per_call
from polyport.ops import Op
from polyport.platform import Platform
from polyport.registry.binding import Binding
from polyport.registry.discovery import Catalogue, find_backends
from polyport.registry.kernel import Candidate, candidates
from polyport.registry.probe import Prober, for_any_length
from polyport.registry.reference import reference_kernel
from polyport.registry.rules import REFERENCE

STEPS = {
    "decode 1 x 1k": [Extent(RowKind.DECODE, 1, 1024)],
    "decode 16 x 1k": [Extent(RowKind.DECODE, 1, 1024)] * 16,
    "prompt 512": [Extent(RowKind.FRESH, 512, 512)],
}


def time_kernels(binding: Binding) -> Iterator[dict[str, Any]]:
    """Each op by itself, and each fused run that is bound."""
    platform, catalogue = binding.platform, find_backends(binding.platform)
    with Prober(platform, catalogue.versions) as prober:
        for title, extents in STEPS.items():
            kind, rows = extents[0].kind, sum(extent.rows for extent in extents)
            bound = [each.candidate for phase, each in binding.choices() if phase.kinds == kind and rows in phase.rows]
            runs = [run for each in bound for run in (*((op,) for op in each.run if not op.free), each.run)]
            for run in dict.fromkeys(run for run in runs if not all(op.free for op in run)):
                ops = " + ".join(f"{op.name}{list(op.weight_shapes().get('weight', ())) or ''}" for op in run)
                for candidate in _rivals(platform, catalogue, run, kind, rows):
                    if candidate.backend == REFERENCE or not prober.failure(candidate):
                        value = round(seconds_per_call(for_any_length(candidate), platform, extents) * 1e6, 1)
                        yield {"workload": title, "value": value, "unit": "us", "ops": ops, "kernel": candidate.name}


def _rivals(
    platform: Platform, catalogue: Catalogue, run: Sequence[Op], kind: RowKind, rows: int
) -> Iterator[Candidate]:
    """Each backend's first choice for exactly this run, in a cache format that suits it."""
    for backend, kernels in (catalogue.kernels | {REFERENCE: (reference_kernel(type(run[0])),)}).items():
        fitting = (kernel for kernel in kernels if kind in kernel.kinds and rows in kernel.rows)
        whole = (each for kernel in fitting for each in candidates(backend, kernel, run) if len(each.run) == len(run))
        if first := next(filter(None, (in_accepted_format(each, platform) for each in whole)), None):
            yield first
