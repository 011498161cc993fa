"""The blocks of a decoder, as steps whose weights carry their checkpoint names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from polyport.kv_cache import KVCache
from polyport.ops import (
    Add,
    CacheWrite,
    Embedding,
    GatedActivation,
    HeadNorm,
    Keep,
    Linear,
    Norm,
    Op,
    PagedAttention,
    Rope,
    SplitHeads,
    Step,
)
from polyport.ops.dense import Activation
from polyport.weights import Weight


@dataclass(frozen=True)
class Blocks:
    """Holds what all of a model's blocks share."""

    dtype: torch.dtype
    width: int
    norm_eps: float
    role: str = "decoder"

    def op(self, kind: type[Op], **spec: Any) -> Any:
        return kind(dtype=self.dtype, role=self.role, **spec)

    def step(self, op: Op, **sources: str | Mapping[str, int]) -> Step:
        """Each keyword gives a weight's name in the checkpoint, or the names and row counts of its stacked parts."""
        weights = {}
        for key, shape in op.weight_shapes().items():
            source = sources[key]
            weights[key] = Weight(shape, op.dtype, {source: shape[0]} if isinstance(source, str) else dict(source))
        return Step(op, weights)

    def embedding(self, name: str, vocabulary: int) -> Step:
        return self.step(self.op(Embedding, vocabulary=vocabulary, width=self.width), weight=f"{name}.weight")

    def norm(self, name: str) -> Step:
        return self.step(self.op(Norm, width=self.width, eps=self.norm_eps), weight=f"{name}.weight")

    def linear(self, in_features: int, parts: Mapping[str, int], **options: Any) -> Step:
        """Several projections of one input become one product."""
        op = self.op(Linear, in_features=in_features, out_features=sum(parts.values()), **options)
        return self.step(op, **{key: {f"{name}.{key}": n for name, n in parts.items()} for key in ("weight", "bias")})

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
    ) -> list[Step]:
        """`window` counts the keys that a query sees, its own included."""
        heads = {"heads": rope.heads, "kv_heads": rope.kv_heads, "head_dim": rope.head_dim}
        q_width, kv_width = rope.heads * rope.head_dim, rope.kv_heads * rope.head_dim
        parts = {f"{name}.q_proj": q_width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        norm = self.op(HeadNorm, **heads, eps=self.norm_eps)
        attend = self.op(PagedAttention, **heads, scale=rope.head_dim**-0.5, window=(window - 1, 0) if window else None)
        cache = KVCache(rope.kv_heads, rope.head_dim, self.dtype)
        return [
            self.linear(self.width, parts, bias=qkv_bias),
            Step(self.op(SplitHeads, **heads)),
            *([self.step(norm, q=f"{name}.q_norm.weight", k=f"{name}.k_norm.weight")] if head_norm else []),
            Step(rope),
            Step(self.op(CacheWrite, **heads), cache=cache),
            Step(attend, cache=cache),
            self.linear(q_width, {f"{name}.o_proj": self.width}, bias=out_bias),
        ]

    def gated_mlp(self, name: str, inner: int, activation: Activation, bias: bool) -> list[Step]:
        return [
            self.linear(self.width, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias=bias),
            Step(self.op(GatedActivation, width=inner, activation=activation)),
            self.linear(inner, {f"{name}.down_proj": self.width}, bias=bias),
        ]
