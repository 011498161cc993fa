"""Ctrl-C must not strike the user's process in the middle of something that the other ranks take part in."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ctrl-C takes effect at the end of the outermost one, to which the inner ones pass it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    before = _signal.signal(_signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        _signal.signal(_signal.SIGINT, before)
        if caught:
            _signal.raise_signal(_signal.SIGINT)
