"""Where heads live, and how their scores are shaped: what the attention kernels share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Step
from polyport.platform import Platform
from polyport.registry.kernel import Ops
from polyport_backends.cpu.kernel import NativeKernel, address, weight_address
from polyport_backends.cpu.operands import MOST_WORDS
from polyport_backends.cpu.vectors import (
    FLOAT8_UNIT,
    LANES,
    LOG2_E,
    Address,
    Vector,
    at,
    bytes_of,
    exp2,
    int32s,
    maximum,
    rough_exp2,
    scalar,
    sqrt,
    tanh,
)
from polyport_platforms.cpu.native import inlined

SCORING_FIELDS = ("causal", "window", "softcap", "sinks", "alibi_slopes", "sqrt_alibi")
PAGING_FIELDS = ("layout", "page_size", "cache_dtype")
LOWEST = -1e30
"""A finite start for a running maximum, so that a tile with no visible key gives no NaN."""
_MOST_GROUP = 128


class Attending(NamedTuple):
    """Without a cache, `pages` is 0, and `work` tells each sequence's first key."""

    q: int
    q_row: int
    q_head: int
    k: int
    k_token: int
    k_head: int
    v: int
    v_token: int
    v_head: int
    page_stride: int
    page_size: int
    pages: int
    table_width: int
    sequences: int
    starts: int
    contexts: int
    out: int
    work: int
    pieces: int
    """The most pieces of a context when decoding, and the panels of a task for prompts."""
    scale: float
    v_scale: float
    sinks: int
    slopes: int
    kv_heads: int
    group: int
    dim: int
    softcap: float
    sqrt_alibi: int
    left: int
    right: int


@inlined
def page_start(a: Attending, sequence: int, token: int) -> int:
    return int32s(a.pages)[sequence * a.table_width + token // a.page_size] * a.page_stride


@inlined
def shape_scores(a: Attending, products: Vector, distance: Vector, slopes: Vector) -> Vector:
    """In base 2."""
    scores = (
        tanh(products * (a.scale / a.softcap)) * (a.softcap * LOG2_E) if a.softcap else products * (a.scale * LOG2_E)
    )
    if a.slopes:
        far = maximum(distance, 0 - distance)
        scores -= slopes * LOG2_E * (sqrt(far) if a.sqrt_alibi else far)
    return scores


@inlined
def softmax_exp2(x: Vector, like: Address) -> Vector:
    return exp2(x) if bytes_of(like) == 4 else rough_exp2(x)


@inlined
def sink_score(a: Attending, head: int, like: Address) -> float:
    return scalar(at(a.sinks, like, 0), head) * LOG2_E


class AttentionKernel(NativeKernel):
    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        yield from super().objections(ops, platform)
        if getattr(ops[-1], "page_size", 0) % LANES:
            yield f"needs a page size that is a multiple of {LANES}"
        if ops[-1].head_dim > MOST_WORDS or ops[-1].heads > _MOST_GROUP * ops[-1].kv_heads:
            yield f"takes heads of at most {MOST_WORDS} channels, in groups of at most {_MOST_GROUP}"

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        op = self.op = ops[-1]
        self._slopes = op.slopes(platform.device)
        self._spec = (
            *(address(self._slopes), op.kv_heads, op.heads // op.kv_heads, op.head_dim),
            *(op.softcap or 0.0, op.sqrt_alibi, *op.reach),
        )

    def describe(
        self, batch: Batch, step: Step, qkv: tuple[Tensor, ...], work: Tensor, pieces: int = 0
    ) -> tuple[Attending, Tensor]:
        """The arguments, and the output that they point to."""
        q, k, v = qkv
        paging: tuple[Any, ...] = (0, 2**40, 0, 0)
        k_scale = v_scale = 1.0
        if step.cache:
            k, v, table = step.cache.keys, step.cache.values, batch.page_table
            paging = (k.stride(0), k.shape[1], table.data_ptr(), table.stride(0))
            if step.cache.stored_dtype:
                k_scale, v_scale = (each * FLOAT8_UNIT for each in step.cache.host_scales)
        out = self.team.empty((q.shape[0], q.shape[1] * q.shape[2]), self.dtype)
        return Attending._make((
            *(each for x in (q, k, v) for each in (x.data_ptr(), *x.stride()[-3:-1])), *paging, batch.sequences,
            batch.query_starts.data_ptr(), batch.context_lens.data_ptr(), out.data_ptr(), work.data_ptr(), pieces,
            self.op.scale * k_scale, v_scale, weight_address(step, "sinks"), *self._spec,
        )), out  # fmt: skip
