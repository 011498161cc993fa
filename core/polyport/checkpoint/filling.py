"""Putting a model's weights on its device."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from polyport.checkpoint.selecting import selected
from polyport.checkpoint.tensors import TensorSource
from polyport.layers.model import Model
from polyport.platform import Platform
from polyport.progress import progress_bar
from polyport.quantization import FP8, Quantization
from polyport.weights import Selection, Shape, Weight, WeightLayout


def fill_weights(model: Model, source: TensorSource, platform: Platform) -> None:
    """Largest first: the passing copy that packing needs then never comes on top of a loaded model."""
    weights = sorted(model.weights(), key=lambda weight: -weight.nbytes)
    with progress_bar("Loading weights", sum(weight.nbytes for weight in weights), "B") as bar:
        for weight in weights:
            _fill(weight, source, platform)
            bar.update(weight.nbytes)


def _fill(weight: Weight, source: TensorSource, platform: Platform) -> None:
    whole, quantization, device = weight.whole or weight, weight.quantization, platform.device
    if quantization and quantization.dtype == FP8 and platform.fp8_cache_dtype is None:
        weight.layout = _Fp8AsBytes(torch.arange(256, dtype=torch.uint8).view(FP8).half().to(device))
    target = weight.layout.staging(weight.shape, torch.uint8 if quantization else weight.dtype, device)
    if not quantization:
        weight.fill(source.copy(whole, weight.share, target, platform.copy_in))
        return
    if source.stores_fp8(whole):
        source.copy(whole, weight.share, target, platform.copy_in)
        scales = source.scales(whole, weight.share, quantization.block).to(device)
    else:
        scales = _encode(weight, quantization, source, target, platform)
    weight.fill_encoded(target.view(quantization.dtype), scales)


def _encode(
    weight: Weight, quantization: Quantization, source: TensorSource, target: Tensor, platform: Platform
) -> Tensor:
    """A few rows at a time. Returns the scales. One for a row is found before the row is split among ranks."""
    whole, (rows, columns) = weight.whole or weight, weight.share
    before, after = (columns, None) if quantization.block else (None, columns)
    width = (weight if quantization.block else whole).shape[1]
    step = max(source.values_at_once // width, 1)
    pieces = [rows] if step >= len(target) else (torch.arange(len(target)) if rows is None else rows).split(step)
    scales = target.new_empty((len(target), quantization.blocks(width)), dtype=quantization.scale_dtype)
    dense = weight.layout.staging((min(step, len(target)), width), weight.dtype, platform.device)
    for own, place, own_scales in zip(pieces, target.split(step), scales.split(step), strict=True):
        piece = source.copy(whole, Selection(own, before), dense[: len(place)], platform.copy_in)
        values, own_scales[:] = quantization.encode(piece)
        selected(values.view(torch.uint8), Selection(None, after), place)
    return scales


@dataclass(frozen=True)
class _Fp8AsBytes(WeightLayout):
    """For a device with no such type: the host encodes, and the device looks each byte's value up."""

    values: Tensor

    def staging(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def pack(self, dense: Tensor) -> Tensor:
        return dense.view(torch.uint8).to(self.values.device)

    def pack_scales(self, scales: Tensor) -> Tensor:
        return scales.to(self.values.device)

    def unpack(self, packed: Tensor, shape: Shape) -> Tensor:
        return self.values[packed.int()]

    def rows(self, packed: Tensor, shape: Shape, indices: Tensor) -> Tensor:
        return self.unpack(packed.index_select(0, indices), shape)


@dataclass(frozen=True)
class _Unloaded(WeightLayout):
    source: TensorSource
    weight: Weight

    def rows(self, packed: Tensor, shape: Shape, indices: Tensor) -> Tensor:
        rows = self.source.copy(self.weight, Selection(indices.cpu()), packed.new_empty((len(indices), *shape[1:])))
        if (quantization := self.weight.quantization) and not self.source.stores_fp8(self.weight):
            return quantization.decode(*quantization.encode(rows.cpu()), rows.dtype).to(rows.device)
        return rows


def leave_unloaded(weights: Iterable[Weight], source: TensorSource, device: torch.device) -> None:
    """Their rows are read when they are asked for: an adapter may need the whole of a weight that was split."""
    for weight in weights:
        weight.layout, weight.data = _Unloaded(source, weight), torch.empty(0, dtype=weight.dtype, device=device)
