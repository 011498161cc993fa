"""Covering a sequence of ops with kernels, for one phase."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

from polyport.batch import MOST_VERIFY_ROWS, RowKind
from polyport.errors import BindingError
from polyport.ops import Embedding, Linear, Op
from polyport.platform import Platform
from polyport.quantization import Quantization
from polyport.registry.discovery import Catalogue
from polyport.registry.kernel import Candidate, candidates
from polyport.registry.reference import reference_kernel
from polyport.registry.rules import ALL_ROWS, REFERENCE, Phase, Rule
from polyport.weights import PLAIN, Shape, WeightLayout

Refusals = dict[str, list[str]]
"""Kernels that were tried first, with their reasons for declining."""
Probe = Callable[[Candidate], str | None]
"""Why a kernel failed its probe, or None."""
LayoutKey = tuple[str, str, Shape, Quantization | None]


def layout_key(op: Op, shape: Shape) -> LayoutKey:
    """Matrices with equal keys have one layout. So all layers agree, and so do a head and the embedding tied to it."""
    return op.role, Linear.name if isinstance(op, Embedding) else op.name, shape, getattr(op, "quantization", None)


@dataclass
class Choice:
    """The kernel that runs a span of ops."""

    span: range
    candidate: Candidate
    rank: int
    """The position of the rule that chose it."""
    refusals: Refusals = field(default_factory=dict)
    routes: dict[Phase, Choice] = field(default_factory=dict)
    """For a `per_sequence` op on its own: the choice for each kind and length of sequence."""


class Coverer:
    """Offers the steps to each rule's backend in turn. A backend takes its longest runs first."""

    def __init__(
        self,
        platform: Platform,
        catalogue: Catalogue,
        rules: Sequence[Rule],
        probe: Probe = lambda _: None,
    ) -> None:
        self._platform, self._kernels, self._probe = platform, catalogue.kernels, probe
        wanted = [rule for rule in rules if rule.backend in self._kernels or rule.backend == REFERENCE]
        self._rules = [*wanted, *map(Rule, self._kernels), Rule(REFERENCE)]
        self._pins = [rule for rule in rules if rule.pin and rule.op]
        limits = [rule.rows for rule in wanted] + [kernel.rows for own in self._kernels.values() for kernel in own]
        edges = sorted({edge for rows in (*limits, ALL_ROWS) for edge in (rows.start, rows.stop)})
        self.bands = [range(*pair) for pair in pairwise(edges)]
        self.layouts: dict[LayoutKey, WeightLayout] = {}
        self._offers = cache(self._find_offers)
        self._objections = cache(lambda candidate: candidate.objections(platform))
        self._route = cache(lambda op, phase: self._cover((op,), phase, routed=True)[0])

    def cover(self, ops: tuple[Op, ...], phase: Phase) -> list[Choice]:
        return self._cover(ops, phase, routed=False)

    def _cover(self, ops: tuple[Op, ...], phase: Phase, routed: bool) -> list[Choice]:
        taken: dict[int, Choice] = {}
        refusals: list[Refusals] = [{} for _ in ops]
        for rank, rule in enumerate(self._rules):
            for span, candidate in self._offers(rule.backend, ops):
                if any(index in taken for index in span):
                    continue
                if not routed and len(span) == 1 and ops[span.start].per_sequence:
                    routes = {each: self._route(ops[span.start], each) for each in self._sequence_phases(phase)}
                    if any(route.rank == rank for route in routes.values()):
                        taken[span.start] = Choice(span, candidate, rank, refusals[span.start], routes)
                elif any(rule.selects(op, phase) for op in candidate.run):
                    if reasons := self._reasons_against(candidate, phase):
                        for index in span:
                            refusals[index].setdefault(candidate.name, reasons)
                    else:
                        tried = {name: why for index in span for name, why in refusals[index].items()}
                        taken |= dict.fromkeys(span, Choice(span, candidate, rank, tried))
                        self.layouts |= self._wanted_layouts(candidate, default=True)
        for index, op in enumerate(ops):
            if index not in taken:
                pin = self._pin(op, phase) or next(pin for pin in self._pins if pin.names(op))
                raise disobeyed(pin, op, refusals[index])
        return [taken[index] for index in range(len(ops)) if taken[index].span.start == index]

    def _find_offers(self, backend: str, ops: tuple[Op, ...]) -> list[tuple[range, Candidate]]:
        offers = [
            (range(start, start + len(candidate.run)), candidate)
            for start, op in enumerate(ops)
            for kernel in ((reference_kernel(type(op)),) if backend == REFERENCE else self._kernels[backend])
            for candidate in candidates(backend, kernel, ops[start:])
        ]
        return sorted(offers, key=lambda offer: -len(offer[0]))

    def _sequence_phases(self, phase: Phase) -> Iterator[Phase]:
        for kind in phase.kinds:
            longest = min({RowKind.DECODE: 1, RowKind.VERIFY: MOST_VERIFY_ROWS}.get(kind, 2**31), phase.rows.start)
            yield from (Phase(kind, band) for band in self.bands if band.start <= longest)

    def _pin(self, op: Op, phase: Phase) -> Rule | None:
        return next((pin for pin in self._pins if pin.names(op) and phase.kinds in pin.kinds), None)

    def _reasons_against(self, candidate: Candidate, phase: Phase) -> list[str]:
        kernel = candidate.kernel
        reasons = list(self._objections(candidate))
        if phase.kinds not in kernel.kinds:
            reasons.append(f"takes only {describe_kinds(kernel.kinds)} rows")
        if not phase.within(phase.kinds, kernel.rows):
            reasons.append(f"takes only {describe_rows(kernel.rows)}")
        pins = {self._pin(op, Phase(kind, phase.rows)) for op in candidate.run for kind in phase.kinds}
        reasons += sorted(f"the pin {pin.pin} rules it out" for pin in pins if pin and pin.backend != candidate.backend)
        if reasons:
            return reasons
        if any(self.layouts.get(key, layout) != layout for key, layout in self._wanted_layouts(candidate).items()):
            return ["another kernel needs the weight in a different layout"]
        failure = None if candidate.backend == REFERENCE else self._probe(candidate)
        return [failure] if failure else []

    def _wanted_layouts(self, candidate: Candidate, default: bool = False) -> dict[LayoutKey, WeightLayout]:
        """With `default`, a kernel that can read any layout gets the plain one, unless another came first."""
        wanted = {}
        for op in candidate.run:
            for key in (layout_key(op, shape) for shape in op.weight_shapes().values() if len(shape) > 1):
                layout = candidate.kernel.matrix_layout(op, self._platform)
                if layout or default:
                    wanted[key] = layout or self.layouts.get(key, PLAIN)
        return wanted


def disobeyed(pin: Rule, op: Op, refusals: Refusals) -> BindingError:
    own = [f"{name}: {'; '.join(why)}" for name, why in refusals.items() if name.startswith(f"{pin.backend}.")]
    reasons = "".join(f"\n  {line}" for line in own or [f"{pin.backend} has no kernel for it"])
    return BindingError(f"the pin {pin.pin!r} cannot be obeyed for {op}:{reasons}")


def describe_kinds(kinds: RowKind, among: RowKind = RowKind.ANY) -> str:
    return "all" if kinds == among else " and ".join(str(kind.name).lower() for kind in kinds)


def describe_rows(rows: range) -> str:
    if rows.stop == ALL_ROWS.stop:
        return "any number of rows" if rows.start == 1 else f"{rows.start} rows or more"
    return "1 row" if rows == range(1, 2) else f"{rows.start} to {rows[-1]} rows"
