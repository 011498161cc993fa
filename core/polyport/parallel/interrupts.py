"""Ctrl-C must not strike the user's process in the middle of something that the other ranks take part in."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_deferring = threading.Lock()


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ctrl-C takes effect at the end of the outermost one."""
    if threading.current_thread() is not threading.main_thread() or _deferring.locked():
        yield
        return
    caught: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        with _deferring:
            yield
    finally:
        signal.signal(signal.SIGINT, before)
        if caught:
            signal.raise_signal(signal.SIGINT)
