"""One layer's paged keys and values."""

from dataclasses import dataclass, field
from typing import Literal, get_args

import torch
from torch import Tensor

CacheLayout = Literal["NHD", "HND"]
"""The order within a page of tokens (N), heads (H) and channels (D)."""


@dataclass(frozen=True)
class CacheFormat:
    layout: CacheLayout = "NHD"
    page_size: int = 16


CACHE_FORMATS = [CacheFormat(layout, size) for size in (16, 32, 64, 128, 256) for layout in get_args(CacheLayout)]
"""Those among which binding chooses."""


@dataclass(eq=False)
class KVCache:
    """Declared by a layer, and allocated by the engine once the format is agreed.

    `keys` and `values` are always indexed [page, token, head, channel]: the layout sets only their strides.
    Memory that no sequence has written may hold anything, NaN included.
    """

    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    keys: Tensor = field(init=False, repr=False)
    values: Tensor = field(init=False, repr=False)

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim * self.dtype.itemsize

    def allocate(self, pages: int, form: CacheFormat, device: torch.device, clean: bool = False) -> None:
        shape = (pages, form.page_size, self.kv_heads, self.head_dim)
        order = (0, 1, 2, 3) if form.layout == "NHD" else (0, 2, 1, 3)
        self.keys, self.values = (torch.empty_permuted(shape, order, dtype=self.dtype, device=device) for _ in "kv")
        if clean:
            self.keys.zero_()
            self.values.zero_()

    def read(self, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Copies of one sequence's keys and values, each [length, heads, channels]."""
        used = pages[: -(-length // self.keys.shape[1])]
        return self.keys[used].flatten(0, 1)[:length], self.values[used].flatten(0, 1)[:length]
