"""What a backend writes: kernels, each claiming a run of adjacent steps."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.kv_cache import CustomLayout
from polyport.ops import CacheOp, Op, Tensors
from polyport.options import dtype_name
from polyport.registry.rules import ALL_ROWS
from polyport.weights import PLAIN, WeightLayout

if TYPE_CHECKING:
    from polyport.platform import Platform

Ops = tuple[Any, ...]
"""A kernel's ops, one for each of its claims, and None for an optional claim that found nothing."""
Steps = tuple[Any, ...]
"""One layer's steps, lined up in the same way."""

DEVICE_GRAPH = "device_graph"
"""The recording mechanism that captures whatever is launched on the device's stream."""


class Claim:
    """One op that a kernel takes, and the optional fields of its spec that the kernel honours."""

    def __init__(self, op: type[Op], *honours: str, optional: bool = False) -> None:
        self.op, self.optional = op, optional
        self.honours = frozenset(honours) | {"role"}

    def objections(self, op: Op) -> Iterator[str]:
        """Any other field away from its default. So a field that is newer than the kernel is never dropped."""
        for field in fields(op):
            value = getattr(op, field.name)
            if field.name not in self.honours and field.default is not MISSING and value != field.default:
                yield f"does not support {op.name} with {field.name}={value}"


Limits = dict[str, Collection[Any]]


def unless_in(op: Op, field: str, allowed: Collection[Any]) -> Iterator[str]:
    """An objection to a field's value, if the op has that field."""
    if hasattr(op, field) and getattr(op, field) not in allowed:
        if isinstance(allowed, range):
            choices = (
                f"a multiple of {allowed.step} up to {allowed[-1]}" if allowed.step > 1 else f"at most {allowed[-1]}"
            )
        else:
            choices = " or ".join(map(dtype_name, allowed))
        yield f"needs {field} to be {choices}"


class Kernel:
    """Built once for a run of specs, and shared by every layer that has that run."""

    claims: ClassVar[tuple[Claim, ...]]
    limits: ClassVar[Limits] = {}
    """The allowed values of its last op's fields."""
    kinds: ClassVar[RowKind] = RowKind.ANY
    rows: ClassVar[range] = ALL_ROWS
    """The row counts that it takes: of the step, or of each sequence if it claims one `per_sequence` op alone."""
    recorded_by: ClassVar[frozenset[str]] = frozenset()
    """The mechanisms that can record `plan` and `run`. Recorded code reads lengths only from device tensors."""
    replans: ClassVar[bool] = False
    """Only `run` can be recorded. `replan` then takes the place of `plan`, on the host, before each replay."""
    needs_clean_pages: ClassVar[bool] = False
    """It cannot bear NaN in the unused part of a page, so a page is zeroed for each new owner."""
    reads_shared_once: bool = False
    """It uses `Batch.shared`. The engine looks for shared prefixes only if some kernel does."""
    custom_layouts: ClassVar[tuple[CustomLayout, ...]] = ()
    """Cache layouts that it brings. Claiming `layout` covers these and the plain ones, and no others."""

    def __init__(self, ops: Ops, platform: Platform) -> None:
        self.ops, self.platform = ops, platform

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterable[str]:
        """Every reason, beyond its claims, why it cannot run these specs here. An override adds to these."""
        last = next(op for op in reversed(ops) if op)
        return [reason for field, allowed in cls.limits.items() for reason in unless_in(last, field, allowed)]

    @classmethod
    def matrix_layout(cls, op: Op, platform: Platform) -> WeightLayout | None:
        """How it reads this op's matrix, or None if any layout will do. Vectors are always plain."""
        return PLAIN

    @classmethod
    def knows_layout(cls, layout: CustomLayout) -> bool:
        return layout in cls.custom_layouts

    def is_recorded_by(self, mechanism: str) -> bool:
        return mechanism in self.recorded_by

    def plan(self, batch: Batch) -> Any:
        """Once per step: whatever all layers can share."""
        return batch

    def replan(self, batch: Batch, recorded: Any) -> Any:
        """With None, make a plan for recording. Otherwise update that plan in place, for a batch of the same shape."""
        raise NotImplementedError

    def run(self, plan: Any, steps: Steps, *tensors: Tensor) -> Tensors:
        """Once per layer, without waiting on the device: the run's inputs to its outputs, deepest first."""
        raise NotImplementedError


def line_up(ops: Ops, items: Iterable[Any]) -> tuple[Any, ...]:
    """Spread one item for each op of a run over the kernel's claims."""
    remaining = iter(items)
    return tuple(None if op is None else next(remaining) for op in ops)


def stack_effect(ops: Iterable[Op]) -> list[int]:
    """How many of each op's inputs come from before the run, not from an earlier op in it."""
    depth, borrowed = 0, []
    for op in ops:
        borrowed.append(max(op.inputs - depth, 0))
        depth += borrowed[-1] - op.inputs + op.outputs
    return borrowed


@dataclass(frozen=True)
class Candidate:
    """A backend's kernel, paired with the specs that it would run."""

    backend: str
    kernel: type[Kernel]
    ops: Ops

    @cached_property
    def run(self) -> tuple[Op, ...]:
        return tuple(op for op in self.ops if op is not None)

    @property
    def name(self) -> str:
        return f"{self.backend}.{self.kernel.__name__}"

    def objections(self, platform: Platform) -> list[str]:
        pairs = zip(self.kernel.claims, self.ops, strict=True)
        unclaimed = [reason for claim, op in pairs if op is not None for reason in claim.objections(op)]
        custom = {op.layout for op in self.run if isinstance(op, CacheOp) and isinstance(op.layout, CustomLayout)}
        unknown = [f"does not know the cache layout {each}" for each in custom if not self.kernel.knows_layout(each)]
        return [*unclaimed, *unknown, *self.kernel.objections(self.ops, platform)]


def candidates(backend: str, kernel: type[Kernel], ops: Sequence[Op]) -> Iterator[Candidate]:
    """Every way in which the kernel can claim a run that starts at the first op."""
    taken: list[Op | None] = []
    count = 0
    for index, claim in enumerate(kernel.claims):
        if count < len(ops) and type(ops[count]) is claim.op:
            taken.append(ops[count])
            count += 1
            rest = kernel.claims[index + 1 :]
            if all(later.optional for later in rest):
                yield Candidate(backend, kernel, (*taken, *[None] * len(rest)))
        elif claim.optional:
            taken.append(None)
        else:
            return
