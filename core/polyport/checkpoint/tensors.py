"""Filling a model's weights from safetensors files, or at random."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from hashlib import blake2b
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from polyport.checkpoint.files import reporting
from polyport.errors import CheckpointError
from polyport.layers.model import Model
from polyport.progress import progress_bar
from polyport.weights import Selection, Shape, Weight, WeightLayout, randomise

_FLOATS = ("BF16", "F16", "F32", "F64")


class TensorSource:
    def copy(self, whole: Weight, share: Selection, target: Tensor) -> Tensor:
        """Put that share of the weight into the dense target, and return it."""
        raise NotImplementedError


class RandomTensors(TensorSource):
    """Each weight has its own seed, so a model is the same however it is split."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def copy(self, whole: Weight, share: Selection, target: Tensor) -> Tensor:
        digest = blake2b(repr((self._seed, next(iter(whole.sources), ""), whole.take.columns)).encode(), digest_size=8)
        generator = torch.Generator(target.device).manual_seed(int.from_bytes(digest.digest()))
        if share.rows is None and share.columns is None:
            return randomise(target, generator)
        values = randomise(target.new_empty(whole.shape), generator)
        return _copy_selected([(len(values), lambda: values)], share, target)


class StoredTensors(TensorSource):
    """Reads every header at once, so that a damaged file is found before any weight is loaded."""

    def __init__(self, files: Sequence[Path], renames: Mapping[str, str]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        self._headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for file in files:
            with reporting(f"{file} is truncated or damaged"), safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118 (not a dict)
                    stored, ours = opened.get_slice(name), renamed(name, renames)
                    self._places[ours] = file, name
                    self._headers[ours] = tuple(stored.get_shape()), stored.get_dtype()

    def read(self, name: str) -> Tensor:
        # A file stays mapped only while one tensor of it lives. Otherwise it would count as a second copy.
        file, stored_name = self._places[name]
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(stored_name)

    def tie(self, embedding: str, head: str) -> bool:
        """Keep one of the two, unless both are stored and differ: transformers then leaves them untied."""
        if head in self._places:
            if embedding in self._places and not torch.equal(self.read(embedding), self.read(head)):
                return False
            self._places[embedding], self._headers[embedding] = self._places.pop(head), self._headers.pop(head)
        return True

    def check(self, weights: Iterable[Weight], ignored: Sequence[str]) -> None:
        wanted = {name: shape for weight in weights for name, shape in self._sources(weight).items()}
        for name, (shape, dtype) in self._headers.items():
            if name not in wanted:
                if not any(fnmatchcase(name, pattern) for pattern in ignored):
                    raise CheckpointError(f"the checkpoint has the weight {name}, for which its config has no place")
            elif shape != wanted[name]:
                raise CheckpointError(f"the weight {name} has shape {shape}, and the config needs {wanted[name]}")
            elif dtype not in _FLOATS:
                raise CheckpointError(f"the weight {name} has type {dtype}: quantised weights are not supported")
        if missing := sorted(wanted.keys() - self._headers.keys()):
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise CheckpointError(f"the checkpoint lacks the weight {', '.join(missing[:3])}{more}")

    def copy(self, whole: Weight, share: Selection, target: Tensor) -> Tensor:
        shapes = self._sources(whole)
        width = math.prod(whole.shape[1:]) if whole.take.columns is None else next(iter(shapes.values()))[-1]
        stacked = [(math.prod(shape) // width, partial(self.read, name)) for name, shape in shapes.items()]
        return _copy_selected(stacked, share.within(whole.take), target)

    def _sources(self, weight: Weight) -> dict[str, Shape]:
        other = weight.other_sources
        return weight.stored_shapes(other if other and next(iter(other)) in self._places else weight.sources)


def renamed(name: str, renames: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in renames.items() if name.startswith(old)), name)


def _copy_selected(stacked: Sequence[tuple[int, Callable[[], Tensor]]], selection: Selection, target: Tensor) -> Tensor:
    """`stacked` has each source's row count, and what maps it. Slices are copied, so nothing else is read."""
    matrix, first = target.view(len(target), -1), 0
    if any(each is not None and (each < 0).any() for each in selection):
        matrix.zero_()
    rows = np.array(list(_runs(selection.rows, len(matrix))), np.int64).reshape(-1, 3)
    columns = list(_runs(selection.columns, matrix.shape[1]))
    for count, read in stacked:
        own = rows[(rows[:, 1] < first + count) & (rows[:, 1] + rows[:, 2] > first)].tolist()
        source = read().view(count, -1) if own else matrix
        for to, start, length in own:
            low, high = max(start, first), min(start + length, first + count)
            for to_column, column, width in columns:
                piece = source[low - first : high - first, column : column + width]
                matrix[to + low - start : to + high - start, to_column : to_column + width].copy_(piece)
        first += count
    return target


def _runs(indices: Tensor | None, size: int) -> Iterator[tuple[int, int, int]]:
    """Each run of neighbours: where it goes, its first index, and its length."""
    if indices is None:
        yield 0, 0, size
        return
    values = indices.numpy()
    edges = [0, *(np.flatnonzero((np.diff(values) != 1) | (values[:-1] < 0)) + 1).tolist(), size]
    yield from ((to, int(values[to]), stop - to) for to, stop in pairwise(edges) if values[to] >= 0)


def fill_weights(model: Model, source: TensorSource, device: torch.device) -> None:
    """Largest first: the passing copy that packing needs then never comes on top of a loaded model."""
    weights = sorted(model.weights(), key=lambda weight: -weight.nbytes)
    with progress_bar("Loading weights", sum(weight.nbytes for weight in weights), "B") as bar:
        for weight in weights:
            dense = weight.layout.staging(weight.shape, weight.dtype, device)
            weight.fill(source.copy(weight.whole or weight, weight.share, dense))
            del dense
            bar.update(weight.nbytes)


@dataclass(frozen=True)
class _Unloaded(WeightLayout):
    source: TensorSource
    weight: Weight

    def rows(self, packed: Tensor, shape: Shape, indices: Tensor) -> Tensor:
        return self.source.copy(self.weight, Selection(indices.cpu()), packed.new_empty((len(indices), *shape[1:])))


def leave_unloaded(weights: Iterable[Weight], source: TensorSource, device: torch.device) -> None:
    """Their rows are read when they are asked for: an adapter may need the whole of a weight that was split."""
    for weight in weights:
        weight.layout, weight.data = _Unloaded(source, weight), torch.empty(0, dtype=weight.dtype, device=device)
