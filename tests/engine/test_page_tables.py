"""The device's page tables follow the scheduler, in whatever order a device makes one launch's writes."""

import random

import numpy as np
import pytest
import torch

from polyport.engine.capacity import Capacity
from polyport.engine.page_tables import PageTables
from polyport.engine.schedule import Sequence
from polyport.engine.scheduler import Scheduler
from support.platforms import HostPlatform


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("drafts", [0, 3])
def test_each_row_has_its_sequences_pages(monkeypatch, order, drafts):
    def write_in_order(target, _axis, places, pages):
        for place, page in list(zip(places.tolist(), pages.tolist(), strict=True))[::order]:
            target[place] = page

    monkeypatch.setattr(torch.Tensor, "index_copy_", write_in_order)
    capacity = Capacity(64, 4, 512, 200, page_size=4, drafts=drafts, verify_rows=16, drafts_in_cache=bool(drafts))
    scheduler, tables = Scheduler(capacity, prefix_caching=False), PageTables(HostPlatform(), 5, 8, 16)
    chance, live = random.Random(0), []
    for _ in range(200):
        for sequence in [each for each in live if chance.random() < 0.5]:
            scheduler.remove(sequence)
            live.remove(sequence)
        for _ in range(chance.randint(not live, 4 - len(live))):
            live.append(Sequence([1] * chance.randint(1, 30), 64))
            scheduler.add(live[-1])
        schedule = scheduler.schedule()
        tables.update(schedule)
        seats = np.array([each.seat for each in schedule.sequences] + [4] * chance.randint(0, 2))
        rows = tables.of(seats, torch.from_numpy(seats)).tolist()
        for row, sequence in zip(rows, schedule.sequences, strict=False):
            assert row[: len(sequence.pages)] == sequence.pages
        scheduler.accept(schedule.sampling(), [1] * len(schedule.sampling()))
