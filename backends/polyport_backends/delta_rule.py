"""What the adapters of libraries' delta rules share. No library knows a source that differs from its target."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import DeltaRule, Step, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import DEVICE_GRAPH, Claim, Kernel, Limits, Ops, Steps
from polyport_backends.varlen import HALF_TYPES, starts_of

DELTA_LIMITS: Limits = {"dtype": HALF_TYPES, "state_layout": ("VK",), "state_dtype": (torch.float32,)}
ONLY_128: Limits = DELTA_LIMITS | {"key_dim": (128,), "value_dim": (128,)}


def packed(*tensors: Tensor) -> list[Tensor]:
    """Copies, which a library may overwrite. `contiguous` would leave a single row at its unaligned address."""
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


class Slots:
    """Where some states are read from in a pool, and where they are written to."""

    def __init__(self, platform: Platform, sources: np.ndarray, targets: np.ndarray) -> None:
        table = platform.upload(np.stack([sources.clip(0), sources < 0, targets]).astype(np.int64))
        self._sources, self._is_fresh, self._targets = table[0], table[1].bool().view(-1, 1, 1, 1), table[2]

    def read(self, pool: Tensor) -> Tensor:
        return pool.index_select(0, self._sources).masked_fill_(self._is_fresh, 0)

    def write(self, pool: Tensor, states: Tensor) -> None:
        pool[self._targets] = states


class LibraryDeltaRule(Kernel):
    claims = (Claim(DeltaRule, "state_layout", "state_dtype"),)
    limits = DELTA_LIMITS
    operator_name: ClassVar[str]
    """`module:name`. It is imported late, so that a release without it loses only this kernel."""

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        [self.op] = ops
        self.operator, self.scale = resolve_name(self.operator_name), self.op.key_dim**-0.5


class _Round(NamedTuple):
    rows: slice | Tensor
    slots: Slots
    lengths: Any


class ChunkedDeltaRule(LibraryDeltaRule):
    """For a call that keeps only each sequence's final state.

    Sequences are cut after each row that has a target, and round n advances the nth piece of them all.
    """

    kinds = RowKind.PROMPT

    def describe(self, lengths: np.ndarray) -> Any:
        """Once for all layers: the lengths of a round's pieces, as `advance` wants them."""
        return self.platform.upload(starts_of(lengths))

    def advance(self, lengths: Any, step: Step, ba: Tensor, qkv: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the final states. It may overwrite `states`."""
        raise NotImplementedError

    def plan(self, batch: Batch) -> list[_Round]:
        lasts = np.flatnonzero(batch.states.host_targets >= 0)
        targets = batch.states.host_targets[lasts]
        owners = np.searchsorted(batch.host_query_starts[1:], lasts, side="right")
        turns = np.arange(len(lasts)) - np.searchsorted(owners, owners)
        firsts = np.where(turns, np.roll(lasts, 1) + 1, batch.host_query_starts[owners])
        sources = np.where(turns, np.roll(targets, 1), batch.states.host_sources[owners])
        return [
            self._round(*(each[turns == turn] for each in (firsts, lasts + 1 - firsts, sources, targets)))
            for turn in np.unique(turns)
        ]

    def _round(self, firsts: np.ndarray, lengths: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> _Round:
        rows = np.arange(lengths.sum()) + (firsts - starts_of(lengths)[:-1]).repeat(lengths)
        span = slice(int(rows[0]), int(rows[-1]) + 1)
        picked = span if span.stop - span.start == len(rows) else self.platform.upload(rows)
        return _Round(picked, Slots(self.platform, sources, targets), self.describe(lengths))

    def run(self, plan: list[_Round], steps: Steps, *tensors: Tensor) -> Tensors:
        [step], (ba, qkv), pool = steps, tensors, steps[0].state.data
        out = qkv.new_empty(len(qkv), self.op.value_heads, self.op.value_dim)
        for rows, slots, lengths in plan:
            out[rows], states = self.advance(lengths, step, ba[rows], qkv[rows], slots.read(pool))
            slots.write(pool, states)
        return (out.flatten(1),)


@dataclass
class _Updates:
    indices: list[Tensor]
    moved: Slots | None
    """For the few sequences whose source is not their first row's target."""
    recorded_pools: list[Tensor] | None = None

    def move(self, pool: Tensor) -> None:
        if self.moved:
            self.moved.write(pool, self.moved.read(pool))


class InPlaceDeltaRule(LibraryDeltaRule):
    """For a call that starts from the slot of a sequence's first row, and writes each row's slot.

    A state that lies elsewhere is copied there first. That is rare, so it happens before a replay, not in it.
    """

    kinds = RowKind.DECODE
    recorded_by = frozenset({DEVICE_GRAPH})
    replans = True

    def indices(self, batch: Batch) -> tuple[np.ndarray, ...]:
        """What `update` needs, as int32 tensors. Only the batch's shape may decide theirs. Padding comes last."""
        return (batch.states.host_targets,)

    def update(self, step: Step, ba: Tensor, qkv: Tensor, *indices: Tensor) -> Tensor:
        raise NotImplementedError

    def plan(self, batch: Batch) -> _Updates:
        real = batch.host_context_lens > 0
        sources, own = batch.states.host_sources[real], batch.states.host_targets[batch.host_query_starts[:-1][real]]
        differs = sources != own
        return _Updates(
            [self.platform.upload(each.astype(np.int32)) for each in self.indices(batch)],
            Slots(self.platform, sources[differs], own[differs]) if differs.any() else None,
        )

    def replan(self, batch: Batch, recorded: _Updates | None) -> _Updates:
        fresh = self.plan(batch)
        if recorded is None:
            return _Updates(fresh.indices, None, [])
        for fixed, new in zip(recorded.indices, fresh.indices, strict=True):
            fixed.copy_(new)
        for pool in recorded.recorded_pools or ():
            fresh.move(pool)
        return recorded

    def run(self, plan: _Updates, steps: Steps, *tensors: Tensor) -> Tensors:
        [step], (ba, qkv) = steps, tensors
        if plan.recorded_pools is not None:
            plan.recorded_pools.append(step.state.data)
        plan.move(step.state.data)
        return (self.update(step, ba, qkv, *plan.indices).reshape(len(qkv), -1),)

    def single_rows(self, step: Step, ba: Tensor, qkv: Tensor) -> dict[str, Tensor]:
        """The inputs of FlashInfer's decode call, which others have copied: each row is a batch of one token."""
        inputs = packed(*(x[:, None] for x in (*self.op.split(qkv), *ba.chunk(2, 1))))
        return dict(zip("qkvba", inputs, strict=True)) | gate_weights(step)


def gate_weights(step: Step) -> dict[str, Tensor]:
    return {name: step.weights[name].data for name in ("A_log", "dt_bias")}


def real_query_lens(batch: Batch) -> np.ndarray:
    """For a library that cannot skip slot -1, but skips a sequence without rows."""
    return batch.host_query_lens * (batch.host_context_lens > 0)
