"""One attention layer for all vision towers, and the batches that it takes. Each is made once for a forward pass."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.errors import OptionError, RequestError
from polyport.layers.blocks import Blocks
from polyport.layers.chain import Chain
from polyport.ops import Attention, HeadNorm, Rope, SplitHeads, Step
from polyport.platform import Platform


def packed_batch(platform: Platform, lengths: Sequence[int], positions: np.ndarray | None = None) -> Batch:
    """Images of these lengths, laid end to end. For rope, `positions` is int64 [rows], or [3, rows] with sections."""
    starts, counts = np.cumsum([0, *lengths], dtype=np.int32), np.array(lengths, np.int32)
    if positions is None:
        positions = np.arange(starts[-1]) - starts[:-1].repeat(counts)
    unused = torch.zeros(int(starts[-1]), dtype=torch.int64, device=platform.device)
    no_pages = torch.zeros((len(counts), 1), dtype=torch.int32, device=platform.device)
    return Batch(
        (RowKind.FRESH,) * len(counts), starts, counts, platform.upload(starts), platform.upload(counts),
        no_pages, unused, platform.upload(positions), unused,
    )  # fmt: skip


class PaddedBatch:
    """A batch-first input as the packed batch of its real rows: padding turns into lengths."""

    def __init__(
        self, platform: Platform, real: np.ndarray, positions: np.ndarray | None = None, mask: Tensor | None = None
    ) -> None:
        """`real` is bool [images, length], and `positions` has that shape after any axis of sections.

        `mask` is bool [images, queries, keys]. Windows count only real rows.
        """
        if real.dtype != bool or real.ndim != 2 or not (real.size and real.any(1).all()):
            raise RequestError("`real` must be bool [images, length], with at least one real row in each image")
        if mask is not None and (mask.dtype, mask.shape) != (torch.bool, (*real.shape, real.shape[1])):
            raise RequestError(f"the mask must be bool [images, length, length], not {mask.dtype} {list(mask.shape)}")
        lengths = real.sum(1)
        self.shape = real.shape
        self.packed = packed_batch(platform, lengths.tolist(), None if positions is None else positions[..., real])
        self._rows = None if real.all() else platform.upload(np.flatnonzero(real))
        self.mask = None if mask is None else self.pack(mask)
        if self.mask is not None and self._rows is not None:
            real_first = platform.upload(np.argsort(~real, kind="stable"))
            owners = self._rows // real.shape[1]
            self.mask = self.mask.gather(1, real_first.index_select(0, owners))

    def pack(self, x: Tensor) -> Tensor:
        if x.shape[:2] != self.shape:
            raise RequestError(f"this batch is for inputs that begin {list(self.shape)}, not {list(x.shape)}")
        return x.flatten(0, 1).contiguous() if self._rows is None else x.flatten(0, 1).index_select(0, self._rows)

    def unpack(self, x: Tensor) -> Tensor:
        """Padding rows are zeros."""
        if self._rows is not None:
            x = x.new_zeros((self.shape[0] * self.shape[1], x.shape[1])).index_copy_(0, self._rows, x)
        return x.unflatten(0, self.shape)


class VisionAttention(Chain):
    """[rows, width] to the same, projections included. A layer that is `masked` takes (batch, mask, x).

    A tower puts its `steps` into a longer chain, so that kernels can fuse across its ends.
    """

    def __init__(
        self,
        blocks: Blocks,
        name: str,
        *,
        heads: int,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        qkv: str | tuple[str, str, str] = ("q_proj", "k_proj", "v_proj"),
        out: str = "out_proj",
        qkv_bias: bool = True,
        out_bias: bool = True,
        qk_norm: Literal["head", "whole"] | None = None,
        rope: Rope | None = None,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        sinks: bool = False,
        masked: bool = False,
    ) -> None:
        """`qkv` and `out` name the projections under `name`. Other weights are `q_norm`, `k_norm` and `sinks`."""
        if head_dim is None and blocks.width % heads:
            raise OptionError(f"a width of {blocks.width} cannot be split into {heads} heads")
        split = blocks.op(
            SplitHeads, heads=heads, kv_heads=kv_heads or heads, head_dim=head_dim or blocks.width // heads
        )
        if rope and rope.sizes != split.sizes:
            raise OptionError(f"the rope is for {rope.sizes}, and the layer has {split.sizes}")
        widths = [count * split.head_dim for count in (heads, split.kv_heads, split.kv_heads)]
        parts = {qkv: sum(widths)} if isinstance(qkv, str) else dict(zip(qkv, widths, strict=True))
        norm = blocks.op(HeadNorm, **split.sizes, eps=blocks.norm_eps, whole=qk_norm == "whole")
        scale = split.head_dim**-0.5 if scale is None else scale
        attend = blocks.op(
            Attention, **split.sizes, scale=scale, causal=False, window=window, sinks=sinks, masked=masked
        )
        super().__init__(
            blocks.linear(blocks.width, {f"{name}.{part}": rows for part, rows in parts.items()}, bias=qkv_bias),
            Step(split),
            *([blocks.step(norm, q=f"{name}.q_norm.weight", k=f"{name}.k_norm.weight")] if qk_norm else []),
            *([Step(rope)] if rope else []),
            blocks.step(attend, sinks=f"{name}.sinks"),
            blocks.linear(widths[0], {f"{name}.{out}": blocks.width}, bias=out_bias),
        )
        self.masked = masked

    def batch_first(self, batch: PaddedBatch, x: Tensor) -> Tensor:
        """[images, length, width] to the same, as ordinary ViTs have it."""
        if self.masked != (batch.mask is not None):
            raise RequestError("the batch must have a mask if, and only if, the layer is `masked`")
        masks = [] if batch.mask is None else [batch.mask]
        return batch.unpack(self(batch.packed, *masks, batch.pack(x)))
