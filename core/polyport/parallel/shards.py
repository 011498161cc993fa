"""One rank's shard of a block's body: a projection split by its outputs, ops on those, and one split by its inputs.

An index of -1 is padding, whose weights are zeros.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from polyport.errors import OptionError
from polyport.group import Group
from polyport.ops import (
    AttentionOp,
    CausalConv,
    DeltaRule,
    Experts,
    Gate,
    GatedActivation,
    HeadNorm,
    HeadsOp,
    Linear,
    Op,
    PlainActivation,
    Split,
    SplitHeads,
    Step,
)
from polyport.ops.collectives import SharedHeadNorm
from polyport.weights import Selection

_WIDENED = (Split, SplitHeads, GatedActivation, PlainActivation)


def even_share(count: int, shard: int, shards: int) -> Tensor:
    each = -(-count // shards)
    own = torch.arange(shard * each, (shard + 1) * each)
    return own.where(own < count, -1)


def _channels(heads: Tensor, dim: int) -> Tensor:
    return (heads[:, None] * dim + torch.arange(dim)).where(heads[:, None] >= 0, -1).flatten()


def _side_by_side(*parts: tuple[Tensor, int]) -> Tensor:
    """Indices into parts that lie end to end, each given with its whole width."""
    start, shifted = 0, []
    for own, width in parts:
        shifted.append(own.where(own < 0, own + start))
        start += width
    return torch.cat(shifted)


def heads_divide(heads: int, shared: int, shards: int) -> bool:
    """`shared` counts the heads that groups of the others read. If those are too few, they are repeated."""
    return not heads % shards and not (shared % shards and shards % shared)


def head_counts(op: Op) -> tuple[int, int] | None:
    if isinstance(op, DeltaRule):
        return op.value_heads, op.key_heads
    return (op.heads, op.kv_heads) if isinstance(op, AttentionOp) else None


def is_shardable(body: Sequence[Step]) -> bool:
    return any(isinstance(step.op, (*_WIDENED, Experts)) for step in body)


class Sharder:
    def __init__(self, shard: int, shards: int, group: Group) -> None:
        self._shard, self._shards, self._group = shard, shards, group

    def body(self, steps: Sequence[Step]) -> list[Step]:
        """Its output is a partial sum."""
        done: list[Step] = []
        while len(done) < len(steps):
            step, *later = steps[len(done) :]
            if isinstance(step.op, Linear) and later and isinstance(later[0].op, _WIDENED):
                stop = next((at for at, each in enumerate(later) if isinstance(each.op, Linear)), len(later))
                rows, inner, columns = self._region(later[:stop])
                done += [
                    self._columns(step, rows),
                    *inner,
                    *(self._rows(each, columns) for each in later[stop : stop + 1]),
                ]
            else:
                done.append(self._experts(step) if isinstance(step.op, Experts) else step)
        return done

    def _columns(self, linear: Step, rows: Tensor) -> Step:
        return local(linear, {"out_features": len(rows)}, weight=Selection(rows), bias=Selection(rows))

    def _rows(self, linear: Step, columns: Tensor) -> Step:
        """Only the first shard adds the bias."""
        bias = None if self._shard == 0 else Selection(torch.full((linear.op.out_features,), -1))
        return local(linear, {"in_features": len(columns)}, weight=Selection(None, columns), bias=bias)

    def _region(self, steps: Sequence[Step]) -> tuple[Tensor, list[Step], Tensor]:
        """The first projection's own outputs, the steps between the two, and the second's own inputs."""
        ops = {type(step.op): step.op for step in steps}
        if DeltaRule in ops:
            return self._delta_net(steps, ops[DeltaRule])
        if SplitHeads in ops:
            layers = max(getattr(step.op, "layers", 1) for step in steps)
            return self._attention(steps, ops[SplitHeads], layers, gated=Split in ops)
        if len(steps) > 1 or not isinstance(steps[0].op, GatedActivation | PlainActivation):
            raise _unknown(steps[-1].op)
        own, width = self._share(steps[0].op.width), steps[0].op.width
        halves = [(own, width)] * (1 + (GatedActivation in ops))
        return _side_by_side(*halves), [local(steps[0], {"width": len(own)})], own

    def _attention(
        self, steps: Sequence[Step], split: SplitHeads, layers: int, gated: bool
    ) -> tuple[Tensor, list[Step], Tensor]:
        heads, kv_heads, dim = split.heads // layers, split.kv_heads // layers, split.head_dim
        own_heads, own_kv = self._heads(kv_heads * self._shards if split.only == "kv" else heads, kv_heads)
        q, kv = (_channels(own_heads, dim), heads * dim), (_channels(own_kv, dim), kv_heads * dim)
        parts = {"q": [q], "kv": [kv] * (2 * layers), None: [q] * (1 + gated) + [kv] * 2}[split.only]
        sizes = {"heads": layers * len(own_kv if split.only == "kv" else own_heads), "kv_heads": layers * len(own_kv)}
        inner = []
        for step in steps:
            op = step.op
            if isinstance(op, Split):
                inner.append(local(step, {"first": len(q[0]), "rest": len(q[0]) + 2 * len(kv[0])}))
            elif isinstance(op, Gate):
                inner.append(local(step, {"heads": len(own_heads)}))
            elif isinstance(op, HeadNorm) and op.whole:
                repeats = self._shards // kv_heads if heads_divide(heads, kv_heads, self._shards) else 1
                step = local(step, sizes, q=Selection(q[0]), k=Selection(kv[0]))
                spec = SharedHeadNorm(**vars(step.op), widths=(q[1], kv[1] * max(repeats, 1)))
                inner.append(replace(step, op=spec, group=self._group))
            elif isinstance(op, HeadsOp):
                slopes = getattr(op, "alibi_slopes", None)
                own_slopes = {"alibi_slopes": [slopes[head] for head in own_heads.tolist()]} if slopes else {}
                inner.append(local(step, sizes | own_slopes, sinks=Selection(own_heads)))
            else:
                raise _unknown(op)
            for cache in (step.cache, *step.cache.layers) if step.cache else ():
                cache.kv_heads = len(own_kv)
        return _side_by_side(*parts), inner, q[0]

    def _delta_net(self, steps: Sequence[Step], rule: DeltaRule) -> tuple[Tensor, list[Step], Tensor]:
        values, keys = self._heads(rule.value_heads, rule.key_heads)
        k = _channels(keys, rule.key_dim), rule.key_heads * rule.key_dim
        v, gate = (_channels(values, rule.value_dim), rule.value_heads * rule.value_dim), (values, rule.value_heads)
        channels, own_gates = _side_by_side(k, k, v), 2 * len(values)
        if [type(step.op) for step in steps] != [Split, Split, CausalConv, DeltaRule, Gate]:
            raise _unknown(rule)
        inner = [
            local(steps[0], {"first": len(v[0]), "rest": own_gates + len(channels)}),
            local(steps[1], {"first": own_gates, "rest": len(channels)}),
            local(steps[2], {"channels": len(channels)}, weight=Selection(channels)),
            local(
                steps[3],
                {"key_heads": len(keys), "value_heads": len(values)},
                A_log=Selection(values),
                dt_bias=Selection(values),
            ),
            local(steps[4], {"heads": len(values)}),
        ]
        return _side_by_side(v, gate, gate, k, k, v), inner, v[0]

    def _experts(self, step: Step) -> Step:
        """Each rank has a slice of every expert, so the load is even whatever the routing."""
        op, own = step.op, self._share(step.op.inner)
        rows = _side_by_side(*[(own, op.inner)] * (2 * op.experts))
        return local(step, {"inner": len(own)}, gate_up=Selection(rows), down=Selection(None, own))

    def _heads(self, heads: int, shared: int) -> tuple[Tensor, Tensor]:
        """If they do not divide, whole groups of dummy heads are added."""
        if heads_divide(heads, shared, self._shards) and shared < self._shards:
            return self._share(heads), torch.tensor([self._shard * shared // self._shards])
        return _channels(self._share(shared), heads // shared), self._share(shared)

    def _share(self, count: int) -> Tensor:
        return even_share(count, self._shard, self._shards)


def local(step: Step, sizes: dict[str, Any], **shares: Selection | None) -> Step:
    """The step with its spec changed, and with these shares of its weights."""
    weights = {
        name: weight.shared(own) if (own := shares.get(name)) else weight for name, weight in step.weights.items()
    }
    return replace(step, op=replace(step.op, **sizes), weights=weights)


def _unknown(op: Op) -> OptionError:
    return OptionError(f"this model uses the op {op.name} in a way that cannot be split among devices")
