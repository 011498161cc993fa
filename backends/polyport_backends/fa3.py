"""FlashAttention 3, which is built for Ampere, Ada and Hopper."""

from collections.abc import Iterator
from typing import Any

import torch
from flash_attn_interface import flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor

from polyport.batch import RowKind
from polyport.ops import Attention, PagedAttention, Step
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, unless_in
from polyport_backends.nvidia import FlashAttention, capability, unless_chip_in
from polyport_backends.varlen import Lengths

try:
    from flash_attn_config import CONFIG  # type: ignore[import-not-found]
except ImportError:  # older builds do not say what they left out, and the probe finds out
    CONFIG = {"build_flags": {}}

_SCORING = ("causal", "window", "softcap")
_TILE_ROWS = 128
_HEAD_DIMS = (64, 96, 128, 192, 256)
"""A head runs on the smallest of these that holds it and was built."""


def _left_out(feature: str) -> bool:
    return bool(CONFIG["build_flags"].get(f"FLASHATTENTION_DISABLE_{feature}"))


class _Fa3(FlashAttention):
    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self.scoring: dict[str, Any] = {
            "causal": self.op.causal,
            "window_size": self.window,
            "softcap": self.op.softcap or 0.0,
        }

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        [op] = ops
        yield from super().objections(ops, platform)
        in_fp8 = issubclass(cls, PagedFa3) and op.cache_dtype
        # On Blackwell it imports and passes its own checks, and then has no code to launch.
        yield from unless_chip_in(platform, range(9 if in_fp8 else 8, 10))
        step, widest = 16 if in_fp8 else 8, max(size for size in _HEAD_DIMS if not _left_out(f"HDIM{size}"))
        yield from unless_in(op, "head_dim", range(step, widest + 1, step))
        needed = {
            "VARLEN": True,
            "PAGEDKV": issubclass(cls, PagedFa3),
            "FP16": op.dtype == torch.float16,
            "FP8": in_fp8,
            "LOCAL": op.window,
            "SOFTCAP": op.softcap,
            "SM8x": capability(platform)[0] == 8,
        }
        yield from (f"was built without {name}" for name, wanted in needed.items() if wanted and _left_out(name))


class DenseFa3(_Fa3):
    claims = (Claim(Attention, *_SCORING),)

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch = lengths.batch
        return flash_attn_varlen_func(
            q, k, v,
            cu_seqlens_q=batch.query_starts,
            cu_seqlens_k=batch.query_starts if batch.kind == RowKind.FRESH else lengths.key_starts,
            max_seqlen_q=lengths.longest_query,
            max_seqlen_k=len(k) if batch.recording else lengths.longest_context,
            softmax_scale=self.op.scale,
            **self.scoring,
        )  # fmt: skip


class FreshFa3(DenseFa3):
    """A fresh prompt's keys are all among its inputs, which load faster than small pages do."""

    claims = (Claim(PagedAttention, *_SCORING, "layout", "page_size", "cache_dtype"),)
    kinds = RowKind.FRESH


class PagedFa3(_Fa3):
    claims = FreshFa3.claims
    needs_clean_pages = True  # large pages are loaded a whole tile at a time

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch = lengths.batch
        # Left to itself it splits the keys as if there were one sequence, and takes float32 room for all of them.
        tiles = batch.rows * self.op.heads // _TILE_ROWS
        fills_chip = batch.kind != RowKind.DECODE and tiles >= self.platform.parallelism
        return self.over_pages(
            flash_attn_with_kvcache, step, q,
            cache_seqlens=batch.context_lens,
            page_table=batch.page_table,
            cu_seqlens_q=batch.query_starts,
            max_seqlen_q=lengths.longest_query,
            num_splits=1 if fills_chip else 0,
            **self.scoring,
        )  # fmt: skip


KERNELS = (FreshFa3, PagedFa3, DenseFa3)
