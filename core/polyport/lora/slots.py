"""Adapters on the device. A slot that no running sequence uses is given up, least recently used first."""

from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from polyport.adapters import Bank, Entry
from polyport.errors import AdapterError
from polyport.lora.packing import Packed
from polyport.lora.sites import Sites
from polyport.lora.store import Adapter, AdapterStore
from polyport.lora.vocabulary import TokenPatch
from polyport.platform import Platform

_BYTES_PER_STEP = 32 * 2**20
"""Copied while other requests run, which delays them by about a millisecond."""
_LEAST_PATCH_BYTES = 256 * 2**20


@dataclass(eq=False)
class _Tenant:
    slot: int
    patch_bytes: int
    users: int = 0
    uncopied: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Flat pieces of the device and of the host."""


class AdapterSlots:
    def __init__(self, sites: Sites, store: AdapterStore, platform: Platform, count: int) -> None:
        self.count, self._store, self._platform = count, store, platform
        model, (vocabulary, width) = sites.model, sites.tables[1].shape
        self._pool = torch.empty((count, sites.slot_size), dtype=model.dtype, device=platform.device)
        self._host_table = np.zeros((count, len(sites.parts), len(Entry._fields)), np.int64)
        self._table = torch.tensor(self._host_table, device=platform.device)
        self._embeddings: list[TokenPatch | None] = [None] * count
        self.heads: list[TokenPatch | None] = [None] * count
        self.patch_budget = max(2 * vocabulary * width * model.dtype.itemsize, _LEAST_PATCH_BYTES)
        """Bytes for changes to the token tables: enough for one adapter that replaces both."""
        first = 0
        for step in sites.low_ranks:
            own = slice(first, first := first + len(step.op.parts))
            step.bank = Bank(self._pool.view(-1), self._table[:, own], self._host_table[:, own])
        for step in sites.embeddings:
            step.patches = self._embeddings
        self.reset()

    def reset(self) -> None:
        self._tenants: OrderedDict[bytes, _Tenant] = OrderedDict()
        self._free = list(reversed(range(self.count)))
        self._embeddings[:] = self.heads[:] = [None] * self.count
        self._awaited: tuple[Adapter, Future[Packed]] | None = None
        self.begin_step(others_run=False)

    def begin_step(self, others_run: bool) -> None:
        """With nobody to hold up, loading waits for the disk and copies all at once."""
        self._others_run, self._allowance = others_run, _BYTES_PER_STEP if others_run else 2**62

    def ready_slot(self, adapter: Adapter) -> int | None:
        """Take the adapter a little closer to the device. None means that its sequence must wait for a later step."""
        tenant = self._tenants.get(adapter.digest) or self._move_in(adapter)
        while tenant and tenant.uncopied:
            target, source = tenant.uncopied[-1]
            if (count := self._allowance // source.itemsize) <= 0:
                return None
            target[:count].copy_(source[:count], non_blocking=True)
            self._allowance -= source[:count].nbytes
            tenant.uncopied[-1:] = [(target[count:], source[count:])] * (count < len(source))
        return tenant.slot if tenant else None

    def hold(self, adapter: Adapter, change: int) -> None:
        """Count a sequence that starts or stops running. A step in flight still reads the slot before any new copy."""
        self._tenants[adapter.digest].users += change
        self._tenants.move_to_end(adapter.digest)

    def _move_in(self, adapter: Adapter) -> _Tenant | None:
        if not self._awaited or self._awaited[0] != adapter:
            self._awaited = adapter, self._store.read(adapter.files)
        read = self._awaited[1]
        if self._others_run and not read.done():
            return None
        if read.exception() or read.result().digest != adapter.digest:
            self._awaited = None
            raise AdapterError(str(read.exception() or f"the adapter in {adapter.files.folder} has changed"))
        packed = read.result()
        while not self._free or (
            packed.patch_bytes and 0 < self._patch_bytes() > self.patch_budget - packed.patch_bytes
        ):
            if (idle := next((digest for digest, each in self._tenants.items() if not each.users), None)) is None:
                return None
            self._free.append(slot := self._tenants.pop(idle).slot)
            self._embeddings[slot] = self.heads[slot] = None
        self._awaited = None
        tenant = self._tenants[adapter.digest] = _Tenant(slot := self._free.pop(), packed.patch_bytes)

        def place(source: Tensor) -> Tensor:
            target = torch.empty_like(source, device=self._platform.device)
            tenant.uncopied.append((target.view(-1), source.view(-1)))
            return target

        tenant.uncopied.append((self._pool[slot, : len(packed.matrices)], packed.matrices))
        self._embeddings[slot], self.heads[slot] = (
            each and each.map(place) for each in (packed.embedding, packed.head)
        )
        self._host_table[slot] = packed.entries + np.array(Entry(1, 1, 0, 0)) * slot * self._pool.shape[1]
        self._table[slot] = self._platform.upload(self._host_table[slot])
        return tenant

    def _patch_bytes(self) -> int:
        return sum(each.patch_bytes for each in self._tenants.values())
