"""Which slots of the recurrent state's pool each sequence reads and writes. Bookkeeping, with no tensors.

A state cannot be rewound, so a prefix hit must end where a snapshot was left: near the end of a prompt, where an
earlier prompt was seen to fork from this one, and at the latest milestone of an answer.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from polyport.engine.pages import PagePool

_TAIL = 8
"""Tokens at the end of a prompt, which chat templates spell differently once the turn is history."""
_MILESTONE = 64


@dataclass(eq=False, slots=True)
class Trail:
    """The slots of one running sequence. Positions count the tokens that a state has seen."""

    own: int
    """Nobody else reads it."""
    resume: int
    """Where its next step starts: its own slot, a snapshot, or -1."""
    held: set[int]
    wanted: tuple[int, ...]
    """Positions in the prompt that deserve a snapshot."""
    snapshots: dict[int, int] = field(default_factory=dict)
    """By position, until they are published."""
    tentative: list[int] = field(default_factory=list)
    """For the states after its drafts."""
    milestone_key: bytes | None = None
    source: int = -1
    targets: dict[int, int] = field(default_factory=dict)
    """These two describe its latest step: see `StateSlots`. Rows count from its first."""


class StatePool:
    def __init__(self, slots: int, page_size: int, snapshots: bool) -> None:
        self.pool = PagePool(slots)
        self._page_size, self._snapshots = page_size, snapshots
        self._milestone = math.lcm(page_size, _MILESTONE)
        self._moved: list[Trail] = []
        self._unwritten: set[int] = set()

    def is_unwritten(self, slot: int) -> bool:
        """The step that is being scheduled writes it, so nothing may start from it until the next."""
        return slot in self._unwritten

    def admit(self, resume: int, fork: int, length: int) -> Trail | None:
        """`fork` is how far the cache of keys and values matches a prompt of this length."""
        slots = self.pool.acquire(1, [resume] * (resume >= 0))
        wanted = fork, (length - _TAIL) // self._page_size * self._page_size
        return Trail(slots[-1], resume, set(slots), wanted * self._snapshots) if slots else None

    def advance(self, trail: Trail, start: int, stop: int, decoding: bool) -> None:
        """Schedule these tokens, none of which can be refused."""
        wanted = (stop,) * self._is_milestone(stop) if decoding else trail.wanted
        trail.source, trail.targets = trail.resume, {stop - start - 1: trail.own}
        for position in wanted:
            if start < position <= stop and position not in trail.snapshots and (slot := self.pool.acquire(1)):
                trail.targets[position - start - 1] = trail.snapshots[position] = slot[0]
                trail.held.update(slot)
                self._unwritten.update(slot)
        trail.resume = trail.targets[stop - start - 1]
        if trail.source != trail.resume:
            self._moved.append(trail)

    def speculate(self, trail: Trail, drafts: int) -> bool:
        """Schedule a token and its drafts, if there is a slot for the state after each."""
        if (slots := self.pool.acquire(drafts)) is None:
            return False
        trail.source, trail.targets = trail.resume, dict(enumerate([trail.own, *slots]))
        trail.held.update(slots)
        trail.tentative = slots
        return True

    def commit(self, trail: Trail, start: int, rows: int) -> None:
        """Of the rows that `speculate` scheduled, only the first few stand."""
        trail.snapshots |= {
            start + 1 + row: trail.targets[row] for row in range(rows) if self._is_milestone(start + 1 + row)
        }
        trail.resume = trail.targets[rows - 1]
        trail.own = next(
            slot for slot in (trail.resume, *trail.targets.values()) if slot not in trail.snapshots.values()
        )
        trail.tentative = []
        self._release_unneeded(trail)

    def publish(self, trail: Trail, position: int, key: bytes) -> None:
        """Offer the snapshot at this position, if there is one, to later requests."""
        if (slot := trail.snapshots.pop(position, None)) is not None:
            self.pool.publish(slot, key)
            self._moved.append(trail)
            if position not in trail.wanted:  # a long answer must not flush everyone's prompts
                self.pool.withdraw(trail.milestone_key)
                trail.milestone_key = key

    def finish_scheduling(self) -> None:
        """Only now may a slot that this step reads or writes go to someone else."""
        for trail in self._moved:
            self._release_unneeded(trail)
        self._moved.clear()
        self._unwritten.clear()

    def vacate(self, trail: Trail) -> None:
        self.pool.release(list(trail.held))
        trail.held.clear()

    def audit(self, trails: Iterable[Trail]) -> None:
        self.pool.audit(slot for trail in trails for slot in trail.held)

    def _is_milestone(self, position: int) -> bool:
        return self._snapshots and not position % self._milestone

    def _release_unneeded(self, trail: Trail) -> None:
        unneeded = trail.held - {trail.own, trail.resume, *trail.snapshots.values(), *trail.tentative}
        self.pool.release(list(unneeded))
        trail.held -= unneeded
