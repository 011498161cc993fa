"""Reading an adapter on every rank, beside the steps. A rank that cannot read it fails only that request.

No rank reads alone, since the files may have changed by then. So all keep an adapter for as long as rank 0 does:
while it is among the most recently used, or a request holds it. Word that rank 0 has let one go travels with the
requests, so however far a rank lags, it has finished with the adapter when it hears.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from polyport.errors import EngineError, PolyportError
from polyport.group import Group
from polyport.lora.files import AdapterFiles
from polyport.lora.packing import Packed
from polyport.lora.store import Adapter, AdapterStore
from polyport.parallel.interrupts import interrupts_deferred
from polyport.parallel.messages import Line, gather
from polyport.parallel.wire import adapter_files
from polyport.parallel.world import describe_failure, raise_first


class LeadingStore(AdapterStore):
    """Rank 0's."""

    def __init__(self, group: Group, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._group, self._line, self._turn = group, Line(group), threading.Lock()
        self._kept = weakref.WeakValueDictionary()
        self.dropped: deque[AdapterFiles] = deque()
        """Those that the other ranks have yet to be told to forget, once for each time that they were read."""
        self.waiting_since: float | None = None
        """When this rank finished a read that others have yet to."""
        self.failure: Callable[[], str | None] = lambda: None

    def load(self, files: AdapterFiles) -> Adapter:
        kept = self._kept.get(files) or self._lead_read(files)
        return super().load(files)._replace(kept=kept)

    def close(self) -> None:
        self._line.send(None)
        self._line.flush()
        super().close()

    def _lead_read(self, files: AdapterFiles) -> Future[Packed]:
        with self._turn, interrupts_deferred():
            if read := self._kept.get(files):  # by the thread whose turn came first
                return read
            try:
                self._line.send(files)
                (read := self.read(files)).exception()
                self.waiting_since = time.monotonic()
                _agree_on(self._group, read)
            except RuntimeError as error:
                raise EngineError(self.failure() or f"a worker has ended: {error}") from error
            finally:
                self.waiting_since = None
            weakref.finalize(read, self.dropped.append, files)
            self._kept[files] = read
            return read


class FollowingStore(AdapterStore):
    """It goes to the disk only when rank 0 does."""

    def __init__(self, group: Group, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._group = group
        self._copies: dict[AdapterFiles, list[Future[Packed]]] = {}
        """Oldest first. Rank 0 may read an adapter again before this rank has heard that it let it go."""
        self._helper = threading.Thread(target=self._help, name="polyport-adapters", daemon=True)
        self._helper.start()

    def read(self, files: AdapterFiles) -> Future[Packed]:
        return self._copies[files][0]

    def forget(self, files: AdapterFiles, copy: int = 0) -> None:
        with self._lock:
            del self._copies[files][copy]
            if not self._copies[files]:
                del self._copies[files]

    def close(self) -> None:
        self._helper.join()
        super().close()

    def _help(self) -> None:
        line = Line(self._group)
        with suppress(RuntimeError):
            while (message := line.receive()) is not None:
                self._follow_read(adapter_files(message))

    def _follow_read(self, files: AdapterFiles) -> None:
        read = self._reader.submit(self._read, files)
        with self._lock:  # already now, since a request for it can come as soon as rank 0 has our answer
            self._copies.setdefault(files, []).append(read)
        try:
            _agree_on(self._group, read)
        except PolyportError:
            self.forget(files, -1)


def _agree_on(group: Group, read: Future[Packed]) -> None:
    """If any rank could not read it, all raise."""
    raise_first(gather(group, (None, describe_failure(read.exception()))))
