"""Reading an adapter on every rank, beside the steps. A rank that cannot read it fails only that request."""

import threading
from collections import OrderedDict
from contextlib import suppress
from typing import Any

from polyport.errors import EngineError, PolyportError
from polyport.group import Group
from polyport.lora.files import AdapterFiles
from polyport.lora.store import Adapter, AdapterStore
from polyport.parallel.messages import Line, gather
from polyport.parallel.wire import adapter_files
from polyport.parallel.world import describe_failure, raise_first

_REMEMBERED = 4096


class SharedStore(AdapterStore):
    def __init__(self, group: Group, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._group, self._line, self._turn = group, Line(group), threading.Lock()
        self._checked: OrderedDict[AdapterFiles, Adapter] = OrderedDict()
        self._helper = threading.Thread(target=self._help, name="polyport-adapters", daemon=True)
        if group.rank:
            self._helper.start()

    def load(self, files: AdapterFiles) -> Adapter:
        if known := self._checked.get(files):
            return known
        with self._turn:
            try:
                self._line.send(files)
                adapter = self._checked[files] = self._load_together(files)
            except RuntimeError as error:
                raise EngineError(f"a worker has ended: {error}") from error
            if len(self._checked) > _REMEMBERED:
                self._checked.popitem(last=False)
        return adapter

    def close(self) -> None:
        if self._group.rank:
            self._helper.join()
        else:
            self._line.send(None)
            self._line.flush()
        super().close()

    def _load_together(self, files: AdapterFiles) -> Adapter:
        failure = self.read(files).exception()
        raise_first(gather(self._group, (None, describe_failure(failure))))
        return super().load(files)

    def _help(self) -> None:
        with suppress(RuntimeError):
            while (files := self._line.receive()) is not None:
                with suppress(PolyportError):
                    self._load_together(adapter_files(files))
