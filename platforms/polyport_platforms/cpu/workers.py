"""The native side of a team: how its threads share out the tasks of a list of calls.

Each thread has its own stretch of a call's tasks, which keeps its reads of memory in order. It then fetches what it
will read in the next call, and if the others are still not done, takes what they have left. Nobody waits for a thread,
only for its tasks, so one that sleeps or loses its core holds up little.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types

from polyport_platforms.cpu.native import (
    FUNCTION,
    HEADER_WORDS,
    I32,
    I64,
    SIZE,
    STREAM,
    STREAM_STEP,
    TASKS,
    Pointer,
    call_external,
    emit_prefetch,
    fetch_add,
    inlined,
    instruction,
    outlined,
    prefetch_to_write,
)

LINE = 16
"""Words between counters, so that no two share a cache line or its prefetched neighbour."""
JOB, CALLS, CALL_COUNT, COUNTERS, THREADS = range(5)
"""Words of the control block. The job's number is odd while it is open."""
INSIDE, ASLEEP = LINE, 2 * LINE
CONTROL_WORDS = 3 * LINE
WORDS = types.CPointer(types.int64)

_FETCHED_AT_ONCE, _MOST_FETCHED = 1024, 2**18
_SPINS_BEFORE_HELPING = 100
"""Looking at another thread's counter slows that thread by as much as a short task takes."""
_SPINS_BEFORE_YIELDING = 2000
_SPINS_BEFORE_SLEEPING = 8000


@instruction(WORDS)
def _words(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


@instruction(types.int64)
def _read(builder: ir.IRBuilder, words: Pointer, index: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.gep(words.value, [index]), "seq_cst", 8)


@instruction()
def _fetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    for offset in range(0, _FETCHED_AT_ONCE, 64):
        emit_prefetch(builder, builder.inttoptr(builder.add(address, I64(offset)), I64.as_pointer()), locality=2)


@instruction()
def _run_task(
    builder: ir.IRBuilder, function: ir.Value, arguments: ir.Value, task: ir.Value, scratch: ir.Value
) -> None:
    callee = builder.inttoptr(function, ir.FunctionType(ir.VoidType(), [I64] * 5).as_pointer())
    builder.call(callee, [arguments, task, scratch, I64(0), I64(0)])


@instruction(types.int64)
def _relax(builder: ir.IRBuilder, spins: ir.Value) -> ir.Value:
    with builder.if_then(builder.icmp_signed(">", spins, I64(_SPINS_BEFORE_YIELDING))):
        call_external(builder, "sched_yield", I32)
    if platform.machine() == "x86_64":
        call_external(builder, "llvm.x86.sse2.pause", ir.VoidType())
    return builder.add(spins, I64(1))


@inlined
def _share(address: int, owner: int, threads: int) -> tuple[int, int]:
    tasks = _words(address)[TASKS]
    return -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)


@inlined
def _take(address: int, counters: Any, owner: int, threads: int, scratch: int) -> tuple[int, bool]:
    """Run what is left of one thread's share. Returns how many tasks that was, and whether it was all of them."""
    (first, stop), done = _share(address, owner, threads), 0
    while first + _read(counters, owner * LINE) < stop:
        task = first + fetch_add(counters, owner * LINE, 1)
        if task < stop:
            _run_task(_words(address)[FUNCTION], address + 8 * HEADER_WORDS, task, scratch)
            done += 1
    return done, 0 < done == stop - first


@inlined
def _upcoming(address: int, thread: int, threads: int) -> tuple[int, int]:
    """The addresses between which a thread will first read in a call."""
    call, (first, stop) = _words(address), _share(address, thread, threads)
    start = call[STREAM] + first * call[STREAM_STEP]
    return start, start + min((stop - first) * call[STREAM_STEP], _MOST_FETCHED)


@outlined
def _work(control: Any, thread: int, scratch: int) -> None:
    threads, address, count = control[THREADS], control[CALLS], control[CALL_COUNT]
    finished, patience = threads * LINE, _SPINS_BEFORE_HELPING
    for index in range(count):
        counters = _words(control[COUNTERS] + index * (threads + 1) * LINE * 8)
        tasks, following = _words(address)[TASKS], address + 8 * _words(address)[SIZE]
        _words(scratch)[-1] = 0
        _fetch(following)
        prefetch_to_write(counters, finished + (1 + thread) * LINE)
        done = _take(address, counters, thread, threads, scratch)[0]
        fetched, fetch_stop = _upcoming(following, thread, threads) if index + 1 < count else (0, 0)
        for _ in range(4 if fetched < fetch_stop else 0):
            _fetch(fetched)
            fetched += _FETCHED_AT_ONCE
        if done:
            fetch_add(counters, finished, done)
        spins, helps_at, patience = 0, patience, _SPINS_BEFORE_HELPING
        while _read(counters, finished) < tasks:
            if helps_at <= spins < helps_at + threads - 1:
                done, absent = _take(address, counters, (thread + 1 + spins - helps_at) % threads, threads, scratch)
                if done:
                    fetch_add(counters, finished, done)
                if absent:
                    patience = 0
            elif fetched < fetch_stop:
                _fetch(fetched)
                fetched += _FETCHED_AT_ONCE
            spins = _relax(spins)
        address = following


@inlined
def _wait_until_empty(control: Any) -> None:
    spins = 0
    while _read(control, INSIDE):
        spins = _relax(spins)


def lead(control_address: int, scratch: int, calls: int, count: int, counters: int) -> None:
    """Run the calls in order, with whichever helpers turn up."""
    control = _words(control_address)
    for line in range(count * (control[THREADS] + 1)):
        _words(counters)[line * LINE] = 0
    control[CALLS], control[CALL_COUNT], control[COUNTERS] = calls, count, counters
    fetch_add(control, JOB, 1)
    _work(control, 0, scratch)
    fetch_add(control, JOB, 1)
    _wait_until_empty(control)


def assist(control_address: int, thread: int, scratch: int) -> None:
    """Join each job that opens. Returns after a few idle milliseconds."""
    control = _words(control_address)
    fetch_add(control, ASLEEP, -1)
    spins, last_job = 0, 0
    while spins < _SPINS_BEFORE_SLEEPING:
        job = _read(control, JOB)
        if job % 2 and job != last_job:
            fetch_add(control, INSIDE, 1)
            if _read(control, JOB) == job:  # still open, and now it cannot be freed under us
                _work(control, thread, scratch)
            fetch_add(control, INSIDE, -1)
            spins, last_job = 0, job
        spins = _relax(spins)
    fetch_add(control, ASLEEP, 1)
