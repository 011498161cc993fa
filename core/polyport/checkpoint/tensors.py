"""Filling a model's weights from safetensors files, or at random."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from polyport.checkpoint.files import reporting
from polyport.errors import CheckpointError
from polyport.layers.model import Model
from polyport.progress import progress_bar
from polyport.weights import Shape, Weight

_FLOATS = ("BF16", "F16", "F32", "F64")


class StoredTensors:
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

    def check(self, model: Model) -> None:
        wanted = {name: shape for weight in model.weights() for name, shape in self._sources(weight).items()}
        for name, (shape, dtype) in self._headers.items():
            if name not in wanted:
                if not any(fnmatchcase(name, pattern) for pattern in model.ignored_tensors):
                    raise CheckpointError(f"the checkpoint has the weight {name}, for which its config has no place")
            elif shape != wanted[name]:
                raise CheckpointError(f"the weight {name} has shape {shape}, and the config needs {wanted[name]}")
            elif dtype not in _FLOATS:
                raise CheckpointError(f"the weight {name} has type {dtype}: quantised weights are not supported")
        if missing := sorted(wanted.keys() - self._headers.keys()):
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise CheckpointError(f"the checkpoint lacks the weight {', '.join(missing[:3])}{more}")

    def stack(self, weight: Weight, device: torch.device) -> Tensor:
        dense = weight.layout.staging(weight.shape, weight.dtype, device)
        sources = self._sources(weight)
        if weight.take is not None:
            return dense.copy_(torch.cat([self.read(name).to(weight.dtype) for name in sources])[weight.take])
        for name, part in zip(sources, dense.view(-1).split(list(map(math.prod, sources.values()))), strict=True):
            part.copy_(self.read(name).flatten())
        return dense

    def _sources(self, weight: Weight) -> dict[str, Shape]:
        other = weight.other_sources
        return weight.stored_shapes(other if other and next(iter(other)) in self._places else weight.sources)


def renamed(name: str, renames: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in renames.items() if name.startswith(old)), name)


def fill_weights(model: Model, stored: StoredTensors | None, device: torch.device, seed: int) -> None:
    """Largest first: the passing copy that packing needs then never comes on top of a loaded model."""
    weights = sorted(model.weights(), key=lambda weight: -weight.nbytes)
    generator = torch.Generator(device).manual_seed(seed)
    with progress_bar("Loading weights", sum(weight.nbytes for weight in weights), "B") as bar:
        for weight in weights:
            if stored:
                weight.fill(stored.stack(weight, device))
            else:
                weight.fill_randomly(generator)
            bar.update(weight.nbytes)
