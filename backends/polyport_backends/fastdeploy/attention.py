"""One operator does rope, the cache write and attention, on the packed projection. It takes no positions or slots."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from fastdeploy.model_executor.ops import iluvatar as operators
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import Attention, CacheWrite, PagedAttention, Rope, SplitHeads, Step, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Kernel, Limits, Ops, Steps
from polyport_backends.fastdeploy.bridge import Bridge
from polyport_backends.varlen import HALF_TYPES, Lengths, VarlenAttention

_LIMITS: Limits = {"dtype": HALF_TYPES, "head_dim": (64, 96, 128, 160, 192, 256), "layout": ("HND",)}
_BEFORE_ATTENTION = (
    Claim(SplitHeads, optional=True),
    Claim(Rope, "interleaved", "scaling"),
    Claim(CacheWrite, "layout"),
)


def _unless_bridged(platform: Platform) -> Iterator[str]:
    try:
        Bridge(platform).check()
    except Exception as error:
        yield f"this build of Paddle cannot share the device's memory through DLPack: {error}"


@dataclass(frozen=True)
class Arrangement:
    """A step in the operators' order: prompts, then decodes, and no padding, which they would write to the cache."""

    prompt_rows: int
    prompt_starts: Tensor
    prompt_pages: Tensor
    decode_lens: Tensor
    decode_pages: Tensor
    longest_context: int
    there_and_back: Tensors | None
    """The rows to gather before and after the call, unless they are already in order."""

    @classmethod
    def of(cls, batch: Batch, platform: Platform) -> "Arrangement":
        first_prompt, longest = batch.kinds.count(RowKind.DECODE), int(batch.host_context_lens.max())
        prompt_rows = batch.rows - first_prompt
        # A decode's row is also its sequence's index.
        decodes = np.flatnonzero(batch.host_context_lens[:first_prompt])
        starts, pages = batch.query_starts[first_prompt:], batch.page_table
        if prompt_rows == batch.rows or len(decodes) == batch.rows:
            return cls(
                prompt_rows, starts, pages[first_prompt:], batch.context_lens[:first_prompt], pages, longest, None
            )
        there = np.concatenate([np.arange(first_prompt, batch.rows), decodes])
        back = np.zeros(batch.rows, np.int64)
        back[there] = np.arange(len(there))
        orders = platform.upload(np.concatenate([there, back])).split_with_sizes([len(there), len(back)])
        lens, tables = (each.index_select(0, orders[0][prompt_rows:]) for each in (batch.context_lens, pages))
        return cls(prompt_rows, starts - first_prompt, pages[first_prompt:], lens, tables, longest, orders)


class FusedAttention(Kernel):
    """Its prefill sees no cached tokens, and has no window, softcap or ALiBi. No graph holds Paddle's allocations."""

    claims: ClassVar[tuple[Claim, ...]] = (*_BEFORE_ATTENTION, Claim(PagedAttention, "layout"))
    limits = _LIMITS
    kinds = RowKind.DECODE | RowKind.FRESH
    needs_clean_pages = True  # that it masks the rest of a page is unconfirmed

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        _, rope, _, op = ops
        self._bridge = Bridge(platform)
        self._cos, self._sin = (
            (table.repeat_interleave(2, 1) if rope.interleaved else table.repeat(1, 2))[:, None]
            for table in rope.table(platform.device)
        )
        self._settings = {
            "num_heads": op.heads,
            "head_dim": op.head_dim,
            "num_kv_heads": op.kv_heads,
            "block_size": op.page_size,
            "scale": op.scale,
            "is_interleaved_rope_mode": rope.interleaved,
        }
        left, right = op.reach if op.window else (-1, -1)
        self._decode_scoring = {
            "window_left": left,
            "window_right": right,
            "softcap": op.softcap or 0.0,
            "alibi_slopes": op.slopes(platform.device),
            "use_sqrt_alibi": op.sqrt_alibi,
        }

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        yield from _unless_bridged(platform)
        if ops[-1].alibi_slopes and ops[-1].softcap:
            yield "ALiBi is unconfirmed with softcap"

    def plan(self, batch: Batch) -> Arrangement:
        return Arrangement.of(batch, self.platform)

    def run(self, plan: Arrangement, steps: Steps, *tensors: Tensor) -> Tensors:
        op, cache = steps[-1].op, steps[-1].cache
        qkv = tensors[0].contiguous() if steps[0] else torch.cat(tensors, 1).flatten(1)
        if not plan.longest_context:
            return (qkv.new_zeros(len(qkv), op.heads * op.head_dim),)
        pools = cache.contiguous_pools(op.layout)
        if plan.there_and_back is None:
            return (self._attend(plan, qkv, pools),)
        there, back = plan.there_and_back
        return (self._attend(plan, qkv.index_select(0, there), pools).index_select(0, back),)

    def _attend(self, plan: Arrangement, qkv: Tensor, pools: Tensors) -> Tensor:
        sin, cos, longest = self._sin, self._cos, plan.longest_context
        if plan.prompt_rows == len(qkv):
            operator = operators.prefill_fused_paged_attention
            own = {"block_tables": plan.prompt_pages, "cu_seqlens_qkv": plan.prompt_starts, "max_seq_len": longest}
            own |= {"rope_sin": sin, "rope_cos": cos}
        elif plan.prompt_rows == 0:
            operator = operators.paged_attention
            own = {"block_tables": plan.decode_pages, "seq_lens": plan.decode_lens, "max_context_len": longest}
            own |= {"merged_qkv": True, "k": qkv, "v": qkv, "rope_sin": sin, "rope_cos": cos, **self._decode_scoring}
        else:
            operator = operators.mixed_fused_paged_attention
            own = {"prefill_num_tokens": plan.prompt_rows, "max_seq_len": longest}
            own |= {"prefill_block_tables": plan.prompt_pages, "cu_seqlens_qkv": plan.prompt_starts}
            own |= {"decode_block_tables": plan.decode_pages, "seq_lens": plan.decode_lens}
            own |= {"prefill_rope_sin": sin, "prefill_rope_cos": cos, "decode_rope_sin": sin, "decode_rope_cos": cos}
        return self._bridge.call(operator, qkv, *pools, **own, **self._settings)


class FusedDecode(FusedAttention):
    """Only in a step of decodes do these options reach every row."""

    claims = (*_BEFORE_ATTENTION, Claim(PagedAttention, "layout", "window", "softcap", "alibi_slopes", "sqrt_alibi"))
    kinds = RowKind.DECODE


class DenseAttention(VarlenAttention):
    claims = (Claim(Attention, "causal"),)
    limits = _LIMITS
    recorded_by = frozenset()

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._bridge = Bridge(platform)

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        yield from _unless_bridged(platform)
        if not hasattr(operators, "cuinfer_flash_attn_unpadded"):
            yield "this release of FastDeploy has no cuinfer_flash_attn_unpadded"

    def attend(self, lengths: Lengths, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        qkv = (each.contiguous() for each in (q, k, v))
        starts = lengths.batch.query_starts, lengths.key_starts
        on_host = (torch.tensor([each], dtype=torch.int32) for each in (lengths.longest_query, lengths.longest_context))
        training = False
        return self._bridge.call(
            operators.cuinfer_flash_attn_unpadded, *qkv, *starts, *on_host, self.op.causal, self.op.scale, training
        )
