"""Who runs in the next step. This is bookkeeping on the host, with no tensors.

A sequence is a count of tokens known and tokens computed. Chunked prompts, cache hits and preemption all just
change the gap between the two.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from polyport.engine.pages import PagePool, page_key


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    """The prompt, and the answer as far as the host has seen it."""
    limit: int
    """The most tokens that it may reach."""
    reusable: int = 0
    """How many leading tokens may come from the prefix cache."""
    salt: bytes = b""
    """Whatever besides its tokens shapes its cache."""

    in_flight: int = 0
    """Tokens that the device is sampling, or has sampled and not yet handed over."""
    computed: int = 0
    """Tokens whose keys and values are in the cache, once the steps launched so far have run."""
    decoding: bool = False
    cached_tokens: int | None = None
    """The prefix hit when it was first admitted."""
    seat: int = -1
    """Its row in the tables on the device, while it runs."""
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    published: int = 0


S = TypeVar("S", bound=Sequence)


class Chunk(NamedTuple, Generic[S]):
    """Prompt tokens `start` up to `stop`. After a preemption, the answer so far counts as prompt too."""

    sequence: S
    start: int
    stop: int
    samples: bool


@dataclass
class Schedule(Generic[S]):
    decodes: list[S] = field(default_factory=list)
    """Each computes its last token, which the device still has."""
    chunks: list[Chunk[S]] = field(default_factory=list)
    admitted: list[S] = field(default_factory=list)
    grown: list[S] = field(default_factory=list)
    """Those that got one more page."""

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)

    def sampling(self) -> list[S]:
        return self.decodes + [chunk.sequence for chunk in self.chunks if chunk.samples]


class Scheduler(Generic[S]):
    """First come, first served. When pages run out, the latest arrival gives its pages up and is recomputed later."""

    def __init__(self, pages: int, page_size: int, max_sequences: int, max_tokens: int, prefix_caching: bool) -> None:
        self.pool = PagePool(pages)
        self._page_size, self._max_tokens, self._prefix_caching = page_size, max_tokens, prefix_caching
        self._free_seats = list(reversed(range(max_sequences)))
        self._waiting: OrderedDict[S, None] = OrderedDict()
        self._running: dict[S, None] = {}
        self._full = False
        """The first waiting sequence did not fit, and nothing has been freed since."""
        self.preemptions = 0

    def add(self, sequence: S) -> None:
        self._waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        """It has finished or been aborted. A step in flight may still write its pages, but before any new owner."""
        if sequence in self._running:
            self._vacate(sequence)
        self._waiting.pop(sequence, None)
        self._full = False

    def accept(self, sequence: S, token: int) -> None:
        """The device has handed over a sampled token."""
        sequence.tokens.append(token)
        sequence.in_flight -= 1
        if len(sequence.tokens) // self._page_size > sequence.published:
            self._publish(sequence)

    def schedule(self) -> Schedule[S]:
        """Assumes that the step will run, so the next can be scheduled before this one's tokens are known."""
        schedule = Schedule[S]()
        budget = self._max_tokens
        for sequence in list(self._running):
            if not budget or sequence.seat < 0:
                break
            if not sequence.decoding:
                budget -= self._add_chunk(schedule, sequence, budget)
            elif sequence.computed + 1 < sequence.limit and (
                sequence.computed < len(sequence.pages) * self._page_size or self._grow(schedule, sequence)
            ):
                sequence.computed += 1
                sequence.in_flight += 1
                schedule.decodes.append(sequence)
                budget -= 1
        # Longest first: a long row that a kernel starts last would finish alone.
        schedule.decodes.sort(key=attrgetter("computed"), reverse=True)
        while budget and self._waiting and self._free_seats and not self._full:
            sequence = next(iter(self._waiting))
            if sequence.in_flight or not self._admit(sequence):
                break
            schedule.admitted.append(sequence)
            budget -= self._add_chunk(schedule, sequence, budget)
        return schedule

    def audit(self) -> None:
        self.pool.audit(page for sequence in self._running for page in sequence.pages)

    def _add_chunk(self, schedule: Schedule[S], sequence: S, budget: int) -> int:
        start = sequence.computed
        sequence.computed = min(len(sequence.tokens), start + budget)
        sequence.decoding = sequence.computed == len(sequence.tokens)
        sequence.in_flight += sequence.decoding
        schedule.chunks.append(Chunk(sequence, start, sequence.computed, sequence.decoding))
        # Already now, so that prompts which arrive together compute their common prefix once.
        self._publish(sequence)
        return sequence.computed - start

    def _admit(self, sequence: S) -> bool:
        """It takes the pages for its whole prompt at once, so that two long prompts cannot starve each other."""
        shared: list[int] = []
        usable = min(sequence.reusable, len(sequence.tokens) - 1) if self._prefix_caching else 0
        for index in range(usable // self._page_size):
            if (page := self.pool.cached(self._key(sequence, index))) is None:
                break
            shared.append(page)
        pages = self.pool.acquire(-(-len(sequence.tokens) // self._page_size) - len(shared), shared)
        if pages is None:
            self._full = True
            return False
        sequence.pages, sequence.published, sequence.seat = pages, len(shared), self._free_seats.pop()
        sequence.computed = len(shared) * self._page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        del self._waiting[sequence]
        self._running[sequence] = None
        return True

    def _grow(self, schedule: Schedule[S], sequence: S) -> bool:
        while (page := self.pool.acquire(1)) is None:
            victim = next(reversed(self._running))
            self._vacate(victim)
            self._waiting[victim] = None
            self._waiting.move_to_end(victim, last=False)
            self._full = False
            self.preemptions += 1
            if victim is sequence:
                return False
        sequence.pages += page
        schedule.grown.append(sequence)
        return True

    def _vacate(self, sequence: S) -> None:
        del self._running[sequence]
        self.pool.release(sequence.pages)
        self._free_seats.append(sequence.seat)
        sequence.pages, sequence.seat, sequence.computed, sequence.decoding = [], -1, 0, False

    def _publish(self, sequence: S) -> None:
        if self._prefix_caching:
            for index in range(sequence.published, min(sequence.computed, len(sequence.tokens)) // self._page_size):
                self.pool.publish(sequence.pages[index], self._key(sequence, index))
                sequence.published = index + 1

    def _key(self, sequence: S, index: int) -> bytes:
        keys = sequence.page_keys
        if index == len(keys):
            start = index * self._page_size
            keys.append(page_key(keys[-1] if keys else sequence.salt, sequence.tokens[start : start + self._page_size]))
        return keys[index]
