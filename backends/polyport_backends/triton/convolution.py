"""The causal convolution of a delta net, for every kind of row. Each thread slides along its own channels."""

from typing import ClassVar

import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import MOST_VERIFY_ROWS, Batch
from polyport.ops import CausalConv, Tensors
from polyport.registry.kernel import Claim, Limits, Steps
from polyport_backends.triton.launch import TritonKernel, await_inputs, ceil_div, let_next_start
from polyport_backends.triton.ragged import find_tile, tile_count

_ROWS = tl.constexpr(MOST_VERIFY_ROWS)
"""So only a prompt has more than one tile."""
_BLOCK = tl.constexpr(1024)


@triton.jit
def _three(FIRST: tl.tensor, STRIDE: tl.constexpr, inside: tl.tensor, OP: tl.constexpr) -> tl.tuple:
    """The `taps - 1` rows from `FIRST` on, with zeros in front to make three."""
    newest = tl.load(FIRST + (OP.taps - 2) * STRIDE, inside, 0.0).to(tl.float32)
    middle = (
        tl.load(FIRST + (OP.taps - 3) * STRIDE, inside, 0.0).to(tl.float32) if OP.taps > 2 else tl.zeros_like(newest)
    )
    oldest = tl.load(FIRST, inside, 0.0).to(tl.float32) if OP.taps > 3 else tl.zeros_like(newest)
    return oldest, middle, newest


@triton.jit
def _keep(STATE: tl.tensor, slot: tl.tensor, rows: tl.tuple, inside: tl.tensor, OP: tl.constexpr) -> None:
    for index in tl.static_range(tl.constexpr(4 - OP.taps), 3):
        tl.store(STATE + (slot.to(tl.int64) * (OP.taps - 1) + index + OP.taps - 4) * OP.channels, rows[index], inside)


@triton.jit(
    do_not_specialize=["sequences"], do_not_specialize_on_alignment=["STARTS", "CONTEXTS", "SOURCES", "TARGETS"]
)
def _convolve(
    X: tl.tensor, W: tl.tensor, STATE: tl.tensor, Y: tl.tensor, STARTS: tl.tensor, CONTEXTS: tl.tensor,
    SOURCES: tl.tensor, TARGETS: tl.tensor, sequences: tl.tensor,
    X_ROW: tl.constexpr, OP: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    sequence, first_row, rows, first = find_tile(STARTS, sequences, tl.program_id(0), _ROWS)
    if (first >= rows) | (tl.load(CONTEXTS + sequence) == 0):
        await_inputs(EARLY)
        return
    channels = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    inside, source = channels < OP.channels, tl.load(SOURCES + sequence)
    X, Y = X + first_row.to(tl.int64) * X_ROW + channels, Y + first_row.to(tl.int64) * OP.channels + channels
    STATE, TARGETS = STATE + channels, TARGETS + first_row
    taps = _three(W + channels * OP.taps, 1, inside, OP)
    own_tap = tl.load(W + channels * OP.taps + OP.taps - 1, inside).to(tl.float32)
    resumes = channels < tl.where((first == 0) & (source >= 0), OP.channels, 0)
    oldest, middle, newest = _three(
        STATE + source.to(tl.int64) * ((OP.taps - 1) * OP.channels), OP.channels, resumes, OP
    )
    target = tl.load(TARGETS + first)
    await_inputs(EARLY)
    tl.debug_barrier()  # the source may be overwritten from here on
    if first > 0:
        oldest, middle, newest = _three(X + (first - OP.taps + 1).to(tl.int64) * X_ROW, X_ROW, inside, OP)
    stop = tl.minimum(first + _ROWS, rows)
    upcoming = tl.load(X + first.to(tl.int64) * X_ROW, inside)
    for row in range(first.to(tl.int64), stop):
        x, slot, following = upcoming.to(tl.float32), target, tl.minimum(row + 1, stop - 1)
        upcoming, target = tl.load(X + following * X_ROW, inside), tl.load(TARGETS + following)
        y = taps[0] * oldest + taps[1] * middle + taps[2] * newest + own_tap * x
        tl.store(Y + row * OP.channels, y * tl.sigmoid(y), inside)
        oldest, middle, newest = middle, newest, x
        if (slot >= 0) & ((first == 0) | (slot != source)):
            _keep(STATE, slot, (oldest, middle, newest), inside, OP)
    # Only the tile that reads the source may overwrite it.
    if (first == 0) & (rows > _ROWS) & (tl.load(TARGETS + rows - 1) == source):
        _keep(STATE, source, _three(X + (rows - OP.taps + 1).to(tl.int64) * X_ROW, X_ROW, inside, OP), inside, OP)


class Convolution(TritonKernel):
    claims = (Claim(CausalConv),)
    limits: ClassVar[Limits] = {"taps": (2, 3, 4)}

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [op], [step], [x] = self.ops, steps, tensors
        y = x.new_empty(x.shape)
        _convolve[tile_count(plan.rows, plan.sequences, _ROWS.value), ceil_div(op.channels, _BLOCK.value)](
            x, step.tensor("weight"), step.state.data, y, plan.query_starts, plan.context_lens,
            plan.states.sources, plan.states.targets, plan.sequences, x.stride(0), op, **self.launch,
        )  # fmt: skip
        return (y,)
