"""The gated delta rule as libraries state it, with states of [heads, value channels, key channels], in float64."""

import math
from itertools import pairwise

import torch

from standins.common import check_tensor, require


def unit(x):
    return x.double() / (x.double().square().sum(-1, keepdim=True) + 1e-6).sqrt()


def log_decay(A_log, a, dt_bias):
    check_tensor("A_log", A_log, torch.float32, a.shape[-1:], contiguous=True)
    return -A_log.double().exp() * (a.double() + dt_bias.double()).exp().log1p()


def check_inputs(q, k, v, dtypes, contiguous=True):
    """Each is [rows, heads, channels]. Returns the shape of one state."""
    check_tensor("q", q, dtypes, (None, None, None), contiguous=contiguous)
    check_tensor("k", k, q.dtype, q.shape, contiguous=contiguous)
    check_tensor("v", v, q.dtype, (len(q), None, None), contiguous=contiguous)
    require(len(q) and v.shape[1] % q.shape[1] == 0, "value heads must be a multiple of key heads")
    return *v.shape[1:], q.shape[2]


def check_gates(v, dtype, **gates):
    for name, gate in gates.items():
        check_tensor(name, gate, dtype, v.shape[:2], contiguous=True)


class Recurrence:
    """All the rows of one call. Those that are never advanced have NaN for an output."""

    def __init__(self, q, k, v, g, beta, scale):
        self.q, self.k = (x.double().repeat_interleave(v.shape[1] // q.shape[1], 1) for x in (q, k))
        self.v, self.alpha, self.beta, self.scale = v.double(), g.double().exp(), beta.double(), scale
        self.out = torch.full(v.shape, math.nan, dtype=v.dtype)

    def advance(self, state, rows, keep=lambda row, state: None):
        state = state.to(torch.float64, copy=True)
        for row in rows:
            state *= self.alpha[row].view(-1, 1, 1)
            news = self.beta[row].view(-1, 1, 1) * (self.v[row, :, :, None] - state @ self.k[row, :, :, None])
            state.baddbmm_(news, self.k[row, :, None])
            self.out[row] = (state @ self.q[row, :, :, None])[..., 0] * self.scale
            keep(row, state)
        return state

    def chunked(self, states, starts):
        """The output and new final states."""
        require(len(starts) == len(states) + 1 and (starts[0], starts[-1]) == (0, len(self.v)), "wrong lengths")
        require(all(start < stop for start, stop in pairwise(starts)), "a sequence is empty")
        finals = [self.advance(state, range(*span)) for state, span in zip(states, pairwise(starts), strict=True)]
        return self.out, torch.stack(finals).to(states.dtype)

    def in_place(self, pool, starts, slots):
        """A sequence starts from its first row's slot, unless that is negative, and writes every row's."""
        used = [slots[row] for row in range(starts[-1]) if slots[row] >= 0]
        require(len(set(used)) == len(used) and max(used, default=0) < len(pool), "slots must be unique and in range")
        for start, stop in pairwise(starts):
            if start < stop and slots[start] >= 0:
                self.advance(pool[slots[start]], range(start, stop), lambda row, new: pool[slots[row]].copy_(new))
        return self.out


def chunked_128(q, k, v, g, beta, scale, initial_state, cu_seqlens, normalise=False, contiguous=True):
    """What FlashInfer's prompt call and mate's share. `g` is the log of the decay."""
    shape = check_inputs(q, k, v, (torch.float16, torch.bfloat16), contiguous)
    require(shape[1:] == (128, 128), "heads must have 128 channels")
    check_tensor("initial_state", initial_state, torch.float32, (None, *shape), contiguous=True)
    check_tensor("cu_seqlens", cu_seqlens, (torch.int32, torch.int64), (None,), contiguous=True)
    for x in (q, k) if normalise else ():
        x.copy_(unit(x))
    return Recurrence(q, k, v, g, beta, scale).chunked(initial_state, cu_seqlens.tolist())


def decode_128(q, k, v, pool, slots, A_log, a, dt_bias, b, scale):
    """What their decode calls share: [batch, 1, ...] inputs, and a float32 pool."""
    require(all(x.shape[1] == 1 and x.data_ptr() % 16 == 0 for x in (q, k, v, a, b)), "one aligned token each")
    q, k, v, a, b = (x[:, 0] for x in (q, k, v, a, b))
    shape = check_inputs(q, k, v, (torch.float16, torch.bfloat16))
    require(shape[1:] == (128, 128), "heads must have 128 channels")
    check_gates(v, q.dtype, a=a, b=b)
    check_tensor("dt_bias", dt_bias, (torch.float32, torch.bfloat16), shape[:1])
    check_tensor("the pool", pool, torch.float32, (None, *shape), contiguous=True)
    check_tensor("the slots", slots, torch.int32, (len(q),), contiguous=True)
    rows = Recurrence(unit(q), unit(k), v, log_decay(A_log, a, dt_bias), b.double().sigmoid(), scale)
    return rows.in_place(pool, range(len(q) + 1), slots.tolist())[:, None]
