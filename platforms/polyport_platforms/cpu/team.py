"""A team of threads that runs native calls: at once, or as a recorded list that never returns to Python."""

import ctypes
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from polyport_platforms.cpu import workers
from polyport_platforms.cpu.arena import aligned, mapped
from polyport_platforms.cpu.native import compile_function

NATIVE_CALLS = "native_calls"
SCRATCH_FLOATS = 2**20 - 16
"""What each task may use. One more cache line lies before it."""
_REUSED_SIZES = range(2**20, 2**26)
"""The heap gives such buffers back to the system after each layer, and a prompt then pays for their pages again."""
_LEAD = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
"""It takes the calls as bytes."""


class Team:
    """Also the platform's recorder. Calls hold bare addresses, so kernels take their buffers from `empty`."""

    mechanism = NATIVE_CALLS

    def __init__(self, threads: int) -> None:
        self.threads = threads
        # Not tensors: a helper thread that freed one while Python exits would abort the process.
        self._control = mapped(8 * workers.CONTROL_WORDS).view(np.int64)
        self._control[[workers.THREADS, workers.ASLEEP]] = threads, threads - 1
        self._scratch = aligned(threads * (64 + 4 * SCRATCH_FLOATS)).reshape(threads, -1)[:, 64:]
        self._counters = torch.empty(0, dtype=torch.int64)
        lead = ctypes.cast(_compile(workers.lead, 5), _LEAD)
        self._lead = partial(lead, self._control.ctypes.data, self._scratch.ctypes.data)
        self._busy = threading.Lock()
        self._recorded: list[bytes] | None = None
        self._idle_blocks: defaultdict[tuple[bool, int], list[np.ndarray]] = defaultdict(list)
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        disbanded = threading.Event()
        for thread, alarm in enumerate(self._alarms, 1):
            arguments = (_compile(workers.assist, 3), self._control, thread, self._scratch[thread], alarm, disbanded)
            threading.Thread(target=_help, args=arguments, name=f"polyport-cpu-{thread}", daemon=True).start()
        for alarm in self._alarms:
            weakref.finalize(self, _disband, disbanded, alarm).atexit = False

    def run(self, *calls: bytes) -> None:
        """Each call starts once all tasks of the one before have finished."""
        if self._recorded is None:
            self._execute(b"".join(calls), len(calls))
        else:
            self._recorded += calls

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """While recording, the memory outlives the tensor, and passes to a later call once the tensor is dropped."""
        size, recording = math.prod(shape) * dtype.itemsize, self._recorded is not None
        if not (recording or size in _REUSED_SIZES):
            return torch.empty(shape, dtype=dtype)
        idle = self._idle_blocks[recording, size.bit_length()]
        block = idle.pop() if idle else aligned(2 ** size.bit_length())
        lent = block[:size]
        weakref.finalize(lent, idle.append, block).atexit = False
        return torch.from_numpy(lent).view(dtype).view(shape)

    def begin(self) -> None:
        self._recorded = []

    def end(self) -> Callable[[object], None]:
        calls, self._recorded = self._recorded or [], None
        program = b"".join(calls)
        return lambda _batch: self._execute(program, len(calls))

    def _execute(self, calls: bytes, count: int) -> None:
        with self._busy:
            words = count * (self.threads + 1) * workers.LINE
            if words > self._counters.shape[0]:
                self._counters = torch.empty(words, dtype=torch.int64)
            if self._control[workers.ASLEEP]:
                for alarm in self._alarms:
                    alarm.set()
            self._lead(calls, count, self._counters.data_ptr())


def _compile(function: Callable[..., None], parameters: int) -> Any:
    """Through ctypes, which lets go of the GIL during the call."""
    return compile_function(function, types.void(*[types.int64] * parameters)).ctypes


def _help(
    assist: Any,
    control: np.ndarray,
    thread: int,
    scratch: np.ndarray,
    alarm: threading.Event,
    disbanded: threading.Event,
) -> None:
    addresses = control.ctypes.data, thread, scratch.ctypes.data
    while alarm.wait() and not disbanded.is_set():
        alarm.clear()
        assist(*addresses)


def _disband(disbanded: threading.Event, alarm: threading.Event) -> None:
    disbanded.set()
    alarm.set()
