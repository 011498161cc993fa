"""The scheduler against a model of the device that knows what each cache slot holds."""

from collections import deque
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polyport.engine import states
from polyport.engine.capacity import Capacity
from polyport.engine.pages import PagePool
from polyport.engine.schedule import Sequence
from polyport.engine.scheduler import Scheduler
from polyport.state import MOST_SNAPSHOTS


def next_token(tokens):
    return sum(tokens) * 7 % 3


class Device:
    """A slot, of a page or of the state, holds the salt and all the tokens that shaped it.

    Reading any other value is the fault to catch.
    """

    def __init__(self, capacity):
        self.capacity, self.slots, self.states, self.tables, self.truth = capacity, {}, {}, {}, {}

    def run(self, schedule):
        """Returns the count of rows, and the tokens that stand for each sequence that sampled."""
        for sequence in schedule.admitted:
            self.tables[sequence.seat], self.truth[sequence] = list(sequence.pages), list(sequence.tokens)
        for sequence, index in schedule.grown:
            self.tables[sequence.seat][index : index + 1] = [sequence.pages[index]]
        for sequence in schedule.decodes:
            self.truth[sequence] += sequence.drafts
        work = [(each, each.computed - 1 - len(each.drafts), each.computed) for each in schedule.decodes]
        work += [chunk[:3] for chunk in schedule.chunks]
        written = [self._slot(each, at) for each, start, stop in work for at in range(start, stop)]
        assert len(written) == len(set(written))
        for sequence, start, stop in work:
            self.slots |= {self._slot(sequence, at): self._value(sequence, at) for at in range(start, stop)}
        for sequence, _, stop in work:
            assert all(self.slots[self._slot(sequence, at)] == self._value(sequence, at) for at in range(stop))
        if self.capacity.states:
            self._recur(work, schedule.moves, decodes=len(schedule.decodes))
        return len(written), [(each, self._sample(each)) for each in dict.fromkeys(schedule.sampling())]

    def _recur(self, work, moves, decodes):
        targets = [slot for _, own in moves for slot in own.values()]
        assert len(targets) == len(set(targets))
        for index, (sequence, start, stop) in enumerate(work):
            source, own = moves[index]
            assert self.states[source] == self._value(sequence, start - 1) if start else source == -1
            assert source not in targets or source == own[0 if index < decodes else stop - start - 1]
            assert (
                len(own) == stop - start if index < decodes else len(own.keys() - {stop - start - 1}) <= MOST_SNAPSHOTS
            )
        for (sequence, start, _), (_, own) in zip(work, moves, strict=True):
            self.states |= {slot: self._value(sequence, start + row) for row, slot in own.items()}

    def _sample(self, sequence):
        tokens = self.truth[sequence]
        del tokens[len(tokens) - len(sequence.drafts) :]
        count = len(tokens)
        for draft in (*sequence.drafts, None):
            tokens.append(next_token(tokens))
            if tokens[-1] != draft:
                break
        return tokens[count:]

    def _slot(self, sequence, at):
        return self.tables[sequence.seat][at // self.capacity.page_size], at % self.capacity.page_size

    def _value(self, sequence, at):
        return sequence.salt, tuple(self.truth[sequence][: at + 1])


def guess(tokens, count):
    """Right, except at every fifth position."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(tokens) + (len(tokens) % 5 == 0))
    return tokens[len(tokens) - count :]


arrivals = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=14), st.integers(1, 10), st.sampled_from([b"", b"x"])
)
events = st.one_of(arrivals, arrivals, st.integers(0, 30), st.booleans(), st.booleans(), st.booleans())


@settings(max_examples=800)
@given(
    st.lists(events, min_size=5, max_size=60),
    st.sampled_from([1, 2, 4]),
    st.integers(0, 6),
    st.integers(1, 5),
    st.integers(1, 20),
    st.booleans(),
    st.sampled_from([0, 1, 3, 12]),
    st.integers(0, 3),
    st.booleans(),
    st.sampled_from([1, 1, 2, 3]),
)
def test_no_page_or_state_is_leaked_or_booked_twice(
    events, page_size, spare_pages, seats, budget, prefix_caching, spare_states, drafts, draft_head, stages
):
    """Requests arrive and are aborted at random, and a step may stay in flight while the next is scheduled."""
    pages, seats = 24 // page_size + spare_pages, min(seats, budget)
    capacity = Capacity(
        24,
        seats,
        budget,
        pages,
        page_size,
        spare_states and seats + spare_states,
        drafts,
        budget,
        draft_head and drafts > 0,
        stages=stages,
    )
    with mock.patch.multiple(states, _MILESTONE=4, _TAIL=2):
        scheduler, device, live, in_flight = Scheduler(capacity, prefix_caching), Device(capacity), [], deque()
        scheduled = deque()

        def step(overlap):
            while len(scheduled) < stages and (schedule := scheduler.schedule()):
                scheduled.append(schedule)
            if schedule := scheduled and scheduled.popleft():
                rows, sampled = device.run(schedule)
                assert rows <= budget
                assert all(chunk.samples for chunk in schedule.chunks[:-1])
                in_flight.append((sampled, schedule.drafts))
                if stages > 1:
                    scheduler.release()
            while len(in_flight) > bool(overlap and schedule and not schedule.drafts):
                sampled, verified = in_flight.popleft()
                for sequence, tokens in (each for each in sampled if each[0] in live):
                    if verified:
                        scheduler.settle(sequence, len(tokens) - 1)
                    for token in tokens:
                        assert token == next_token(sequence.tokens)
                        scheduler.accept([sequence], [token])
                    assert len(sequence.tokens) <= sequence.limit
                    if len(sequence.tokens) == sequence.limit:
                        live.remove(sequence)
                        scheduler.remove(sequence)
                    elif sequence.decoding and not any(later for _, later in in_flight):
                        sequence.drafts = guess(sequence.tokens, drafts)
            scheduler.audit()

        for event in events:
            if isinstance(event, bool):
                step(overlap=event)
            elif isinstance(event, tuple):
                prompt, answer, salt = event
                live.append(Sequence(prompt, len(prompt) + answer, reusable=99, salt=salt))
                scheduler.add(live[-1])
            elif event < len(live):
                scheduler.remove(live.pop(event))
        for index in range(3000):
            if live or scheduled:
                step(overlap=index % 3)
    assert not live
    assert scheduler.pool.available == pages
    assert not scheduler.states or scheduler.states.pool.available == capacity.states


@pytest.mark.parametrize("draft_head", [False, True])
@pytest.mark.parametrize("was_preempted", [False, True])
@pytest.mark.parametrize("differs_at", [5, 35, 36, 37, 68, 99])
def test_borrowed_keys_are_the_sequences_own(differs_at, was_preempted, draft_head):
    def keys(with_kin):
        capacity = Capacity(200, 4, 512, 200, page_size=4, drafts=1, drafts_in_cache=draft_head)
        scheduler, sequence = Scheduler(capacity, True), Sequence([1] * 100, 200, reusable=200)
        sequence.tokens[differs_at] = 2
        if was_preempted:
            scheduler._key(sequence, 0), scheduler._key(sequence, 1)
        for each in [Sequence([1] * 100, 200, reusable=200) for _ in range(2 * with_kin)] + [sequence]:
            scheduler.add(each)
        scheduler.schedule(), scheduler.schedule()
        return sequence.page_keys

    assert keys(with_kin=True) == keys(with_kin=False)


@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_lone_prompts_pages_are_digested_after_its_launch_and_before_the_next_lookup(is_aborted):
    scheduler = Scheduler(Capacity(200, 4, 512, 200, page_size=4), prefix_caching=True)
    first, second = (Sequence([1] * 100, 200, reusable=200) for _ in range(2))
    scheduler.add(first)
    scheduler.schedule()
    assert len(first.page_keys) == 1
    if is_aborted:
        scheduler.remove(first)
    scheduler.add(second)
    scheduler.schedule()
    assert second.cached_tokens == 96


def test_the_audit_notices_a_leak_and_a_double_booking():
    pool = PagePool(4)
    pages = pool.acquire(2)
    pool.audit(pages)
    for held in (pages[:1], pages + pages[:1]):
        with pytest.raises(AssertionError):
            pool.audit(held)


def test_a_blocked_queue_costs_no_lookups(monkeypatch):
    """The host's work per step must not grow with the waiting queue, or with the length of its first prompt."""
    scheduler = Scheduler(Capacity(max_len=400, sequences=8, rows=512, pages=100, page_size=4), prefix_caching=True)
    running = Sequence([1] * 200, 300, reusable=300)
    for sequence in (running, *(Sequence([1] * 100 + [2] * 290, 400, reusable=400) for _ in range(1000))):
        scheduler.add(sequence)
    scheduler.schedule()
    monkeypatch.setattr(scheduler.pool, "cached", lambda key: pytest.fail("looked up again"))
    for _ in range(20):
        scheduler.accept([running], [0])
        assert scheduler.schedule().decodes == [running]
