"""Binding: settle the cache format, cover every chain for every phase, and build the kernels."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import TypeVar

from polyport.batch import RowKind
from polyport.errors import BindingError
from polyport.kv_cache import CacheFormat, cache_formats
from polyport.layers.chain import Call, Chain
from polyport.ops import OPS, CacheOp, DeltaRule, Op
from polyport.ops.cache import in_format
from polyport.ops.recurrent import in_state_format
from polyport.platform import Platform
from polyport.registry.cover import Choice, Coverer, LayoutKey, Probe, disobeyed, layout_key
from polyport.registry.discovery import Catalogue, find_backends
from polyport.registry.fastest import fastest_rules
from polyport.registry.kernel import Candidate, Kernel, candidates, stack_effect
from polyport.registry.probe import Prober
from polyport.registry.router import Router
from polyport.registry.rules import FASTEST, REFERENCE, Phase, Rule, parse_pins
from polyport.state import STATE_FORMATS, StateFormat
from polyport.weights import PLAIN, WeightLayout

logger = logging.getLogger(__name__)

_MIXES = [mix for mix in map(RowKind, range(1, RowKind.ANY.value + 1)) if RowKind.DECODE | RowKind.VERIFY not in mix]
_Form = TypeVar("_Form")


@dataclass
class Binding:
    """The outcome, with every reason kept."""

    platform: Platform
    catalogue: Catalogue
    kinds: RowKind
    """Those that steps may have."""
    cache_format: CacheFormat
    state_format: StateFormat
    tables: dict[tuple[Op, ...], dict[Phase, list[Choice]]]
    """For each distinct sequence of ops."""
    layouts: dict[LayoutKey, WeightLayout]

    @property
    def needs_clean_pages(self) -> bool:
        return bool(self.kinds_needing_clean_pages)

    @cached_property
    def kinds_needing_clean_pages(self) -> RowKind:
        kinds = RowKind(0)
        for phase, choices in (entry for table in self.tables.values() for entry in table.items()):
            for own, leaf in (route for each in choices for route in (each.routes or {phase: each}).items()):
                if leaf.candidate.kernel.needs_clean_pages:
                    kinds |= own.kinds
        return kinds

    def choices(self) -> Iterator[tuple[Phase, Choice]]:
        """Every entry for a step with one kind of row, with attention listed by the length of a sequence."""
        for table in self.tables.values():
            for phase, choices in table.items():
                if len(phase.kinds) == 1:
                    for choice in choices:
                        for each, leaf in (choice.routes or {phase: choice}).items():
                            yield phase if phase.kinds is RowKind.DECODE else each, replace(leaf, span=choice.span)


def bind(
    chains: Sequence[Chain],
    platform: Platform,
    backend: str | None = None,
    wishes: Sequence[Rule] = (),
    catalogue: Catalogue | None = None,
    form: CacheFormat | None = None,
    kinds: RowKind = ~RowKind.VERIFY,
) -> Binding:
    """Give each chain its table and each weight its layout. `backend` holds the user's pins, and `wishes` the model's.

    Where chains share a weight, the earlier one decides its layout. `form` fixes the cache's format.
    """
    sequences = Counter(chain.ops for chain in chains)
    used = {op for ops in sequences for op in ops if not op.free}
    parsed = parse_pins(backend, {op.name for op in OPS if not op.free} | {op.name for op in used})
    pins, defaults = [pin for pin in parsed if pin.pin != FASTEST], [*wishes, *platform.rules]
    timed = pins != parsed
    named = {rule.backend for rule in (*pins, *defaults) if rule.pin or any(map(rule.names, used))}
    catalogue = catalogue or find_backends(platform, None if timed else named)
    for pin in pins:
        catalogue.require(pin.backend)
    with Prober(platform, catalogue.versions) as prober:
        binding = _choose(sequences, platform, catalogue, prober, pins, defaults, timed, form, kinds)
        if _fallen(binding, pins) and catalogue.unneeded:
            catalogue = find_backends(platform)
            prober.versions = catalogue.versions
            binding = _choose(sequences, platform, catalogue, prober, pins, defaults, timed, form, kinds)
        _check_bare_pins(binding, pins)
        prober.rehearse(binding.choices())
    if (fallen := _fallen(binding, pins)) and platform.is_accelerator:
        logger.warning("The slow reference runs %s. `polyport explain` says why.", ", ".join(sorted(fallen)))
    _install(binding, chains)
    return binding


def _choose(
    sequences: Counter[tuple[Op, ...]],
    platform: Platform,
    catalogue: Catalogue,
    prober: Prober,
    pins: Sequence[Rule],
    defaults: Sequence[Rule],
    timed: bool,
    form: CacheFormat | None,
    kinds: RowKind,
) -> Binding:
    unproven = Coverer(platform, catalogue, [*pins, *defaults])
    custom = [layout for own in catalogue.kernels.values() for kernel in own for layout in kernel.custom_layouts]
    form = form or _agree(
        [platform.cache_format, *cache_formats(custom)], in_format, CacheOp, sequences, unproven, kinds
    )
    formatted = [in_format(ops, form) for ops in sequences]
    state_form = _agree(STATE_FORMATS, in_state_format, DeltaRule, formatted, unproven, kinds)
    uses = {in_state_format(ops, state_form): n for ops, n in zip(formatted, sequences.values(), strict=True)}
    fastest = fastest_rules(uses, platform, catalogue, prober, pins, defaults) if timed else []

    def search(probe: Probe) -> Binding:
        coverer = Coverer(platform, catalogue, [*pins, *fastest, *defaults], probe)
        phases = [Phase(*pair) for pair in product(_MIXES, coverer.bands) if pair[0] in kinds]
        tables = {ops: {phase: coverer.cover(ops, phase) for phase in phases} for ops in uses}
        return Binding(platform, catalogue, kinds, form, state_form, tables, coverer.layouts)

    prober.expect(search)
    return search(prober.failure)


def _install(binding: Binding, chains: Sequence[Chain]) -> None:
    builder = _KernelBuilder(binding.platform)
    calls = {
        ops: {phase: list(map(builder.call, choices)) for phase, choices in table.items()}
        for ops, table in binding.tables.items()
    }
    for chain in chains:
        ops = in_state_format(in_format(chain.ops, binding.cache_format), binding.state_format)
        for step, op in zip(chain.steps, ops, strict=True):
            step.op = op
            for weight in step.weights.values():
                weight.layout = binding.layouts.get(layout_key(op, weight.shape), PLAIN)
        chain.install(calls[ops])


def _agree(
    forms: Sequence[_Form],
    apply: Callable[[Iterable[Op], _Form], tuple[Op, ...]],
    users: type[Op],
    sequences: Iterable[tuple[Op, ...]],
    coverer: Coverer,
    kinds: RowKind,
) -> _Form:
    """The first format of a pool under which the most preferred backends have no objection. Nothing is probed."""
    using = [ops for ops in sequences if any(isinstance(op, users) for op in ops)]

    def ranks(form: _Form) -> list[float]:
        found: list[float] = []
        for ops in (apply(ops, form) for ops in using):
            for phase in map(Phase._make, product(kinds, coverer.bands)):
                try:
                    choices = coverer.cover(ops, phase)
                except BindingError:
                    return [float("inf")]
                found += [each.rank for each in choices for index in each.span if isinstance(ops[index], users)]
        return sorted(found)

    return min(dict.fromkeys(forms), key=ranks)


def _check_bare_pins(binding: Binding, pins: Sequence[Rule]) -> None:
    """A bare name must serve each op that its backend implements, for at least some steps."""
    for pin in (pin for pin in pins if pin.op is None and pin.backend != REFERENCE):
        served = {
            op for _, each in binding.choices() if each.candidate.backend == pin.backend for op in each.candidate.run
        }
        for _, choice in binding.choices():
            for op in set(choice.candidate.run) - served:
                offered = any(
                    next(candidates(pin.backend, k, [op]), None) for k in binding.catalogue.kernels[pin.backend]
                )
                if offered and not any(other.op and other.names(op) for other in pins):
                    raise disobeyed(pin, op, choice.refusals)


def _fallen(binding: Binding, pins: Sequence[Rule]) -> set[str]:
    """The ops that the reference runs without being asked to."""
    return {
        op.name
        for _, choice in binding.choices()
        if choice.candidate.backend == REFERENCE
        for op in choice.candidate.run
        if op.needs_kernel and not op.free and not any(pin.backend == REFERENCE and pin.names(op) for pin in pins)
    }


class _KernelBuilder:
    """One kernel object for each candidate, so that all layers and phases share its plan."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._kernel = cache(self._build)
        self._router = cache(self._build_router)

    def call(self, choice: Choice) -> Call:
        routes = tuple((phase, route.candidate) for phase, route in choice.routes.items())
        used = {candidate for _, candidate in routes} or {choice.candidate}
        kernel = self._kernel(used.pop()) if len(used) == 1 else self._router(routes)
        return Call(kernel, choice.span, sum(stack_effect(choice.candidate.run)))

    def _build(self, candidate: Candidate) -> Kernel:
        return candidate.kernel(candidate.ops, self._platform)

    def _build_router(self, routes: tuple[tuple[Phase, Candidate], ...]) -> Kernel:
        return Router(routes[0][1].run, self._platform, {phase: self._kernel(each) for phase, each in routes})
