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
from polyport.quantization import FP8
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

    def read(share: Selection, shape: Shape, dtype: torch.dtype) -> Tensor:
        return source.copy(whole, share, weight.layout.staging(shape, dtype, device), platform.copy_in)

    if quantization and source.stores_fp8(whole):
        values = read(weight.share, weight.shape, torch.uint8).view(quantization.dtype)
        weight.fill_encoded(values, source.scales(whole, weight.share, quantization.block).to(device))
    elif quantization and not quantization.block and weight.share.columns is not None:
        # Scales are found over whole rows, so a model is the same however it is split.
        values, scales = quantization.encode(
            read(Selection(weight.share.rows), (weight.shape[0], whole.shape[1]), weight.dtype)
        )
        own = weight.layout.staging(weight.shape, torch.uint8, device)
        selected(values.view(torch.uint8), Selection(None, weight.share.columns), own)
        weight.fill_encoded(own.view(quantization.dtype), scales)
    else:
        weight.fill(read(weight.share, weight.shape, weight.dtype))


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
