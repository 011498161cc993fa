"""The blocks of a decoder, as steps whose weights carry their checkpoint names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from polyport.kv_cache import KVCache
from polyport.ops import (
    Add,
    CacheWrite,
    Embedding,
    Experts,
    Gate,
    GatedActivation,
    HeadNorm,
    Keep,
    Linear,
    Norm,
    Op,
    PagedAttention,
    RecurrentOp,
    Rope,
    Split,
    SplitHeads,
    Step,
    Swap,
)
from polyport.ops.dense import Activation
from polyport.state import State
from polyport.weights import Selection, Sources


@dataclass(frozen=True)
class Blocks:
    """Holds what all of a model's blocks share."""

    dtype: torch.dtype
    width: int
    norm_eps: float
    role: str = "decoder"
    norm_offset: float = 0.0

    def op(self, kind: type[Op], **spec: Any) -> Any:
        return kind(dtype=self.dtype, role=self.role, **spec)

    def step(self, op: Op, **sources: str | Sources) -> Step:
        """Each keyword gives a weight's name in the checkpoint, or the names and row counts of its stacked parts."""
        weights = op.declare_weights()
        for key, weight in weights.items():
            source = sources[key]
            weight.sources = {source: weight.shape[0]} if isinstance(source, str) else dict(source)
        return Step(op, weights, state=State()) if isinstance(op, RecurrentOp) else Step(op, weights)

    def embedding(self, name: str, vocabulary: int) -> Step:
        return self.step(self.op(Embedding, vocabulary=vocabulary, width=self.width), weight=f"{name}.weight")

    def norm(self, name: str) -> Step:
        op = self.op(Norm, width=self.width, eps=self.norm_eps, offset=self.norm_offset)
        return self.step(op, weight=f"{name}.weight")

    def linear(self, in_features: int, parts: Mapping[str, int], order: Tensor | None = None, **options: Any) -> Step:
        """Several projections of one input become one product. `order` rearranges their stacked rows."""
        op = self.op(Linear, in_features=in_features, out_features=sum(parts.values()), **options)
        step = self.step(op, **{key: {f"{name}.{key}": n for name, n in parts.items()} for key in ("weight", "bias")})
        for weight in step.weights.values():
            weight.take = Selection(order)
        return step

    def head(self, name: str, vocabulary: int, tied_to: Step | None, scale: float = 1.0) -> Step:
        step = self.linear(self.width, {name: vocabulary}, scale=scale, float32_output=True)
        return Step(step.op, tied_to.weights) if tied_to else step

    def residual(self, *steps: Step) -> list[Step]:
        return [Step(self.op(Keep, width=self.width)), *steps, Step(self.op(Add, width=self.width))]

    def attention(
        self,
        name: str,
        rope: Rope,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norm: bool = False,
        window: int | None = None,
        gated: bool = False,
    ) -> list[Step]:
        """If it is `gated`, each head's rows of q_proj are followed by those of a gate on its output."""
        heads, q_width, kv_width = rope.sizes, rope.heads * rope.head_dim, rope.kv_heads * rope.head_dim
        parts = {f"{name}.q_proj": q_width * (1 + gated), f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        order = None
        if gated:
            q, gate = torch.arange(2 * q_width).view(rope.heads, 2, -1).unbind(1)
            order = torch.cat([gate.flatten(), q.flatten(), 2 * q_width + torch.arange(2 * kv_width)])
        norm = self.op(HeadNorm, **heads, eps=self.norm_eps, offset=self.norm_offset)
        cache = KVCache(rope.kv_heads, rope.head_dim, self.dtype, name=name)
        return [
            self.linear(self.width, parts, order, bias=qkv_bias),
            *[self.split(q_width, rope.packed_width)] * gated,
            Step(self.op(SplitHeads, **heads, strided=gated)),
            *([self.step(norm, q=f"{name}.q_norm.weight", k=f"{name}.k_norm.weight")] if head_norm else []),
            Step(rope),
            Step(self.op(CacheWrite, **heads), cache=cache),
            self.attend(rope, cache, window),
            *[Step(self.op(Gate, heads=rope.heads, head_dim=rope.head_dim))] * gated,
            self.linear(q_width, {f"{name}.o_proj": self.width}, bias=out_bias),
        ]

    def attend(self, rope: Rope, cache: KVCache, window: int | None = None) -> Step:
        """`window` counts the keys that a query sees, its own included."""
        reach = (window - 1, 0) if window else None
        return Step(self.op(PagedAttention, **rope.sizes, scale=rope.head_dim**-0.5, window=reach), cache=cache)

    def split(self, first: int, rest: int) -> Step:
        return Step(self.op(Split, first=first, rest=rest))

    def gated_mlp(self, name: str, inner: int, activation: Activation, bias: bool) -> list[Step]:
        return [
            self.linear(self.width, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias=bias),
            Step(self.op(GatedActivation, width=inner, activation=activation)),
            self.linear(inner, {f"{name}.down_proj": self.width}, bias=bias),
        ]

    def experts(self, name: str, *, shared_inner: int = 0, **spec: Any) -> list[Step]:
        """`spec` holds the fields of `Experts`. Checkpoints store them all together, or one by one."""
        op = self.op(Experts, width=self.width, shared=shared_inner > 0, **spec)
        step = self.step(
            op,
            gate_up={f"{name}.experts.gate_up_proj": (op.experts, 2 * op.inner, self.width)},
            down={f"{name}.experts.down_proj": (op.experts, self.width, op.inner)},
        )
        each = [f"{name}.experts.{index}" for index in range(op.experts)]
        halves = (f"{expert}.{half}_proj.weight" for expert in each for half in ("gate", "up"))
        step.weights["gate_up"].other_sources = dict.fromkeys(halves, op.inner)
        step.weights["down"].other_sources = {f"{expert}.down_proj.weight": self.width for expert in each}
        keep, routers = Step(self.op(Keep, width=self.width)), {f"{name}.gate": op.experts}
        shared = []
        if op.shared:
            routers[f"{name}.shared_expert_gate"] = 1
            mlp = self.gated_mlp(f"{name}.shared_expert", shared_inner, op.activation, bias=False)
            shared = [keep, *mlp, Step(self.op(Swap, width=self.width))]
        return [*shared, keep, self.linear(self.width, routers, float32_output=True), step]
