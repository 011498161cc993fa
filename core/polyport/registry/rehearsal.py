"""Compiling, in several processes at once, the variants of kernels that recording will need.

A probe runs one small example. A kernel may compile again for its real weights and for each range of row counts, and
recording would wait for those one by one. They reach this process through the compiler's own disk cache.
"""

from collections.abc import Iterable, Sequence

from polyport.batch import SHARING_STEP, RowKind
from polyport.conformance.batches import Extent
from polyport.conformance.cases import meets_sharing
from polyport.conformance.isolation import Job
from polyport.conformance.trial import make_scene
from polyport.platform import Platform
from polyport.registry.cover import Choice
from polyport.registry.kernel import Candidate, line_up
from polyport.registry.rules import REFERENCE, Phase

_SHARING = Extent(RowKind.DECODE, 1, SHARING_STEP + 1, SHARING_STEP)


def rehearsals(choices: Iterable[tuple[Phase, Choice]], platform: Platform) -> list[Job]:
    """Neighbours are unlikely to need the same variant, which would then be compiled twice."""
    if not platform.records_at_start:
        return []
    sizes = dict.fromkeys((RowKind.DECODE, RowKind.VERIFY), platform.replay_sizes)
    # Long prompts have many sizes, and few variants.
    sizes[RowKind.CONTINUED] = tuple(n for n in platform.prompt_replay_sizes if n <= 1024 or n.bit_count() == 1)
    steps: dict[Candidate, dict[tuple[Extent, ...], None]] = {}
    for phase, choice in choices:
        if choice.candidate.backend != REFERENCE:
            own, shares = steps.setdefault(choice.candidate, {}), meets_sharing(choice.candidate)
            for rows in (rows for rows in sizes.get(phase.kinds, ()) if rows in phase.rows):
                own[_step(phase.kinds, rows)] = None
                if shares and phase.kinds is RowKind.DECODE and rows > 1:
                    own[(_SHARING,) * rows] = None
    turns = [
        (turn, Job(candidate, step, rehearse)) for candidate in steps for turn, step in enumerate(steps[candidate])
    ]
    return [job for _, job in sorted(turns, key=lambda pair: pair[0])]


def _step(kind: RowKind, rows: int) -> tuple[Extent, ...]:
    return (Extent(kind, rows, rows + 1),) if kind is RowKind.CONTINUED else (Extent(kind, 1, 2),) * rows


def rehearse(candidate: Candidate, platform: Platform, extents: Sequence[Extent]) -> None:
    scene, kernel = make_scene(candidate, platform, extents), candidate.kernel(candidate.ops, platform)
    platform.fence().synchronize()
    kernel.run(kernel.plan(scene.batch), line_up(candidate.ops, scene.steps), *scene.inputs)
    platform.fence().synchronize()
