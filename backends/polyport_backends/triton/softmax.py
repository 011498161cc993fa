"""The scores and the running softmax that both attention kernels share. Scores are in base 2."""

from dataclasses import dataclass

import triton
import triton.language as tl

from polyport.ops import AttentionOp
from polyport_backends.triton.rowwise import tanh

SCORING_FIELDS = ("causal", "window", "softcap", "sinks", "alibi_slopes", "sqrt_alibi")
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)
"""A finite start for the running maximum, so that a tile with no visible key gives no NaN."""


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float | None
    sqrt_alibi: bool
    windowed: bool
    left: int
    right: int

    @classmethod
    def of(cls, op: AttentionOp) -> "Scoring":
        return cls(op.scale, op.softcap or None, op.sqrt_alibi, op.window is not None, *op.reach)


@triton.jit
def shape_scores(
    products: tl.tensor, distance: tl.tensor, SLOPES: tl.tensor, heads: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if S.softcap is not None:
        scores = tanh(products * (S.scale / S.softcap)) * (S.softcap * LOG2_E)
    else:
        scores = products * (S.scale * LOG2_E)
    if SLOPES is not None:
        far = tl.abs(distance).to(tl.float32)
        scores -= tl.load(SLOPES + heads)[:, None] * LOG2_E * (tl.sqrt(far) if S.sqrt_alibi else far)
    return scores


@triton.jit
def empty_state(QUERIES: tl.constexpr, H: tl.constexpr) -> tl.tuple:
    """Each query's highest score, total weight and weighted sum of values."""
    total = tl.full((QUERIES,), 0, tl.float32)
    return total + LOWEST, total, tl.full((QUERIES, H.tile_dim), 0, tl.float32)


@triton.jit
def reweigh(peak: tl.tensor, total: tl.tensor, sums: tl.tensor, scores: tl.tensor, GAIN: tl.constexpr = 1) -> tl.tuple:
    """Take in more scores, times a positive gain. The caller adds their values to `sums`, by the weights returned."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * GAIN)
    weights, kept = tl.exp2(scores * GAIN - new_peak[:, None]), tl.exp2(peak - new_peak)
    return new_peak, total * kept + tl.sum(weights, 1), sums * kept[:, None], weights


@triton.jit
def absorb(
    state: tl.tuple, products: tl.tensor, v: tl.tensor, visible: tl.tensor, distance: tl.tensor, SLOPES: tl.tensor,
    heads: tl.tensor, S: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`visible` may be None. A plain scale is applied along with the subtraction of the peak, where it is free."""
    is_plain: tl.constexpr = S.softcap is None and SLOPES is None and S.scale > 0
    scores = products if is_plain else shape_scores(products, distance, SLOPES, heads, S)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    peak, total, sums, weights = reweigh(state[0], state[1], state[2], scores, S.scale * LOG2_E if is_plain else 1)
    return peak, total, tl.dot(weights.to(v.dtype), v, sums, input_precision="ieee")


@triton.jit
def absorb_sinks(peak: tl.tensor, total: tl.tensor, sums: tl.tensor, SINKS: tl.tensor, heads: tl.tensor) -> tl.tuple:
    if SINKS is not None:
        peak, total, sums, _ = reweigh(peak, total, sums, tl.load(SINKS + heads).to(tl.float32)[:, None] * LOG2_E)
    return peak, total, sums
