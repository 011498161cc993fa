"""Sampling without a sort: find each row's lowest admissible logit, then take a noisy maximum above it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Sample, Tensors, sampling
from polyport.registry.kernel import Claim, Steps
from polyport_backends.triton.launch import TritonKernel, await_inputs, ceil_div, let_next_start, power_of_two

_MIX_FIRST, _MIX_SECOND = tl.constexpr(sampling.MIX_FIRST), tl.constexpr(sampling.MIX_SECOND)
_INFINITY = tl.constexpr(float("inf"))
_LOG_2 = tl.constexpr(0.6931471805599453)
_LIST = 8192
_MOST_ROUNDS = tl.constexpr(64)
"""Bisection closes in a few rounds. This only bounds it on NaN."""


@triton.jit
def _survey(
    ROW: tl.tensor, pivot: tl.tensor, peak: tl.tensor, sharpness: tl.tensor,
    count: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weight of the logits above the pivot, and the logits next to it on each side. No sharpness counts them."""
    weight = tl.zeros((BLOCK,), tl.float32)
    below, above = weight - _INFINITY, weight + _INFINITY
    for first in range(0, count, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(ROW + tokens, tokens < count, -_INFINITY)
        weight += tl.where(x > pivot, tl.exp((x - peak) * sharpness), 0.0)
        below, above = (
            tl.maximum(below, tl.where(x > pivot, below, x)),
            tl.minimum(above, tl.where(x > pivot, x, above)),
        )
    return tl.sum(weight), tl.max(below), tl.min(above)


@triton.jit
def _lowest_kept(
    ROW: tl.tensor, low: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, budget: tl.tensor,
    count: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The lowest logit from `low` up that has less than the budget above it. Each bound is always a real logit."""
    high, rounds = peak, 0
    while (low < high) & (rounds < _MOST_ROUNDS):
        middle = 0.5 * low + 0.5 * high
        weight, below, above = _survey(ROW, tl.where(middle < high, middle, low), peak, sharpness, count, BLOCK)
        low, high = tl.where(weight < budget, low, above), tl.where(weight < budget, tl.maximum(below, low), high)
        rounds += 1
    return low


@triton.jit
def _mass(
    ROW: tl.tensor, floor: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Of the logits from the floor up."""
    return _survey(ROW, floor - tl.maximum(tl.abs(floor) * 1.2e-7, 1e-30), peak, sharpness, count, BLOCK)[0]


@triton.jit
def _shortlist(
    ROW: tl.tensor, LIST: tl.tensor, peaks: tl.tensor, low: tl.tensor, wanted: tl.tensor,
    VOCABULARY: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Copy the lanes with the highest peaks into one block. Returns a bound from which it has every logit, if it does.

    A lane is every block's logit at one place, and so `wanted` lanes hold the row's highest `wanted`.
    """
    BLOCK: tl.constexpr = peaks.shape[0]
    lanes, places = tl.arange(0, BLOCK), tl.arange(0, BLOCK // DEPTH)[:, None]
    tl.store(LIST + lanes, peaks)
    tl.debug_barrier()
    bound = _lowest_kept(LIST, low, tl.max(peaks), 0.0, wanted, BLOCK, BLOCK)
    chosen = (peaks >= bound).to(tl.int32)
    count, order = tl.sum(chosen), tl.cumsum(chosen, 0) - 1
    tl.debug_barrier()
    tl.store(LIST + order, lanes.to(tl.float32), chosen > 0)
    tl.debug_barrier()
    tokens = tl.load(LIST + places).to(tl.int32) + tl.arange(0, DEPTH)[None, :] * BLOCK
    logits = tl.load(ROW + tokens, (places < count) & (tokens < VOCABULARY), -_INFINITY)
    tl.debug_barrier()
    tl.store(LIST + places * DEPTH + tl.arange(0, DEPTH)[None, :], logits)
    tl.debug_barrier()
    return bound, count <= BLOCK // DEPTH


@triton.jit
def _find_floors(
    LOGITS: tl.tensor, SETTINGS: tl.tensor, FLOORS: tl.tensor, LISTS: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The filters usually keep few tokens. Bisection then reads a shortlist, and not the whole row in every round."""
    let_next_start(EARLY)
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k = tl.load(SETTINGS + 4 * row), tl.load(SETTINGS + 4 * row + 1)
    top_p, min_p = tl.load(SETTINGS + 4 * row + 2), tl.load(SETTINGS + 4 * row + 3)
    ROW, LIST = LOGITS + row * VOCABULARY, LISTS + row * BLOCK
    floor = tl.full((), -_INFINITY, tl.float32)
    await_inputs(EARLY)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        peaks, lows = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.full((BLOCK,), _INFINITY, tl.float32)
        for first in range(0, VOCABULARY, BLOCK):
            tokens = first + tl.arange(0, BLOCK)
            x = tl.load(ROW + tokens, tokens < VOCABULARY, -_INFINITY)
            peaks, lows = tl.maximum(peaks, x), tl.minimum(lows, tl.where(x > -_INFINITY, x, lows))
        peak, floor, sharpness, count = tl.max(peaks), tl.min(lows), 1 / temperature, tl.full((), VOCABULARY, tl.int32)
        mass = tl.full((), 0, tl.float32)
        if (top_k == 0) & (top_p < 1):
            mass = _mass(ROW, floor, peak, sharpness, VOCABULARY, BLOCK)
        if ((top_k > 0) | (top_p < 1)) & (top_k <= BLOCK // DEPTH):
            wanted = tl.where(top_k > 0, top_k, BLOCK // DEPTH)
            bound, is_enough = _shortlist(ROW, LIST, peaks, floor, wanted, VOCABULARY, DEPTH)
            if top_k == 0:  # the nucleus must end above the bound
                is_enough &= _survey(LIST, bound, peak, sharpness, BLOCK, BLOCK)[0] >= top_p * mass
            if is_enough:
                ROW, count = LIST, tl.full((), BLOCK, tl.int32)
        if top_k > 0:
            floor = _lowest_kept(ROW, floor, peak, 0.0, top_k, count, BLOCK)
        if top_p < 1:
            if top_k > 0:
                mass = _mass(ROW, floor, peak, sharpness, count, BLOCK)
            floor = _lowest_kept(ROW, floor, peak, sharpness, top_p * mass, count, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, peak + temperature * tl.minimum(tl.log(min_p), 0.0))
    tl.store(FLOORS + row, floor)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_FIRST
    x = (x ^ (x >> 15)) * _MIX_SECOND
    return x ^ (x >> 15)


@triton.jit
def _log(x: tl.tensor, EARLY: tl.constexpr) -> tl.tensor:
    """NVIDIA's one instruction is off by 2^-22, and the library's forty would take longer than reading the logits."""
    if EARLY:
        y = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1) * _LOG_2
    else:
        y = tl.log(x)
    return y


@triton.jit
def _gumbel_noise(key: tl.tensor, tokens: tl.tensor, EARLY: tl.constexpr) -> tl.tensor:
    bits = _mix(_mix(tokens.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.9999998807907104)
    return -_log(tl.where(u < 0.02, u * (1 + u * (0.5 + u * (1 / 3 + u / 4))), -_log(1 - u, EARLY)), EARLY)


@triton.jit
def _race(
    LOGITS: tl.tensor, SETTINGS: tl.tensor, KEYS: tl.tensor, FLOORS: tl.tensor, SCORES: tl.tensor, LEADERS: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The leader of one block of one row."""
    let_next_start(EARLY)
    blocks: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // blocks
    tokens = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    temperature, key = tl.load(SETTINGS + 4 * row), tl.load(KEYS + row)
    await_inputs(EARLY)
    x = tl.load(LOGITS + row.to(tl.int64) * VOCABULARY + tokens, tokens < VOCABULARY, -_INFINITY)
    scores = tl.where(x >= tl.load(FLOORS + row), x, -_INFINITY)
    if temperature > 0:
        scores += temperature * _gumbel_noise(key, tokens, EARLY)
    best = tl.max(scores)
    tl.store(SCORES + tl.program_id(0), best)
    tl.store(LEADERS + tl.program_id(0), tl.min(tl.where(scores == best, tokens, VOCABULARY - 1)))


@triton.jit
def _crown(
    SCORES: tl.tensor, LEADERS: tl.tensor, TOKENS: tl.tensor,
    BLOCKS: tl.constexpr, LANES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCKS + tl.minimum(tl.arange(0, LANES), BLOCKS - 1)
    await_inputs(EARLY)
    scores, leaders = tl.load(SCORES + at), tl.load(LEADERS + at)
    tl.store(TOKENS + tl.program_id(0), tl.min(tl.where(scores == tl.max(scores), leaders, tl.max(leaders))))


class Sampler(TritonKernel):
    claims = (Claim(Sample),)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        logits, settings, keys = tensors
        (rows, vocabulary), block = logits.shape, 2048
        blocks = ceil_div(vocabulary, block)
        floors, scores = logits.new_empty(rows), logits.new_empty((rows, blocks))
        leaders, tokens = torch.empty_like(scores, dtype=torch.int32), torch.empty_like(keys)
        lists, depth = logits.new_empty((rows, _LIST)), power_of_two(ceil_div(vocabulary, _LIST))
        _find_floors[(rows,)](logits, settings, floors, lists, vocabulary, _LIST, depth, num_warps=16, **self.launch)
        _race[(rows * blocks,)](logits, settings, keys, floors, scores, leaders, vocabulary, block, **self.launch)
        _crown[(rows,)](scores, leaders, tokens, blocks, power_of_two(blocks), num_warps=1, **self.launch)
        return (tokens,)
