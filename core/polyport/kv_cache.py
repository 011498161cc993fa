"""One layer's paged keys and values."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor


class CustomLayout(str):
    """The name of a layout that a backend or a platform brings. A subclass allocates it."""

    def allocate(self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A pool for (pages, tokens, heads, channels), as a view that is indexed [page, token, ...].

        Its further axes may be any that flatten to one token's heads, laid end to end.
        """
        raise NotImplementedError


CacheLayout = Literal["NHD", "HND"] | CustomLayout
"""The plain ones give the order within a page of tokens (N), heads (H) and channels (D)."""


@dataclass(frozen=True)
class CacheFormat:
    layout: CacheLayout = "NHD"
    page_size: int = 16


def cache_formats(custom: Iterable[CustomLayout] = ()) -> list[CacheFormat]:
    """Those among which binding chooses. Custom layouts come last, so one is taken only if a kernel needs it."""
    groups: list[list[CacheLayout]] = [["NHD", "HND"], list(dict.fromkeys(custom))]
    return [CacheFormat(layout, size) for layouts in groups for size in (16, 32, 64, 128, 256) for layout in layouts]


@dataclass(eq=False)
class KVCache:
    """Declared by a layer, and allocated by the engine once the format is agreed.

    `keys` and `values` are indexed [page, token, head, channel]: a plain layout sets only their strides.
    A custom one may divide a token differently, so code that takes any layout uses `read` and `write`.
    Memory that no sequence has written may hold anything, NaN included.
    """

    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    layers: tuple["KVCache", ...] = ()
    """Other layers' caches, whose pools lie end to end in this one, so that one kernel can write them all."""
    name: str = ""
    """Its attention module in the checkpoint."""
    stored_dtype: torch.dtype | None = None
    """The `cache_dtype` of its ops."""
    host_scales: tuple[float, float] = (1.0, 1.0)
    """With a `stored_dtype`: what a stored key and a stored value are multiplied by."""
    scales: Tensor | None = field(default=None, init=False, repr=False)
    """The same on the device, as float32 [2]. With `layers`, theirs lie end to end."""
    keys: Tensor = field(init=False, repr=False)
    values: Tensor = field(init=False, repr=False)

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim * (self.stored_dtype or self.dtype).itemsize * (len(self.layers) or 1)

    def allocate(self, pages: int, form: CacheFormat, device: torch.device, clean: bool = False) -> None:
        shape = (pages * (len(self.layers) or 1), form.page_size, self.kv_heads, self.head_dim)
        dtype = self.stored_dtype or self.dtype
        if self.stored_dtype:
            scales = [scale for layer in self.layers or [self] for scale in layer.host_scales]
            self.scales = torch.tensor(scales, dtype=torch.float32, device=device)
        if isinstance(form.layout, CustomLayout):
            self.keys, self.values = (form.layout.allocate(shape, dtype, device) for _ in "kv")
        else:
            order = (0, 1, 2, 3) if form.layout == "NHD" else (0, 2, 1, 3)
            self.keys, self.values = (torch.empty_permuted(shape, order, dtype=dtype, device=device) for _ in "kv")
        if clean:
            self.keys.zero_()
            self.values.zero_()
        self.share_out()

    def share_out(self) -> None:
        """Give each of `layers` its part of the pools."""
        pages = len(self.keys) // (len(self.layers) or 1)
        for index, layer in enumerate(self.layers):
            layer.keys, layer.values = (pool[index * pages : (index + 1) * pages] for pool in (self.keys, self.values))
            layer.scales = None if self.scales is None else self.scales[2 * index : 2 * index + 2]

    def contiguous_pools(self, layout: CacheLayout) -> tuple[Tensor, Tensor]:
        """Views of the keys and values with their axes in the order of their plain layout, as libraries take them."""
        pools = self.keys, self.values
        return (pools[0].transpose(1, 2), pools[1].transpose(1, 2)) if layout == "HND" else pools

    def read(self, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Copies of one sequence's keys and values, each [length, heads, channels]."""
        used = pages[: -(-length // self.keys.shape[1])]
        k, v = (pool[used].reshape(-1, self.kv_heads, self.head_dim)[:length] for pool in (self.keys, self.values))
        if self.stored_dtype:
            k, v = ((x.float() * scale).to(self.dtype) for x, scale in zip((k, v), self.host_scales, strict=True))
        return k, v

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store rows of [heads, channels]. No slot may be padding."""
        page_size = self.keys.shape[1]
        for pool, rows, scale in zip((self.keys, self.values), (keys, values), self.host_scales, strict=True):
            if self.stored_dtype:
                largest = torch.finfo(self.stored_dtype).max
                rows = (rows.float() / scale).clamp(-largest, largest).to(self.stored_dtype)
            pool[slots // page_size, slots % page_size] = rows.reshape(-1, *pool.shape[2:])

    def clear(self, pages: Tensor) -> None:
        """Zero these pages, of each of `layers` too."""
        for cache in self.layers or (self,):
            for pool in (cache.keys, cache.values):
                (pool.view(torch.uint8) if pool.itemsize == 1 else pool).index_fill_(0, pages, 0)  # it lacks float8

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for pool in (self.keys, self.values):
            pool[targets] = pool[sources]
