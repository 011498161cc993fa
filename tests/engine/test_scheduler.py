"""The scheduler against a model of the device that knows what each cache slot holds."""

from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polyport.engine.capacity import Capacity
from polyport.engine.pages import PagePool
from polyport.engine.scheduler import Scheduler, Sequence


def next_token(tokens):
    return sum(tokens) * 7 % 3


class Device:
    """A slot holds the salt and all the tokens that shaped it. Reading any other value is the fault to catch."""

    def __init__(self, page_size):
        self.page_size, self.slots, self.tables, self.last_token, self.truth = page_size, {}, {}, {}, {}

    def run(self, schedule):
        for sequence in schedule.admitted:
            self.tables[sequence.seat], self.truth[sequence] = list(sequence.pages), list(sequence.tokens)
        for sequence, index in schedule.grown:
            self.tables[sequence.seat][index:] = [sequence.pages[index]]
        for sequence in schedule.decodes:
            self.truth[sequence].append(self.last_token[sequence.seat])
        work = [(each, each.computed - 1, each.computed) for each in schedule.decodes]
        work += [chunk[:3] for chunk in schedule.chunks]
        written = [self._slot(each, at) for each, start, stop in work for at in range(start, stop)]
        assert len(written) == len(set(written))
        for sequence, start, stop in work:
            self.slots |= {self._slot(sequence, at): self._value(sequence, at) for at in range(start, stop)}
        for sequence, _, stop in work:
            assert all(self.slots[self._slot(sequence, at)] == self._value(sequence, at) for at in range(stop))
        sampled = [(each, next_token(self.truth[each])) for each in schedule.sampling()]
        self.last_token |= {each.seat: token for each, token in sampled}
        return len(written), sampled

    def _slot(self, sequence, at):
        return self.tables[sequence.seat][at // self.page_size], at % self.page_size

    def _value(self, sequence, at):
        return sequence.salt, tuple(self.truth[sequence][: at + 1])


arrivals = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=14), st.integers(1, 10), st.sampled_from([b"", b"x"])
)
events = st.one_of(arrivals, arrivals, st.integers(0, 30), st.booleans(), st.booleans(), st.booleans())


@settings(max_examples=400)
@given(
    st.lists(events, min_size=5, max_size=60),
    st.sampled_from([1, 2, 4]),
    st.integers(0, 6),
    st.integers(1, 5),
    st.integers(1, 20),
    st.booleans(),
)
def test_no_page_is_leaked_or_booked_twice(events, page_size, spare_pages, seats, budget, prefix_caching):
    """Requests arrive and are aborted at random, and a step may stay in flight while the next is scheduled."""
    pages = 24 // page_size + spare_pages
    scheduler = Scheduler(Capacity(24, min(seats, budget), budget, pages, page_size), prefix_caching)
    device, live, in_flight = Device(page_size), [], deque()

    def step(overlap):
        if schedule := scheduler.schedule():
            rows, sampled = device.run(schedule)
            assert rows <= budget
            assert all(chunk.samples for chunk in schedule.chunks[:-1])
            in_flight.append(sampled)
        while len(in_flight) > bool(overlap and schedule):
            for sequence, token in in_flight.popleft():
                if sequence in live:
                    assert token == next_token(sequence.tokens)
                    scheduler.accept(sequence, token)
                    if len(sequence.tokens) == sequence.limit:
                        live.remove(sequence)
                        scheduler.remove(sequence)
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
    for _ in range(3000):
        if live:
            step(overlap=True)
    assert not live
    assert scheduler.pool.available == pages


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
        scheduler.accept(running, 0)
        assert scheduler.schedule().decodes == [running]
