"""Copying some rows and columns of tensors that lie end to end. Only slices are taken, so nothing else is read."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from polyport.weights import Selection

_VALUES_AT_ONCE = 2**24
Copy = Callable[[Tensor, Tensor], object]
"""To the first from the second."""


class Part(NamedTuple):
    rows: int
    open: Callable[[], Callable[[slice], Tensor]]
    """Called only if some rows are wanted. It returns what reads a range of them, as a matrix."""


def copy_selected(parts: Sequence[Part], selection: Selection, target: Tensor, copy: Copy = Tensor.copy_) -> Tensor:
    matrix, first = target.view(len(target), -1), 0
    if any(each is not None and (each < 0).any() for each in selection):
        matrix.zero_()
    rows = np.array(list(_runs(selection.rows, len(matrix))), np.int64).reshape(-1, 3)
    columns, step = list(_runs(selection.columns, matrix.shape[1])), max(_VALUES_AT_ONCE // matrix.shape[1], 1)
    for part in parts:
        stop = first + part.rows
        if own := rows[(rows[:, 1] < stop) & (rows[:, 1] + rows[:, 2] > first)].tolist():
            read = part.open()
            for to, start, length in own:
                end = min(start + length, stop)
                for low in range(max(start, first), end, step):
                    piece = read(slice(low - first, min(low + step, end) - first))
                    place = matrix[to + low - start : to + low - start + len(piece)]
                    for to_column, column, width in columns:
                        copy(place[:, to_column : to_column + width], piece[:, column : column + width])
        first = stop
    return target


def selected(matrix: Tensor, selection: Selection, target: Tensor) -> Tensor:
    return copy_selected([Part(len(matrix), lambda: matrix.view(len(matrix), -1).__getitem__)], selection, target)


def _runs(indices: Tensor | None, size: int) -> Iterator[tuple[int, int, int]]:
    """Each run of neighbours: where it goes, its first index, and its length."""
    if indices is None:
        yield 0, 0, size
        return
    values = indices.numpy()
    edges = [0, *(np.flatnonzero((np.diff(values) != 1) | (values[:-1] < 0)) + 1).tolist(), size]
    yield from ((to, int(values[to]), stop - to) for to, stop in pairwise(edges) if values[to] >= 0)
