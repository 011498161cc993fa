"""The ops of a gated delta net. Their inputs' channels are adjacent, and their rows may have any stride."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from polyport.batch import Batch
from polyport.errors import OptionError
from polyport.ops.base import Op, Step, Tensors
from polyport.state import StateFormat, StateLayout
from polyport.weights import Shape

L2_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class RecurrentOp(Op):
    """An op that uses `step.state`, at the slots that `batch.states` names."""

    per_sequence = True
    reference_waits = True

    @property
    def state_shape(self) -> Shape:
        raise NotImplementedError

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.dtype

    def _starts(self, batch: Batch, step: Step) -> Iterator[tuple[range, Tensor]]:
        """Each real sequence's rows, and a float32 copy of the state before them."""
        pool = step.state.data
        for (rows, context), source in zip(batch.spans(), batch.states.host_sources.tolist(), strict=True):
            if context:
                start = pool[source].float().clone() if source >= 0 else pool.new_zeros(pool.shape[1:]).float()
                yield range(rows.start, rows.stop), start


@dataclass(frozen=True, kw_only=True)
class CausalConv(RecurrentOp):
    """x -> silu(a depthwise convolution along the sequence), contiguous. The last tap is the row's own.

    The state is the last `taps - 1` rows of x, oldest first.
    """

    name = "convolution"

    channels: int
    taps: int

    @property
    def state_shape(self) -> Shape:
        return self.taps - 1, self.channels

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        [x], weight, targets = tensors, step.weights["weight"].dense().float(), batch.states.host_targets
        y = x.new_zeros(x.shape)
        for rows, earlier in self._starts(batch, step):
            seen = torch.cat([earlier, x[rows.start : rows.stop].float()])
            y[rows.start : rows.stop] = functional.silu((seen.unfold(0, self.taps, 1) * weight).sum(-1))
            for after, row in enumerate(rows, 1):
                if targets[row] >= 0:
                    step.state.data[int(targets[row])] = seen[after : after + self.taps - 1]
        return (y,)

    def weight_shapes(self) -> dict[str, Shape]:
        return {"weight": (self.channels, self.taps)}

    def row_shapes(self) -> tuple[Shape, ...]:
        return ((self.channels,),)

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        return (self._random_view(batch.rows, self.channels, generator),)

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        yield cls(dtype=dtype, channels=1280, taps=4)
        yield cls(dtype=dtype, channels=75, taps=3)


@dataclass(frozen=True, kw_only=True)
class DeltaRule(RecurrentOp):
    """[b, a] side by side, [q, k, v] side by side -> [rows, value_heads * value_dim].

    Value head h uses key head h // (value_heads / key_heads). Each head of q and k is divided by
    sqrt(its sum of squares + `L2_EPS`), and q also by sqrt(key_dim). With beta = sigmoid(b),
    g = -exp(A_log) * softplus(a + dt_bias) and a state S of [key_dim, value_dim], each row does:
    S = exp(g) S;  S += k (beta (v - k S));  output q S.
    Binding sets the state's layout and dtype to suit every kernel that shares it.
    """

    name = "delta_rule"
    inputs = 2

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    state_layout: StateLayout = StateFormat.layout
    state_dtype: torch.dtype = StateFormat.dtype

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_heads % self.key_heads:
            raise OptionError(f"{self.value_heads} value heads are not a multiple of {self.key_heads} key heads")

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_shape(self) -> Shape:
        dims = (self.key_dim, self.value_dim) if self.state_layout == "KV" else (self.value_dim, self.key_dim)
        return self.value_heads, *dims

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.state_dtype

    @property
    def tolerance(self) -> float:
        return max(super().tolerance, Op(dtype=self.state_dtype).tolerance)

    def split(self, qkv: Tensor) -> Tensors:
        """q, k and v as views, each [rows, heads, channels]."""
        q, k, v = qkv.tensor_split([self.key_heads * self.key_dim, 2 * self.key_heads * self.key_dim], 1)
        return (
            q.unflatten(1, (-1, self.key_dim)),
            k.unflatten(1, (-1, self.key_dim)),
            v.unflatten(1, (-1, self.value_dim)),
        )

    def normalised(self, heads: Tensor) -> Tensor:
        heads = heads.float()
        return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_EPS)

    def gates(self, step: Step, ba: Tensor) -> tuple[Tensor, Tensor]:
        """g and beta, each float32 [rows, value_heads]."""
        b, a = ba.float().chunk(2, dim=1)
        return -step.weights["A_log"].data.exp() * functional.softplus(a + step.weights["dt_bias"].data), b.sigmoid()

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        (q, k, v), (g, beta) = self.split(tensors[1]), self.gates(step, tensors[0])
        q, k = (self.normalised(x).repeat_interleave(self.value_heads // self.key_heads, 1) for x in (q, k))
        decay, out, targets = g.exp(), v.new_zeros(v.shape), batch.states.host_targets
        for rows, stored in self._starts(batch, step):
            state = stored if self.state_layout == "KV" else stored.mT
            for row in rows:
                state *= decay[row, :, None, None]
                error = v[row, :, None] - k[row, :, None] @ state
                state += k[row, :, :, None] * (beta[row, :, None, None] * error)
                out[row] = (q[row, :, None] @ state)[:, 0] * self.key_dim**-0.5
                if targets[row] >= 0:
                    step.state.data[int(targets[row])] = stored
        return (out.flatten(1),)

    def weight_shapes(self) -> dict[str, Shape]:
        return {"A_log": (self.value_heads,), "dt_bias": (self.value_heads,)}

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32

    def row_shapes(self) -> tuple[Shape, ...]:
        return (2 * self.value_heads,), (self.channels,)

    def example_inputs(self, batch: Batch, generator: torch.Generator) -> Tensors:
        ba = self._random_view(batch.rows, 2 * self.value_heads, generator)
        # From a head that remembers hundreds of rows to one that forgets at once.
        ba[:, self.value_heads :] += torch.linspace(-8, 1, self.value_heads, device=ba.device)
        return ba, self._random((batch.rows, self.channels), generator) + 0.5  # real keys are alike, too

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        plain = cls(dtype=dtype, key_heads=1, value_heads=2, key_dim=128, value_dim=128)
        yield plain
        yield replace(plain, key_heads=2, value_heads=4, key_dim=64, value_dim=32, state_layout="VK")
        yield replace(plain, key_heads=3, value_heads=3, key_dim=24, value_dim=40)


def in_state_format(ops: Iterable[Op], form: StateFormat) -> tuple[Op, ...]:
    return tuple(
        replace(op, state_layout=form.layout, state_dtype=form.dtype) if isinstance(op, DeltaRule) else op for op in ops
    )
