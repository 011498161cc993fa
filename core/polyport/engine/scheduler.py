"""Who runs in the next step. This is bookkeeping on the host, with no tensors."""

from collections import OrderedDict, deque
from operator import attrgetter
from typing import Generic

from polyport.engine.capacity import Capacity
from polyport.engine.pages import PagePool, page_key
from polyport.engine.schedule import Chunk, S, Schedule
from polyport.engine.states import StatePool
from polyport.errors import AdapterError
from polyport.lora.slots import AdapterSlots

_PAGES_COMPARED_AT_ONCE = 8


class Scheduler(Generic[S]):
    """First come, first served. When pages run out, the latest arrival gives its pages up and is recomputed later."""

    def __init__(self, capacity: Capacity, prefix_caching: bool, adapters: AdapterSlots | None = None) -> None:
        self._adapters = adapters
        self.pool = PagePool(capacity.pages)
        self.states = StatePool(capacity.states, capacity.page_size, prefix_caching) if capacity.states else None
        self._capacity, self._page_size, self._prefix_caching = capacity, capacity.page_size, prefix_caching
        self._lookahead = int(capacity.drafts_in_cache)
        """A draft head's keys and values depend on the next token, so a page's key must too."""
        self._free_seats = list(reversed(range(capacity.sequences)))
        self._waiting: OrderedDict[S, None] = OrderedDict()
        self._running: dict[S, None] = {}
        self._full = False
        """The first waiting sequence did not fit, and nothing has been freed since."""
        self._queued: deque[set[S]] = deque()
        """In a pipeline: the sequences of each step that the last stage has yet to launch. They keep what they hold."""
        self._leaving: dict[S, None] = {}
        self._latest_hits: dict[bytes, S] = {}
        """By the key of a first page: the latest running sequence that found it in the cache."""
        self._unpublished: S | None = None
        """The last prompt scheduled. Its digests wait until someone may look for them, so its step starts sooner."""
        self._epoch = self.preemptions = 0

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, sequence: S) -> None:
        self._waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        """It has finished or been aborted. A step in flight may still write its pages, but before any new owner."""
        if self._is_queued(sequence):
            self._leaving[sequence] = None
        elif sequence in self._running:
            self._vacate(sequence)
        self._waiting.pop(sequence, None)
        self._full = False

    def preempt(self, sequence: S) -> None:
        """It gives up all that it holds, and goes to the front of the queue."""
        self._vacate(sequence)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
        self._full = False
        self.preemptions += 1

    def restart(self, sequence: S) -> None:
        """Its tokens in flight are void. It is computed again, with nothing from the prefix cache."""
        if sequence in self._running:
            self.preempt(sequence)
        sequence.in_flight, sequence.reusable, sequence.cached_tokens = 0, 0, None

    def forget_prefixes(self) -> None:
        """Later admissions get new keys, so they find nothing that is cached now or that running sequences add."""
        self._epoch += 1

    def release(self) -> None:
        """In a pipeline: the last stage has launched the oldest step."""
        self._queued.popleft()
        for sequence in [each for each in self._leaving if not self._is_queued(each)]:
            del self._leaving[sequence]
            self._vacate(sequence)
            self._full = False

    def settle(self, sequence: S, accepted: int) -> None:
        """This many of its drafts were right. `accept` follows for each of them, and for one more token."""
        if self.states and sequence.drafts:
            self.states.commit(sequence.trail, sequence.computed - len(sequence.drafts) - 1, accepted + 1)
        sequence.computed -= len(sequence.drafts) - accepted
        sequence.in_flight += accepted
        sequence.drafts = []

    def accept(self, sequences: list[S], tokens: list[int]) -> None:
        """The device has handed over a sampled token for each."""
        for sequence, token in zip(sequences, tokens, strict=True):
            sequence.tokens.append(token)
            sequence.in_flight -= 1
            if len(sequence.tokens) // self._page_size > sequence.published:
                self._publish(sequence)

    def schedule(self, admissions: int | None = None) -> Schedule[S]:
        """Assumes that the step will run, so the next can be scheduled before this one's tokens are known.

        Only the loading of adapters depends on time. So a rank that follows another waits for them, and is told after
        how many `admissions` its leader had to stop for one.
        """
        self._publish_deferred()
        schedule = Schedule[S]()
        budget = self._add_running(schedule)
        if self._capacity.drafts or self.states:
            budget -= self._add_drafts_and_states(schedule, budget)
        # Longest first: a long row that a kernel starts last would finish alone.
        schedule.decodes.sort(key=attrgetter("computed"), reverse=True)
        self._add_waiting(schedule, budget, admissions)
        if self._capacity.drafts_in_cache:
            for sequence in dict.fromkeys(schedule.sampling()):
                self._reserve(schedule, sequence, sequence.computed + self._capacity.drafts - 1)
        if self.states:
            schedule.moves = [(each.trail.source, each.trail.targets) for each in schedule.sequences]
            self.states.finish_scheduling()
        if self._capacity.stages > 1 and schedule:
            self._queued.append(set(schedule.sequences))
        return schedule

    def audit(self) -> None:
        self.pool.audit(page for sequence in self._running for page in sequence.pages)
        if self.states:
            self.states.audit(sequence.trail for sequence in self._running)

    def _add_running(self, schedule: Schedule[S]) -> int:
        """Returns the rows that are left."""
        budget = self._capacity.rows
        for sequence in list(self._running) if self._capacity.stages == 1 else self._next_in_pipeline():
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
        return budget

    def _add_waiting(self, schedule: Schedule[S], budget: int, admissions: int | None) -> None:
        if self._adapters:
            self._adapters.begin_step(others_run=bool(schedule) and admissions is None)
        while budget and self._waiting and self._free_seats and not self._full:
            sequence = next(iter(self._waiting))
            if sequence.in_flight or len(schedule.admitted) == admissions:
                break
            schedule.awaits_adapter = not self._has_adapter(schedule, sequence)
            if schedule.awaits_adapter or not self._admit(sequence):
                break
            schedule.admitted.append(sequence)
            budget -= self._add_chunk(schedule, sequence, budget)

    def _next_in_pipeline(self) -> list[S]:
        """A token must come out of the last stage before it can enter the first. So each step takes only its share."""
        ready = [each for each in self._running if not each.in_flight and each not in self._leaving]
        surplus = set([each for each in ready if each.decoding][-(-len(self._running) // self._capacity.stages) :])
        return [each for each in ready if each not in surplus]

    def _is_queued(self, sequence: S) -> bool:
        return any(sequence in step for step in self._queued)

    def _add_drafts_and_states(self, schedule: Schedule[S], budget: int) -> int:
        """Drafts take only what is left over: of the step's rows, of pages, and of state slots."""
        count = len(schedule.decodes)
        share = min(min(budget, self._capacity.verify_rows - count) // max(count, 1), self._capacity.drafts)
        for sequence in schedule.decodes:
            start = sequence.computed - 1
            if sequence.drafts:
                drafts = min(len(sequence.drafts), share, sequence.limit - start - 2) if sequence.in_flight == 1 else 0
                drafts = min(drafts, self._reserve(schedule, sequence, start + 1 + drafts) - start - 1)
                if drafts > 0 and (not self.states or self.states.speculate(sequence.trail, drafts)):
                    sequence.drafts = sequence.drafts[:drafts]
                    sequence.computed += drafts
                    schedule.drafts += drafts
                    continue
                sequence.drafts = []
            if self.states:
                self.states.advance(sequence.trail, start, start + 1, decoding=True)
        return schedule.drafts

    def _reserve(self, schedule: Schedule[S], sequence: S, tokens: int) -> int:
        """Take pages for this many tokens if there are any, and return how many it has room for."""
        while len(sequence.pages) * self._page_size < min(tokens, sequence.limit) and (page := self.pool.acquire(1)):
            schedule.grown.append((sequence, len(sequence.pages)))
            sequence.pages += page
        return len(sequence.pages) * self._page_size

    def _add_chunk(self, schedule: Schedule[S], sequence: S, budget: int) -> int:
        start = sequence.computed
        sequence.computed = min(len(sequence.tokens), start + budget)
        sequence.decoding = sequence.computed == len(sequence.tokens)
        sequence.in_flight += sequence.decoding
        schedule.chunks.append(Chunk(sequence, start, sequence.computed, sequence.decoding))
        if self.states:
            self.states.advance(sequence.trail, start, sequence.computed, decoding=False)
        self._publish_deferred()
        self._unpublished = sequence
        if self.states or self._waiting:  # prompts that arrive together compute their common prefix once
            self._publish_deferred()
        return sequence.computed - start

    def _has_adapter(self, schedule: Schedule[S], sequence: S) -> bool:
        """Later arrivals wait behind it, or busy adapters could keep their slots for ever."""
        if not (self._adapters and sequence.adapter):
            return True
        try:
            slot = self._adapters.ready_slot(sequence.adapter)
        except AdapterError as error:
            schedule.failed.append((sequence, str(error)))
            return False
        sequence.adapter_slot = -1 if slot is None else slot
        return slot is not None

    def _admit(self, sequence: S) -> bool:
        """It takes the pages for its whole prompt at once, so that two long prompts cannot starve each other."""
        if sequence.epoch != self._epoch:
            sequence.epoch, sequence.page_keys = self._epoch, []
        shared = self._cached_pages(sequence) if self._prefix_caching else []
        fork, resume = len(shared) * self._page_size, -1
        while self.states and shared and resume < 0:
            if (snapshot := self.states.pool.cached(sequence.page_keys[len(shared) - 1])) is None:
                shared.pop()
            elif self.states.is_unwritten(resume := snapshot):
                return False
        pages = self.pool.acquire(-(-len(sequence.tokens) // self._page_size) - len(shared), shared)
        if pages is None:
            self._full = True
            return False
        if self.states:
            if (trail := self.states.admit(resume, fork, len(sequence.tokens))) is None:
                self.pool.release(pages)  # running sequences hold their extra slots for only a step or two
                return False
            sequence.trail = trail
        sequence.pages, sequence.published, sequence.seat = pages, len(shared), self._free_seats.pop()
        sequence.computed = len(shared) * self._page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        del self._waiting[sequence]
        self._running[sequence] = None
        if shared:
            self._latest_hits[sequence.page_keys[0]] = sequence
        if self._adapters and sequence.adapter:
            self._adapters.hold(sequence.adapter, +1)
        return True

    def _cached_pages(self, sequence: S) -> list[int]:
        usable = min(sequence.reusable, len(sequence.tokens) - 1) // self._page_size
        if usable and (kin := self._latest_hits.get(self._key(sequence, 0))):
            self._borrow_keys(sequence, kin)
        pages = self.pool.leading(sequence.page_keys[:usable])
        while len(pages) < usable and (page := self.pool.cached(self._key(sequence, len(pages)))) is not None:
            pages.append(page)
        return pages

    def _borrow_keys(self, sequence: S, kin: S) -> None:
        """Comparing tokens is many times faster than a digest of them, and the device may be waiting."""
        keys = sequence.page_keys
        if kin.digests != sequence.digests or kin.page_keys[: len(keys)] != keys:
            return
        while borrowed := kin.page_keys[len(keys) : len(keys) + _PAGES_COMPARED_AT_ONCE]:
            span = slice(len(keys) * self._page_size, (len(keys) + len(borrowed)) * self._page_size + self._lookahead)
            if sequence.tokens[span] != kin.tokens[span]:
                return
            keys += borrowed

    def _grow(self, schedule: Schedule[S], sequence: S) -> bool:
        while (page := self.pool.acquire(1)) is None:
            if self._is_queued(victim := next(reversed(self._running))):
                return False
            self.preempt(victim)
            if victim is sequence:
                return False
        schedule.grown.append((sequence, len(sequence.pages)))
        sequence.pages += page
        return True

    def _vacate(self, sequence: S) -> None:
        self._publish_deferred()
        del self._running[sequence]
        if sequence.page_keys and self._latest_hits.get(sequence.page_keys[0]) is sequence:
            del self._latest_hits[sequence.page_keys[0]]
        self.pool.release(sequence.pages)
        self._free_seats.append(sequence.seat)
        if self.states:
            self.states.vacate(sequence.trail)
        if self._adapters and sequence.adapter:
            self._adapters.hold(sequence.adapter, -1)
        sequence.drafts = []
        sequence.pages, sequence.seat, sequence.computed, sequence.decoding = [], -1, 0, False

    def _publish_deferred(self) -> None:
        if self._unpublished:
            self._publish(self._unpublished)
            self._unpublished = None

    def _publish(self, sequence: S) -> None:
        if self._prefix_caching:
            settled = min(sequence.computed, len(sequence.tokens) - self._lookahead)
            for index in range(sequence.published, settled // self._page_size):
                key = self._key(sequence, index)
                self.pool.publish(sequence.pages[index], key)
                if self.states:
                    self.states.publish(sequence.trail, (index + 1) * self._page_size, key)
                sequence.published = index + 1

    def _key(self, sequence: S, index: int) -> bytes:
        keys = sequence.page_keys
        if index == len(keys):
            start, stop = index * self._page_size, (index + 1) * self._page_size
            previous = keys[-1] if keys else page_key(sequence.salt, [sequence.epoch])
            for position, digest in sequence.digests:
                if start <= max(position, 0) < stop:
                    previous = page_key(previous + digest, [position])
            keys.append(page_key(previous, sequence.tokens[start : stop + self._lookahead]))
        return keys[index]
