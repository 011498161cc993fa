"""Telling a start that has hung from a slow one. A load or a compile may take any time, so only idleness is limited."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
from torch import distributed

from polyport.errors import EngineError

_BUSY_SHARE = 0.1
"""Of one core. A rank that only waits for the others takes less, in polling."""
_BUSY_BYTES = 2**20
_LONGEST_INTERVAL = 5.0


class Activity:
    """Of this process and all below it, such as compilers. One thread uses it, and its own work does not count."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[float, int]] = {}
        self._looked = time.monotonic()

    def has_advanced(self) -> bool:
        """Since the last call. Bytes add up over calls, so a disk can be very slow."""
        own, now, advanced = psutil.Process(), time.monotonic(), False
        for process in (own, *own.children(recursive=True)):
            with suppress(psutil.Error):
                seconds = sum(process.cpu_times()[:4]) - (time.thread_time() if process is own else 0)
                size = process.memory_info().rss  # it grows as a mapped file is read, from any file system
                if hasattr(process, "io_counters"):  # not on macOS
                    size += sum(process.io_counters()[2:4])
                seconds_before, size_before = self._seen.get(process.pid, (0, 0))
                moved = abs(size - size_before) >= _BUSY_BYTES
                advanced |= moved or seconds - seconds_before > _BUSY_SHARE * (now - self._looked)
                advanced |= process is not own and process.status() == psutil.STATUS_RUNNING  # on a crowded machine
                self._seen[process.pid] = seconds, size if moved else size_before
        self._looked = now
        return advanced


def arrive(store: distributed.Store, rank: int) -> None:
    """At a point where the ranks wait for each other."""
    store.add(f"arrivals {rank}", 1)


def arrivals(store: distributed.Store, size: int) -> list[int]:
    return [store.add(f"arrivals {rank}", 0) for rank in range(size)]


@contextmanager
def stalls_limited(
    store: distributed.Store, size: int, seconds: float, give_up: Callable[[str], None] | None = None
) -> Iterator[None]:
    """Tells the other ranks whenever this one advances. `give_up` must break off the wait for them."""
    # A connection serves one call at a time, and some calls wait for a rank.
    store = store.clone()  # type: ignore[attr-defined]
    done, causes = threading.Event(), list[str]()

    def watch() -> None:
        activity, count, since = Activity(), 0, time.monotonic()
        with suppress(RuntimeError):  # the store has gone with its rank, which the start finds by itself
            while not causes and not done.wait(min(seconds / 4, _LONGEST_INTERVAL)):
                if count < (count := store.add("advances", int(activity.has_advanced()))):
                    since = time.monotonic()
                elif give_up and time.monotonic() - since > seconds:
                    causes.append(_describe(arrivals(store, size), seconds))
                    give_up(causes[0])

    watcher = threading.Thread(target=watch, name="polyport-start", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        if causes:
            raise EngineError(causes[0])


def _describe(counts: list[int], seconds: float) -> str:
    late = [f"rank {rank}" for rank, count in enumerate(counts) if count < max(counts)]
    waiting = f". The others were waiting for {', '.join(late)}" if late else ""
    return (
        f"the start failed: no rank has made progress for {seconds:g} s, which is distributed_timeout_seconds{waiting}"
    )
