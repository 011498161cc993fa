"""`--backend fastest`: rules found by timing the kernels that survive, on the model's own shapes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

from polyport.batch import RowKind
from polyport.conformance.batches import Extent
from polyport.errors import BindingError
from polyport.ops import Op
from polyport.platform import Platform
from polyport.registry.cover import Coverer
from polyport.registry.discovery import Catalogue
from polyport.registry.kernel import Candidate
from polyport.registry.probe import Prober
from polyport.registry.rules import ALL_ROWS, Phase, Rule

_WORTHWHILE = 0.97
"""A smaller gain may be noise."""


class Contest(NamedTuple):
    """The steps that one decision covers, and the examples that stand for them."""

    kinds: RowKind
    rows: range
    examples: Sequence[Sequence[Extent]]


CONTESTS = (
    Contest(RowKind.DECODE, ALL_ROWS, [[Extent(RowKind.DECODE, 1, 1024)] * count for count in (1, 32)]),
    Contest(RowKind.FRESH, range(2048, ALL_ROWS.stop), [[Extent(RowKind.FRESH, 4096, 4096)]]),
    Contest(RowKind.FRESH, range(1, 2048), [[Extent(RowKind.FRESH, 256, 256)] * 2]),
    Contest(RowKind.CONTINUED, ALL_ROWS, [[Extent(RowKind.CONTINUED, 256, 2048)]]),
)


def kernels_for(
    coverer: Coverer, chains: Mapping[tuple[Op, ...], int], example: Sequence[Extent]
) -> Counter[Candidate]:
    """How often each kernel runs in such a step. `chains` counts the model's uses of each sequence of ops."""

    def phase(rows: int) -> Phase:
        return Phase(example[0].kind, next(band for band in coverer.bands if rows in band))

    used: Counter[Candidate] = Counter()
    for ops, count in chains.items():
        for choice in coverer.cover(ops, phase(sum(extent.rows for extent in example))):
            candidate = choice.routes.get(phase(example[0].rows), choice).candidate
            if not all(op.free for op in candidate.run):
                used[candidate] += count
    return used


def fastest_rules(
    chains: Mapping[tuple[Op, ...], int],
    platform: Platform,
    catalogue: Catalogue,
    prober: Prober,
    pins: Sequence[Rule],
    defaults: Sequence[Rule],
) -> list[Rule]:
    """Try each backend first for each op in turn, and keep what makes the whole step faster.

    Whole steps are compared, because a faster kernel may break up a fused run.
    """

    def kernels(rules: Sequence[Rule], example: Sequence[Extent]) -> Counter[Candidate]:
        return kernels_for(Coverer(platform, catalogue, [*pins, *rules, *defaults], prober.failure), chains, example)

    def ratio(new: Sequence[Rule], old: Sequence[Rule], example: Sequence[Extent]) -> float:
        gained, lost = kernels(new, example), kernels(old, example)
        gained, lost = gained - lost, lost - gained
        seconds = [sum(n * prober.seconds(each, example) for each, n in side.items()) for side in (gained, lost)]
        return seconds[0] / seconds[1] if lost else 1.0

    found: list[Rule] = []
    targets = dict.fromkeys((op.name, op.role) for ops in chains for op in ops if not op.free)
    for contest, (name, role), backend in product(CONTESTS, targets, catalogue.kernels):
        if any(claim.op.name == name for kernel in catalogue.kernels[backend] for claim in kernel.claims):
            trying = [Rule(backend, name, role, contest.kinds, contest.rows), *found]
            with suppress(BindingError):
                if geometric_mean(ratio(trying, found, example) for example in contest.examples) < _WORTHWHILE:
                    found = trying
    return found
