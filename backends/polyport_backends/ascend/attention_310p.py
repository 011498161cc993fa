"""Attention and the cache write on the 310P, through the operators of Huawei's ATB library. They write into `out`."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from polyport.batch import Batch, RowKind
from polyport.kv_cache import CustomLayout
from polyport.ops import Attention, CacheOp, CacheWrite, PagedAttention, Step, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Limits, Ops, Steps
from polyport_backends.ascend.kernel import MASK_SIZE, AscendKernel, each_layer, future_mask, real_runs
from polyport_platforms.npu import Chip

_TILE = 16
_FRACTAL_NZ = 29
"""CANN's number for its tiled memory format."""
_MOST_PAGE_ELEMENTS = 128 * 128
_DENSE_TRIANGLE, _PAGED_TRIANGLE = 3, 5
"""Values of `mask_type` for the fixed mask."""


class TiledLayout(CustomLayout):
    """In memory it is [page, tile, token, 16], where each token's heads are cut into tiles of 16 channels."""

    def allocate(self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
        pages, tokens, heads, channels = shape
        size = (pages, heads * channels // _TILE, tokens, _TILE)
        return torch_npu.empty_with_format(size, dtype=dtype, device=device, acl_format=_FRACTAL_NZ).transpose(1, 2)


NZ = TiledLayout("NZ")


class _Cached310P(AscendKernel):
    chips = (Chip.P310,)
    custom_layouts = (NZ,)
    limits: ClassVar[Limits] = {
        "layout": (NZ,),
        "page_size": (64, 128),
        "head_dim": range(_TILE, 257, _TILE),
    }
    needs_clean_pages = True

    @classmethod
    def further_objections(cls, op: CacheOp, chip: Chip) -> Iterator[str]:
        if op.page_size * op.head_dim > _MOST_PAGE_ELEMENTS:
            yield f"needs page_size * head_dim to be at most {_MOST_PAGE_ELEMENTS}"

    def _pools(self, keys: Tensor, values: Tensor) -> dict[str, Tensor]:
        return {"key_cache": keys.transpose(1, 2), "value_cache": values.transpose(1, 2)}

    def _attend(self, operator: Any, batch: Batch, step: Step, q: Tensor, out: Tensor, **arguments: Any) -> None:
        operator(
            query=q.contiguous(),
            block_table=batch.page_table,
            context_lens=batch.context_lens,
            out=out,
            **self._pools(step.cache.keys, step.cache.values),
            **_scoring(self.op),
            **arguments,
        )


def _scoring(op: Attention | PagedAttention) -> dict[str, Any]:
    """Always by keyword: the operators order the two counts differently."""
    return {"num_heads": op.heads, "num_kv_heads": op.kv_heads, "scale_value": op.scale}


def _host_query_lens(batch: Batch) -> Tensor:
    return torch.from_numpy(batch.host_query_lens).int()


class Write310P(_Cached310P):
    claims = (Claim(CacheWrite, "layout", "page_size", "layers"),)

    def plan(self, batch: Batch) -> Tensor:
        return batch.slots.int()

    def run(self, plan: Tensor, steps: Steps, *tensors: Tensor) -> Tensors:
        for k, v, *pools in each_layer(steps[0], *tensors[1:]):
            torch_npu._npu_reshape_and_cache(key=k, value=v, slot_indices=plan, **self._pools(*pools))
        return tensors


class Decode310P(_Cached310P):
    """It reads its lengths on the device, so its graphs need no updates."""

    claims = (Claim(PagedAttention, "causal", "layout", "page_size"),)
    kinds = RowKind.DECODE

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        out = tensors[0].new_empty(tensors[0].shape)
        self._attend(torch_npu._npu_paged_attention, plan, steps[0], tensors[0], out)
        return (out.flatten(1),)


class Prefill310P(_Cached310P):
    claims = (Claim(PagedAttention, "layout", "page_size"),)
    kinds = RowKind.PROMPT | RowKind.VERIFY
    recorded_by = frozenset()

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._mask = future_mask(platform.device).half() * -10000

    def plan(self, batch: Batch) -> list[tuple[slice, Batch]]:
        """Nothing shows that the operator bears padding, which follows the drafts in a replayed step."""
        return [(self.op.input_rows(batch, *run)[0], batch.part(*run)) for run in real_runs(batch, batch.sequences)]

    def run(self, plan: list[tuple[slice, Batch]], steps: Steps, *tensors: Tensor) -> Tensors:
        q, operator = tensors[0], torch_npu._npu_paged_attention_splitfuse_v2
        out = q.new_empty(q.shape)
        for rows, batch in plan:
            arguments = {"seq_len": _host_query_lens(batch), "mask": self._mask, "mask_type": _PAGED_TRIANGLE}
            self._attend(operator, batch, steps[0], q[rows], out[rows], **arguments)
        return (out.flatten(1),)


class Dense310P(AscendKernel):
    """One list of lengths serves queries and keys alike, so it takes only whole sequences."""

    claims = (Claim(Attention, "causal"),)
    chips = (Chip.P310,)
    kinds = RowKind.FRESH
    limits: ClassVar[Limits] = {"head_dim": range(1, 129)}
    recorded_by = frozenset()

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._padding = -self.op.head_dim % 64
        self._options = _scoring(self.op)
        if self.op.causal:
            hidden = future_mask(platform.device)
            mask = torch.zeros_like(hidden, dtype=torch.float16).masked_fill(hidden, -torch.inf)
            tiles = mask.view(1, MASK_SIZE, -1, _TILE).transpose(1, 2).contiguous()
            self._options |= {"mask": torch_npu.npu_format_cast(tiles, _FRACTAL_NZ), "mask_type": _DENSE_TRIANGLE}

    def plan(self, batch: Batch) -> Tensor:
        return _host_query_lens(batch)

    def run(self, plan: Tensor, steps: Steps, *tensors: Tensor) -> Tensors:
        # Channels of zeros change no score.
        q, k, v = ((functional.pad(x, (0, self._padding)) if self._padding else x).contiguous() for x in tensors)
        out = torch.empty_like(q)
        operator = torch_npu._npu_flash_attention_v3 if self.op.causal else torch_npu._npu_flash_attention_unpad
        operator(query=q, key=k, value=v, seq_len=plan, out=out, **self._options)
        return (out[..., : self.op.head_dim].flatten(1),)
