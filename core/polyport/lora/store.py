"""Adapters in host memory. The least recently used is dropped first, and read again when it is next needed."""

import threading
from collections import OrderedDict
from collections.abc import MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from polyport.errors import AdapterError
from polyport.lora.files import AdapterFiles
from polyport.lora.packing import Packed, pack
from polyport.lora.sites import Sites
from polyport.platform import Platform


class Adapter(NamedTuple):
    """What a request holds. It has been checked against the model."""

    files: AdapterFiles
    digest: bytes
    changes_head: bool
    kept: Future[Packed] | None = None
    """With several ranks, this keeps it in the memory of all."""


class AdapterStore:
    """Any thread may use it while steps run."""

    def __init__(self, sites: Sites, platform: Platform, most: int) -> None:
        self._sites, self._platform, self._most = sites, platform, most
        self._reads: OrderedDict[AdapterFiles, Future[Packed]] = OrderedDict()
        self._kept: MutableMapping[AdapterFiles, Future[Packed]] = {}
        """These are never read again, however long ago they were used."""
        self._lock = threading.Lock()
        self._reader = ThreadPoolExecutor(1, "polyport-adapters")
        """One, so that loading takes one core and one adapter's passing copies."""

    def load(self, files: AdapterFiles) -> Adapter:
        """It waits for the disk."""
        packed = self.read(files).result()
        return Adapter(files, packed.digest, packed.head is not None)

    def read(self, files: AdapterFiles) -> Future[Packed]:
        with self._lock:
            recent = self._reads.pop(files, None)
            read = self._kept.get(files, recent)
            if read is None or (read.done() and read.exception()):
                read = self._reader.submit(self._read, files)
            self._reads[files] = read
            if len(self._reads) > self._most:
                self._reads.popitem(last=False)
            return read

    def close(self) -> None:
        self._reader.shutdown(wait=False)

    def _read(self, files: AdapterFiles) -> Packed:
        try:
            with torch.inference_mode(), self._platform.active(), self._platform.between_kernels():
                packed = pack(files, self._sites, self._platform)
            if AdapterFiles.find(files.folder) != files:
                raise AdapterError("its files have changed since the request was made")
        except (AdapterError, torch.OutOfMemoryError) as error:
            raise AdapterError(f"cannot use the adapter in {files.folder}: {error}") from None
        return packed
