"""The native side of a team: how its threads share out the tasks of a list of calls.

Each thread has its own stretch of a call's tasks, which keeps its reads of memory in order, and then takes what the
others have left. Nobody waits for a thread, only for its tasks, so one that sleeps or loses its core holds up little.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types

from polyport_platforms.cpu.native import I32, I64, Pointer, call_external, inlined, instruction, outlined

LINE = 16
"""Words between counters, so that no two share a cache line or its prefetched neighbour."""
JOB, CALLS, CALL_COUNT, COUNTERS, THREADS = range(5)
"""Words of the control block. The job's number is odd while it is open."""
INSIDE, ASLEEP = LINE, 2 * LINE
CONTROL_WORDS = 3 * LINE
WORDS = types.CPointer(types.int64)

_SPINS_BEFORE_YIELDING = 2000
_SPINS_BEFORE_SLEEPING = 8000


@instruction(WORDS)
def _words(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


@instruction(types.int64)
def _read(builder: ir.IRBuilder, words: Pointer, index: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.gep(words.value, [index]), "seq_cst", 8)


@instruction(types.int64)
def _fetch_add(builder: ir.IRBuilder, words: Pointer, index: ir.Value, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", builder.gep(words.value, [index]), amount, "seq_cst")


@instruction()
def _run_task(
    builder: ir.IRBuilder, function: ir.Value, arguments: ir.Value, task: ir.Value, scratch: ir.Value
) -> None:
    callee = builder.inttoptr(function, ir.FunctionType(ir.VoidType(), [I64] * 4).as_pointer())
    builder.call(callee, [arguments, task, scratch, I64(0)])


@instruction(types.int64)
def _relax(builder: ir.IRBuilder, spins: ir.Value) -> ir.Value:
    with builder.if_then(builder.icmp_signed(">", spins, I64(_SPINS_BEFORE_YIELDING))):
        call_external(builder, "sched_yield", I32)
    if platform.machine() == "x86_64":
        call_external(builder, "llvm.x86.sse2.pause", ir.VoidType())
    return builder.add(spins, I64(1))


@outlined
def _work(control: Any, thread: int, scratch: int) -> None:
    threads, address = control[THREADS], control[CALLS]
    for index in range(control[CALL_COUNT]):
        call, counters = _words(address), _words(control[COUNTERS] + index * (threads + 1) * LINE * 8)
        tasks, finished = call[2], threads * LINE
        for turn in range(threads):
            owner = (thread + turn) % threads
            first, stop = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
            done = 0
            while first + _read(counters, owner * LINE) < stop:
                task = first + _fetch_add(counters, owner * LINE, 1)
                if task < stop:
                    _run_task(call[1], address + 24, task, scratch)
                    done += 1
            if done and _fetch_add(counters, finished, done) + done == tasks:
                break
        spins = 0
        while _read(counters, finished) < tasks:
            spins = _relax(spins)
        address += 8 * call[0]


@inlined
def _wait_until_empty(control: Any) -> None:
    spins = 0
    while _read(control, INSIDE):
        spins = _relax(spins)


def lead(control_address: int, calls: int, count: int, counters: int, scratch: int) -> None:
    """Run the calls in order, with whichever helpers turn up."""
    control = _words(control_address)
    for line in range(count * (control[THREADS] + 1)):
        _words(counters)[line * LINE] = 0
    control[CALLS], control[CALL_COUNT], control[COUNTERS] = calls, count, counters
    _fetch_add(control, JOB, 1)
    _work(control, 0, scratch)
    _fetch_add(control, JOB, 1)
    _wait_until_empty(control)


def assist(control_address: int, thread: int, scratch: int) -> None:
    """Join each job that opens. Returns after a few idle milliseconds."""
    control = _words(control_address)
    _fetch_add(control, ASLEEP, -1)
    spins, last_job = 0, 0
    while spins < _SPINS_BEFORE_SLEEPING:
        job = _read(control, JOB)
        if job % 2 and job != last_job:
            _fetch_add(control, INSIDE, 1)
            if _read(control, JOB) == job:  # still open, and now it cannot be freed under us
                _work(control, thread, scratch)
            _fetch_add(control, INSIDE, -1)
            spins, last_job = 0, job
        spins = _relax(spins)
    _fetch_add(control, ASLEEP, 1)
