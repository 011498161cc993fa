"""The tensors that go with FP8 weights and caches: their names, their shapes and their meaning."""

import math
import re
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polyport.checkpoint.formats import Scheme
from polyport.errors import CheckpointError
from polyport.quantization import FP8
from polyport.weights import Shape

_CACHE_SCALE = re.compile(
    r"(?P<attention>.+?)(\.attn|\.(?P<projection>[kv]_proj\w*))?\.(?P<of>k|v|kv|output|q|prob)_(?P<kind>scale|zero_point)"
)


def scale_names(weight: str) -> list[str]:
    """Whatever its name says, a value is multiplied by its scale."""
    return [weight + joint + name for joint in ("_", ".weight_") for name in ("scale", "scale_inv")]


def input_scale_names(weight: str) -> list[str]:
    """They are never needed: a kernel that rounds its inputs finds scales from their values."""
    module = weight.removesuffix(".weight")
    return [module + joint + name for joint in "._" for name in ("input_scale", "input_zero_point", "activation_scale")]


class Grid(NamedTuple):
    """The scales of a tensor that is one matrix, or several of equal height."""

    scheme: Scheme
    matrices: int
    shape: Shape
    """Of the tensor."""

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1]) // self.matrices

    @property
    def sizes(self) -> Shape:
        rows = -(-self.height // (self.scheme.rows or self.height))
        return self.matrices, rows, self.scheme.quantization.blocks(self.shape[-1])

    def by_row(self, name: str, stored: Tensor) -> Tensor:
        """float32 [all rows, blocks]."""
        scales = _checked(name, stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored)
        return scales.view(self.sizes)[:, torch.arange(self.height) // (self.scheme.rows or self.height)].flatten(0, 1)


def find_grid(name: str, stored: Shape, weight: Shape, schemes: Sequence[Scheme]) -> Grid:
    """Fused experts have scales for each expert, and may have them for its gate and its up rows apart."""
    experts, halves = math.prod(weight[:-2]), [1, 2] if "gate_up" in name else [1]
    if name.endswith(".weight_scale"):  # compressed-tensors fuses what it has quantised, and transformers the reverse
        halves.reverse()
    grids = [Grid(scheme, experts * count, weight) for scheme in schemes for count in halves]
    wanted = [(*weight[:-2], grid.matrices // experts * grid.sizes[1], grid.sizes[2]) for grid in grids]
    for grid, shape in zip(grids, wanted, strict=True):
        if [size for size in shape if size != 1] == [size for size in stored if size != 1]:
            return grid
    raise CheckpointError(f"the scale {name} has shape {stored}, and the config needs {wanted[0]}")


def _checked(name: str, scales: Tensor) -> Tensor:
    scales = scales.float()
    if not (scales.isfinite() & (scales >= 0)).all():
        raise CheckpointError(f"the scale {name} is damaged: it has values that are negative or not finite")
    return scales


def cache_scale(name: str, stored: Tensor, dtype: torch.dtype) -> float:
    """It was found for e4m3fn. A type with about half of that range needs twice the scale."""
    if stored.numel() != 1:
        raise CheckpointError(f"the scale {name} has shape {tuple(stored.shape)}: an FP8 cache takes one for all heads")
    if not (scale := _checked(name, stored).item()):
        raise CheckpointError(f"the scale {name} is damaged: it is zero")
    return scale * round(torch.finfo(FP8).max / torch.finfo(dtype).max)


def is_cache_scale(name: str) -> bool:
    """Or another that is there for attention in FP8."""
    return bool(_CACHE_SCALE.fullmatch(name))


def cache_scale_names(names: Iterable[str], weights: Container[str]) -> dict[str, dict[str, str]]:
    """For each attention module, those of "k" and "v". One on a projection counts only if that is among `weights`."""
    found: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_CACHE_SCALE.fullmatch, names)):
        attention, projection, of, kind = match.group("attention", "projection", "of", "kind")
        if kind == "scale" and (not projection or f"{attention}.{projection}.weight" in weights):
            halves = {"output": (projection or "")[:1], "q": "", "prob": ""}.get(of, of)
            own = found.setdefault(attention, {})
            own |= {half: match[0] for half in halves if of != "kv" or half not in own}
    return {attention: own for attention, own in found.items() if own}
