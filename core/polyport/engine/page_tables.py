"""Each seat's pages, on the host and on the device, and the same in the order of a step's sequences."""

import numpy as np
import torch
from torch import Tensor

from polyport.engine.answer import Answer
from polyport.engine.schedule import Schedule
from polyport.platform import Platform


class PageTables:
    """Only new pages travel, and a step with the sequences of the one before it finds its table in place."""

    def __init__(self, platform: Platform, seats: int, sequences: int, width: int) -> None:
        self._platform, self._width = platform, width
        self.host = np.zeros((seats, width), np.int32)
        self._counts = np.ones(seats, np.int64)
        # One tensor, so that one launch puts a new page into both.
        both = torch.zeros((seats + sequences, width), dtype=torch.int32, device=platform.device)
        self._entries, self._by_seat, self._by_sequence = both.view(-1), both[:seats], both[seats:]
        self._rows: dict[int, int] = {}
        """For each seat in the last step's table, its row of the whole tensor."""
        self._order = b""
        """That table's seats, as bytes, which compare fastest."""
        self._table = both[:0]
        self._changes: list[np.ndarray] = []
        """Places in the whole tensor, and their pages, in turn."""
        self._admitted: set[int] = set()

    def update(self, schedule: Schedule[Answer]) -> None:
        """On the host. The device follows in `of`."""
        self._changes, self._admitted, width = [], {answer.seat for answer in schedule.admitted}, self._width
        # A new sequence's pages all travel below. Its seat's row in the last table may be another's by now.
        if grown := [each for each in schedule.grown if each[0].seat not in self._admitted]:
            places, pages = list[int](), list[int]()
            for answer, index in grown:
                seat, page = answer.seat, answer.pages[index]
                self.host[seat, index], self._counts[seat] = page, index + 1
                places += seat * width + index, self._rows.get(seat, seat) * width + index
                pages += page, page
            self._changes += np.array(places, np.int64), np.array(pages, np.int32)
        for answer in schedule.admitted:
            seat, count, self._order = answer.seat, len(answer.pages), b""
            self.host[seat, :count], self._counts[seat] = answer.pages, count
            self._fill(seat, seat)

    def of(self, seats: np.ndarray, device_seats: Tensor) -> Tensor:
        """It never moves, so a recording can read it."""
        if (order := seats.tobytes()) == self._order:
            self._send()
            return self._table
        self._order, self._table = b"", self._by_sequence[: len(seats)]
        self._rows = {seat: row for row, seat in enumerate(seats.tolist(), len(self.host))}
        # Only new prompts and padding: the device is probably idle, and each call delays their first tokens.
        if self._admitted and self._rows.keys() - self._admitted <= {len(self.host) - 1}:
            for seat in self._admitted:
                self._fill(self._rows[seat], seat)
            self._send()
        else:
            self._send()
            used = int(self._counts[seats].max())
            torch.index_select(self._by_seat[:, :used], 0, device_seats, out=self._table[:, :used])
        self._order = order
        return self._table

    def _fill(self, row: int, seat: int) -> None:
        first, count = row * self._width, self._counts[seat]
        self._changes += np.arange(first, first + count, dtype=np.int64), self.host[seat, :count]

    def _send(self) -> None:
        changes, self._changes, self._admitted = self._changes, [], set()
        if changes:
            sent = self._platform.upload(np.concatenate([each.view(np.int32) for each in changes[::2]] + changes[1::2]))
            places, pages = sent.split_with_sizes((len(sent) // 3 * 2, len(sent) // 3))
            self._entries.index_copy_(0, places.view(torch.int64), pages)
