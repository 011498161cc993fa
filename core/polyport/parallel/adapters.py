"""Reading an adapter on every rank, beside the steps. A rank that cannot read it fails only that request.

No rank reads alone, since the files may have changed by then. So all keep an adapter for as long as rank 0 does:
while it is among the most recently used, or a request holds it.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from polyport.errors import EngineError, PolyportError
from polyport.group import Group
from polyport.lora.files import AdapterFiles
from polyport.lora.packing import Packed
from polyport.lora.store import Adapter, AdapterStore
from polyport.parallel.interrupts import interrupts_deferred
from polyport.parallel.messages import Line, gather
from polyport.parallel.wire import adapter_files
from polyport.parallel.world import describe_failure, raise_first


class SharedStore(AdapterStore):
    def __init__(self, group: Group, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._group, self._line, self._turn = group, Line(group), threading.Lock()
        self.waiting_since: float | None = None
        """When this rank finished a read that others have yet to."""
        self.failure: Callable[[], str | None] = lambda: None
        self._kept_by_others: set[AdapterFiles] = set()
        self._helper = threading.Thread(target=self._help, name="polyport-adapters", daemon=True)
        if group.rank:
            self._helper.start()
        else:
            self._kept = WeakValueDictionary()

    def load(self, files: AdapterFiles) -> Adapter:
        kept = self._kept.get(files) or self._lead_read(files)
        return super().load(files)._replace(kept=kept)

    def close(self) -> None:
        if self._group.rank:
            self._helper.join()
        else:
            self._line.send(None)
            self._line.flush()
        super().close()

    def _lead_read(self, files: AdapterFiles) -> Future[Packed]:
        with self._turn, interrupts_deferred():
            dropped = self._kept_by_others.difference(self._kept)
            self._kept_by_others -= dropped
            try:
                self._line.send((files, list(dropped)))
                read = self._read_together(files)
            except RuntimeError as error:
                raise EngineError(self.failure() or f"a worker has ended: {error}") from error
            self._kept_by_others.add(files)
            return read

    def _read_together(self, files: AdapterFiles) -> Future[Packed]:
        failure = (read := self.read(files)).exception()
        self.waiting_since = time.monotonic()
        try:
            raise_first(gather(self._group, (None, describe_failure(failure))))
        finally:
            self.waiting_since = None
        self._kept[files] = read
        return read

    def _help(self) -> None:
        with suppress(RuntimeError):
            while (message := self._line.receive()) is not None:
                files, dropped = message
                for each in dropped:
                    del self._kept[adapter_files(each)]
                with suppress(PolyportError):
                    self._read_together(adapter_files(files))
