"""The delta rule row by row, for decoding and verifying. The state is read while the projection still runs."""

from typing import ClassVar

import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.ops import DeltaRule, Tensors, recurrent
from polyport.registry.kernel import Claim, Limits, Steps
from polyport_backends.triton.launch import TritonKernel, await_inputs, ceil_div, let_next_start, opaque, power_of_two

L2_EPS = tl.constexpr(recurrent.L2_EPS)
DELTA_RULE = Claim(DeltaRule, "state_layout", "state_dtype")
_STATE_PER_WARP = 4096
"""A program is one warp, with all key channels and some value channels of a head, so its sums need no barrier."""


@triton.jit
def state_tile(
    STATE: tl.tensor, slot: tl.tensor, head: tl.tensor, keys: tl.tensor, values: tl.tensor, OP: tl.constexpr
) -> tl.tuple:
    """The pointers and the mask of [keys, values] in a slot. Slot -1 is all masked."""
    start = STATE + (slot.to(tl.int64) * OP.value_heads + head) * (OP.key_dim * OP.value_dim)
    keys, values = keys[:, None], values[None, :]
    within = keys * OP.value_dim + values if OP.state_layout == "KV" else values * OP.key_dim + keys
    return start + within, (keys < tl.where(slot >= 0, 1, 0) * OP.key_dim) & (values < OP.value_dim)


@triton.jit
def log_decay(a: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + bias
    small = tl.exp(-tl.abs(x))
    return -rate * (
        tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    )


@triton.jit(do_not_specialize_on_alignment=["STARTS", "CONTEXTS", "SOURCES", "TARGETS"])
def _recur(
    BA: tl.tensor, QKV: tl.tensor, A_LOG: tl.tensor, DT_BIAS: tl.tensor, STATE: tl.tensor, OUT: tl.tensor,
    STARTS: tl.tensor, CONTEXTS: tl.tensor, SOURCES: tl.tensor, TARGETS: tl.tensor, BA_ROW: tl.constexpr,
    QKV_ROW: tl.constexpr, OP: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    sequence, head = tl.program_id(0) // OP.value_heads, tl.program_id(0) % OP.value_heads
    if tl.load(CONTEXTS + sequence) == 0:
        await_inputs(EARLY)
        return
    keys, values = tl.arange(0, KEYS), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = keys < OP.key_dim, values < OP.value_dim
    places, inside = state_tile(STATE, tl.load(SOURCES + sequence), head, keys, values, OP)
    state = tl.load(places, inside, 0.0).to(tl.float32)
    rate, bias = tl.exp(tl.load(A_LOG + head)), tl.load(DT_BIAS + head)
    q_at, columns = head // (OP.value_heads // OP.key_heads) * OP.key_dim + keys, head * OP.value_dim + values
    first, stop = tl.load(STARTS + sequence).to(tl.int64), tl.load(STARTS + sequence + 1)
    await_inputs(EARLY)
    for row in range(first, stop):
        target, ROW = tl.load(TARGETS + row), QKV + row * QKV_ROW
        q, k = tl.load(ROW + q_at, is_key, 0.0), tl.load(ROW + OP.key_heads * OP.key_dim + q_at, is_key, 0.0)
        v = tl.load(ROW + 2 * OP.key_heads * OP.key_dim + columns, is_value, 0.0)
        b, a = tl.load(BA + row * BA_ROW + head), tl.load(BA + row * BA_ROW + OP.value_heads + head)
        q, k, v = opaque(q, EARLY).to(tl.float32), opaque(k, EARLY).to(tl.float32), opaque(v, EARLY).to(tl.float32)
        beta, decay = tl.sigmoid(b.to(tl.float32)), tl.exp(log_decay(a, rate, bias))
        k_scale, q_scale = tl.rsqrt(tl.sum(k * k) + L2_EPS), tl.rsqrt((tl.sum(q * q) + L2_EPS) * OP.key_dim)
        change = beta * k_scale * (v - decay * k_scale * tl.sum(state * k[:, None], 0))
        state = state * decay + k[:, None] * change[None, :]
        out = tl.sum(state * q[:, None], 0) * q_scale
        tl.store(OUT + row * (OP.value_heads * OP.value_dim) + columns, out, is_value)
        places, inside = state_tile(STATE, target, head, keys, values, OP)
        tl.store(places, state, inside)


class DeltaSteps(TritonKernel):
    claims = (DELTA_RULE,)
    kinds = RowKind.DECODE | RowKind.VERIFY
    limits: ClassVar[Limits] = {"key_dim": range(257)}

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [op], [step], (ba, qkv) = self.ops, steps, tensors
        out, keys = qkv.new_empty((qkv.shape[0], op.value_heads * op.value_dim)), power_of_two(op.key_dim, 32)
        values = min(_STATE_PER_WARP // keys, power_of_two(op.value_dim))
        _recur[plan.sequences * op.value_heads, ceil_div(op.value_dim, values)](
            ba, qkv, step.tensor("A_log"), step.tensor("dt_bias"), step.state.data, out,
            plan.query_starts, plan.context_lens, plan.states.sources, plan.states.targets,
            ba.stride(0), qkv.stride(0), op, keys, values, num_warps=1, **self.launch,
        )  # fmt: skip
        return (out,)
