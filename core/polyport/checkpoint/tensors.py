"""A model's weights, from safetensors files or at random."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from polyport.checkpoint.files import reporting
from polyport.checkpoint.formats import Format
from polyport.checkpoint.scales import (
    Grid,
    cache_scale,
    cache_scale_names,
    find_grid,
    input_scale_names,
    is_cache_scale,
    scale_names,
)
from polyport.checkpoint.selecting import Copy, Part, copy_selected, selected
from polyport.errors import CheckpointError
from polyport.kv_cache import KVCache
from polyport.quantization import Quantization
from polyport.weights import Selection, Shape, Weight, randomise

_FLOATS = ("BF16", "F16", "F32", "F64")
_FP8 = "F8_E4M3"
_FUSED_ENDINGS = ("experts.gate_up_proj.weight", "experts.down_proj.weight")


class TensorSource:
    values_at_once = 2**24
    """How much of a weight to ask for, where the whole is not needed at once."""

    def copy(self, whole: Weight, share: Selection, target: Tensor, copy: Copy = Tensor.copy_) -> Tensor:
        """Put that share of the weight into the dense target, and return it. A target of bytes takes stored FP8."""
        raise NotImplementedError

    def stores_fp8(self, whole: Weight) -> bool:
        return False

    def scales(self, whole: Weight, share: Selection, block: int | None) -> Tensor:
        """Those of stored FP8, on the host, for blocks that each lie within a stored one."""
        raise NotImplementedError


class RandomTensors(TensorSource):
    """Each weight has its own seed, so a model is the same however it is split."""

    values_at_once = 2**62  # any part costs as much as the whole

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def copy(self, whole: Weight, share: Selection, target: Tensor, copy: Copy = Tensor.copy_) -> Tensor:
        digest = blake2b(repr((self._seed, next(iter(whole.sources), ""), whole.take.columns)).encode(), digest_size=8)
        generator = torch.Generator(target.device).manual_seed(int.from_bytes(digest.digest()))
        if share.rows is None and share.columns is None:
            return randomise(target, generator)
        return selected(randomise(target.new_empty(whole.shape), generator), share, target)


class _Header(NamedTuple):
    file: Path
    name: str
    """As the file has it."""
    shape: Shape
    dtype: str


class _Reader:
    """Its files stay mapped while it or a tensor lives, and what has been read counts as a second copy till then."""

    def __init__(self) -> None:
        self._open: Callable[[Path], Any] = cache(lambda file: safe_open(file, "pt"))

    def __call__(self, header: _Header) -> Tensor:
        return self._open(header.file).get_tensor(header.name)


class StoredTensors(TensorSource):
    """Reads every header at once, so that a damaged file is found before any weight is loaded."""

    def __init__(self, files: Sequence[Path], renames: Mapping[str, str], form: Format | None = None) -> None:
        self._headers: dict[str, _Header] = {}
        self._format, self._scales_of = form or Format(), cache(self._find_scales)
        for file in files:
            with reporting(f"{file} is truncated or damaged"), safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118 (not a dict)
                    stored, ours = opened.get_slice(name), renamed(name, renames)
                    ours = ours.removesuffix(".weight") if ours.endswith(_FUSED_ENDINGS) else ours
                    self._headers[ours] = _Header(file, name, tuple(stored.get_shape()), stored.get_dtype())

    def tie(self, embedding: str, head: str) -> bool:
        """Keep one of the two, unless both are stored and differ: transformers then leaves them untied."""
        headers, read = self._headers, _Reader()
        pairs = zip((embedding, *scale_names(embedding)), (head, *scale_names(head)), strict=True)
        stored = [(ours, other) for ours, other in pairs if other in headers]
        if embedding in headers and not all(
            ours in headers
            and headers[ours].dtype.startswith("F8") == headers[other].dtype.startswith("F8")
            and torch.equal(read(headers[ours]), read(headers[other]))
            for ours, other in stored
        ):
            return False
        for ours, other in stored:
            headers[ours] = headers.pop(other)
        for name in input_scale_names(head):
            headers.pop(name, None)
        return True

    def check(self, weights: Iterable[Weight], ignored: Sequence[str]) -> None:
        wanted = {name: shape for weight in weights for name, shape in self._sources(weight).items()}
        used = set(wanted)
        for name in (name for name in wanted if name in self._headers):
            _, _, shape, dtype = self._headers[name]
            if shape != wanted[name]:
                raise CheckpointError(f"the weight {name} has shape {shape}, and the config needs {wanted[name]}")
            if self._is_fp8(name):
                used |= {self._scales_of(name)[0], *input_scale_names(name), self._check_zeros(name)}
            elif dtype not in _FLOATS:
                raise CheckpointError(
                    f"the weight {name} has type {dtype}: of quantised weights, only matrices in {_FP8} "
                    "are supported, and only with a quantization_config"
                )
        for name in (name for name in self._headers if name not in used):
            if not (is_cache_scale(name) or any(fnmatchcase(name, pattern) for pattern in ignored)):
                raise CheckpointError(f"the checkpoint has the weight {name}, for which its config has no place")
        if missing := sorted(wanted.keys() - self._headers.keys()):
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise CheckpointError(f"the checkpoint lacks the weight {', '.join(missing[:3])}{more}")

    def quantizations(self, whole: Weight) -> list[Quantization | None]:
        """Of each of its parts."""
        names = self._sources(whole)
        return [self._scales_of(name)[1].scheme.quantization if self._is_fp8(name) else None for name in names]

    def stores_fp8(self, whole: Weight) -> bool:
        return any(map(self._is_fp8, self._sources(whole)))

    def copy(self, whole: Weight, share: Selection, target: Tensor, copy: Copy = Tensor.copy_) -> Tensor:
        shapes, read = self._sources(whole), _Reader()
        width = math.prod(whole.shape[1:]) if whole.take.columns is None else next(iter(shapes.values()))[-1]

        def open_part(name: str) -> Callable[[slice], Tensor]:
            values = read(self._headers[name]).view(-1, width)
            if target.dtype == torch.uint8:
                return values.view(torch.uint8).__getitem__
            if not self._is_fp8(name):
                return values.__getitem__
            own, quantization = self._scales_by_row(name, read)
            return lambda rows: quantization.decode(values[rows], own[rows], target.dtype)

        parts = [Part(math.prod(shape) // width, partial(open_part, name)) for name, shape in shapes.items()]
        return copy_selected(parts, share.within(whole.take), target, copy)

    def scales(self, whole: Weight, share: Selection, block: int | None) -> Tensor:
        (rows, columns), read = share.within(whole.take), _Reader()
        columns = torch.arange(whole.shape[1]) if columns is None else columns
        firsts = columns[:: block or len(columns)].clamp(min=0)

        def open_part(name: str) -> Callable[[slice], Tensor]:
            own, quantization = self._scales_by_row(name, read)
            return own[:, firsts // quantization.block if quantization.block else firsts * 0].__getitem__

        parts = [Part(math.prod(shape[:-1]), partial(open_part, name)) for name, shape in self._sources(whole).items()]
        target = torch.empty(whole.shape[0] if rows is None else len(rows), len(firsts), dtype=torch.float32)
        return copy_selected(parts, Selection(rows), target)

    def give_scales(self, caches: Iterable[KVCache], weights: Iterable[Weight]) -> None:
        """To those that are kept in FP8. `weights` are the whole model's."""
        found = cache_scale_names(self._headers, {name for weight in weights for name in weight.sources})
        read = _Reader()
        for own in (layer for each in caches for layer in each.layers or [each]):
            if (dtype := own.stored_dtype) and (names := found.get(own.name)):
                self._format.check_cache()
                if len(names) < 2:
                    raise CheckpointError(f"the checkpoint has {min(names.values())}, but not scales for both K and V")
                k, v = (cache_scale(name, read(self._headers[name]), dtype) for name in (names["k"], names["v"]))
                own.host_scales = k, v

    def _sources(self, weight: Weight) -> dict[str, Shape]:
        other = weight.other_sources
        return weight.stored_shapes(other if other and next(iter(other)) in self._headers else weight.sources)

    def _is_fp8(self, name: str) -> bool:
        header = self._headers.get(name)
        return bool(header and header.dtype == _FP8 and len(header.shape) in (2, 3) and self._format.schemes)

    def _find_scales(self, weight: str) -> tuple[str, Grid]:
        name = next((name for name in scale_names(weight) if name in self._headers), None)
        if name is None:
            raise CheckpointError(f"the checkpoint has {weight} in FP8, but neither {weight}_scale nor _scale_inv")
        header, module = self._headers[name], self._headers[weight].name.removesuffix(".weight")
        schemes = self._format.schemes_for([module, weight.removesuffix(".weight")])
        grid = find_grid(name, header.shape, self._headers[weight].shape, schemes)
        if header.dtype not in (*_FLOATS, "F8_E8M0", *["U8"] * grid.scheme.exponents):
            raise CheckpointError(f"the scale {name} has type {header.dtype}, which is not supported")
        return name, grid

    def _scales_by_row(self, weight: str, read: _Reader) -> tuple[Tensor, Quantization]:
        name, grid = self._scales_of(weight)
        return grid.by_row(name, read(self._headers[name])), grid.scheme.quantization

    def _check_zeros(self, weight: str) -> str:
        """Some tools store zero points even where they are all zero. Returns their name."""
        name = f"{weight}_zero_point"
        if name in self._headers and _Reader()(self._headers[name]).float().any():
            raise CheckpointError(f"{name} is not zero: asymmetric quantisation is not supported")
        return name


def renamed(name: str, renames: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in renames.items() if name.startswith(old)), name)
