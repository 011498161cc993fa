"""Sampling without a sort: find each row's lowest admissible logit, then take a noisy maximum above it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Sample, Tensors
from polyport.ops.sampling import MIX_FIRST, MIX_SECOND
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.cpu.kernel import NativeKernel, address
from polyport_backends.cpu.vectors import (
    FLOATS,
    INFINITY,
    INTS,
    LANES,
    LOG2_E,
    VECTOR,
    Address,
    Vector,
    at,
    exp2,
    if_less,
    int64s,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_until,
    maximum,
    splat,
    spread,
    store,
)
from polyport_platforms.cpu.native import I32, inlined, instruction, outlined

_MOST_ROUNDS = 64
"""Bisection closes in a few rounds. This only bounds it on NaN."""


@instruction(VECTOR)
def _uniforms(builder: ir.IRBuilder, first_token: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    """The numbers behind `gumbel_noise`, for 16 tokens."""
    first, *halves = (spread(builder, builder.trunc(each, I32)) for each in (first_token, low, high))
    x = builder.add(first, INTS(list(range(LANES))))
    for half in halves:
        x = builder.xor(x, half)
        for shift, factor in ((16, MIX_FIRST), (15, MIX_SECOND), (15, 1)):
            x = builder.mul(builder.xor(x, builder.lshr(x, INTS(shift))), INTS(factor))
    return builder.fmul(builder.fadd(builder.uitofp(x, FLOATS), FLOATS(0.5)), FLOATS(2.0**-32))


@inlined
def _logits(row: Address, first: int, size: int) -> Vector:
    if first + LANES <= size:
        return load(row, first)
    return if_less(lane_numbers(), size - first, load_until(row, first, size), -INFINITY)


@outlined
def _survey(row: Address, size: int, pivot: float, peak: float, sharpness: float) -> tuple[float, float, float]:
    """The weight of the logits above the pivot, and the logits next to it on each side. No sharpness counts them."""
    weight, below, above = splat(0.0), splat(-INFINITY), splat(-INFINITY)
    for first in range(0, size, LANES):
        x = _logits(row, first, size)
        weight += if_less(pivot, x, exp2((x - peak) * (sharpness * LOG2_E)) if sharpness else splat(1.0), 0.0)
        below, above = (
            maximum(below, if_less(pivot, x, -INFINITY, x)),
            maximum(above, if_less(pivot, x, 0 - x, -INFINITY)),
        )
    return lane_sum(weight), lane_max(below), -lane_max(above)


@inlined
def _lowest_kept(row: Address, size: int, low: float, peak: float, sharpness: float, budget: float) -> float:
    """The lowest logit from `low` up that has less than the budget above it. Each bound is always a real logit."""
    high = peak
    for _ in range(_MOST_ROUNDS):
        if not low < high:
            break
        middle = np.float32(0.5 * low + 0.5 * high)
        weight, below, above = _survey(row, size, middle if middle < high else low, peak, sharpness)
        low, high = (low, below) if weight < budget else (above, high)
    return low


@inlined
def _floor(row: Address, size: int, peak: float, settings: Address) -> float:
    temperature, top_k, top_p, min_p = settings[0], settings[1], settings[2], settings[3]
    floor: Any = np.float32(-INFINITY)
    counting, sharpness = np.float32(0), np.float32(1) / temperature
    if top_k > 0 or top_p < 1:
        floor = _survey(row, size, floor, peak, counting)[2]
    if top_k > 0:
        floor = _lowest_kept(row, size, floor, peak, counting, top_k)
    if top_p < 1:
        just_below = np.float32(floor - max(abs(floor) * 1.2e-7, 1e-30))
        floor = _lowest_kept(
            row, size, floor, peak, sharpness, top_p * _survey(row, size, just_below, peak, sharpness)[0]
        )
    if min_p > 0:
        floor = max(floor, np.float32(peak + temperature * math.log(min_p)))
    return floor


class Draws(NamedTuple):
    logits: int
    settings: int
    keys: int
    tokens: int
    vocabulary: int


def _sample_row(arguments: Address, index: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    size, key = a.vocabulary, int64s(a.keys)[index]
    row, settings = at(a.logits, scratch, index * size), at(a.settings, scratch, 4 * index)
    peaks, places = splat(-INFINITY), splat(0.0)
    for first in range(0, size, LANES):
        x = _logits(row, first, size)
        peaks, places = maximum(peaks, x), if_less(peaks, x, first, places)
    peak, temperature = lane_max(peaks), settings[0]
    winner = int(-lane_max(if_less(peaks, peak, -INFINITY, 0 - places - lane_numbers())))
    if temperature > 0:
        floor, best = _floor(row, size, peak, settings), -INFINITY
        for first in range(0, size, LANES):
            x, uniforms = _logits(row, first, size), _uniforms(first, key, key >> 32)
            # Noise is below -log(uniform), so most tokens are ruled out without a logarithm.
            bound = exp2(((x - peak) * (1 / temperature) - best + 1e-3) * LOG2_E)
            if lane_max(if_less(x, floor, 0.0, if_less(uniforms, bound, 1.0, 0.0))):
                store(scratch, 0, uniforms)
                for token in range(first, min(first + LANES, size)):
                    noise = -math.log(-math.log1p(-min(scratch[token - first], 1 - 2.0**-23)))
                    score = (row[token] - peak) / temperature + noise
                    if row[token] >= floor and score > best:
                        best, winner = score, token
    int64s(a.tokens)[index] = winner


class Sampler(NativeKernel):
    claims = (Claim(Sample),)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._task = self.task(_sample_row, Draws)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        rows, vocabulary = tensors[0].shape
        tokens = self.team.empty((rows,), torch.int64)
        self.team.run(self._task.call(rows, Draws._make((*map(address, (*tensors, tokens)), vocabulary))))
        return (tokens,)
