"""Turning a whole model into one rank's part of it, by rewriting its chains. Model files know nothing of this."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

from polyport.errors import OptionError
from polyport.layers.chain import Chain, Leg
from polyport.layers.model import Model
from polyport.ops import Add, Embedding, Keep, Norm, Op, Scale, Step, Swap
from polyport.ops import collectives as talk
from polyport.options import EngineOptions
from polyport.parallel.layout import Layout, stage_sizes
from polyport.parallel.shards import Sharder, even_share, head_counts, heads_divide, is_shardable, local
from polyport.parallel.tower import TowerByImages
from polyport.parallel.world import StepGroups
from polyport.weights import Selection, Weight


def check_layout(model: Model, options: EngineOptions) -> None:
    """Refuse what cannot work, and say what would."""
    layout = Layout.of(options)
    counts = {found for step in model.steps() if step.op.role != "vision" and (found := head_counts(step.op))}
    sizes = [n for n in range(1, max(counts, default=(0, 0))[0] + 1) if all(heads_divide(*own, n) for own in counts)]
    if counts and layout.shards not in sizes:
        asked = "tensor_parallel_size" + " times ulysses_sequence_parallel_size" * (layout.sequence > 1)
        heads = " and ".join(f"{many} heads over {few}" for many, few in sorted(counts))
        choices = ", ".join(map(str, sizes))
        raise OptionError(f"{asked} is {layout.shards}, and the model has {heads} shared ones: choose from {choices}")
    if layout.stages > 1 or layout.sequence > 1 or options.enable_sequence_parallel:
        if not (model.embed and model.layers):
            raise OptionError("this model does not name its `embed` and `layers`, so it takes only tensor parallelism")
        stage_sizes(len(model.layers), layout.stages, options.pipeline_layer_partition)


def split_model(model: Model, options: EngineOptions, layout: Layout, groups: StepGroups) -> None:
    by_images = set(model.tower.modules()) if model.tower and options.mm_encoder_tp_mode == "data" else set()
    own_layers = _keep_stage(model, layout, options.pipeline_layer_partition)
    splitter = _Splitter(model, layout, groups)
    if groups.shards:
        wholes = [layer.steps for layer in own_layers]
        for chain in model.chains():
            chain.steps = chain.steps if chain in by_images else tuple(splitter.all_rows(chain.steps))
        if layout.sequence > 1 or options.enable_sequence_parallel:
            for layer, steps in zip(own_layers, wholes, strict=True):
                legs = splitter.own_rows(steps, layer is own_layers[0], layer is own_layers[-1])
                layer.spread(legs, options.shift_threshold)
        if by_images and model.tower:
            model.tower = TowerByImages(model.tower, groups.shards, model.dtype)
    if layout.stage > 0:
        assert model.embed
        model.embed.steps = (splitter.talk(talk.Receive, groups.from_earlier, width=splitter.width),)
    if not layout.is_last_stage:
        own_layers[-1].append(splitter.talk(talk.Send, groups.to_later))


def _keep_stage(model: Model, layout: Layout, partition: str | None) -> list[Chain]:
    """Other stages' chains are emptied, and then pass their input on."""
    if layout.stages == 1:
        return list(model.layers or ())
    assert model.layers
    ends = [0, *accumulate(stage_sizes(len(model.layers), layout.stages, partition))]
    own = list(model.layers)[ends[layout.stage] : ends[layout.stage + 1]]
    model.tower = model.tower if layout.stage == 0 else None
    model.draft_heads = model.draft_heads if layout.is_last_stage else None
    first = {model.embed, *(model.tower.modules() if model.tower else ())}
    for chain in model.chains():
        if not (chain in own or chain in first or (layout.is_last_stage and chain not in model.layers)):
            chain.steps = ()
    return own


def _bodies(steps: Sequence[Step]) -> Iterator[tuple[Step, ...]]:
    """The steps in order, with each body together. All else works on whole rows, the same on every rank."""
    body: list[Step] = []
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        residual = isinstance(step.op, Keep) and following and isinstance(following.op, Norm)
        if residual or isinstance(step.op, Norm | Add | Scale | Embedding):
            yield from filter(None, (tuple(body), (step,)))
            body = []
        else:
            body.append(step)
    yield from filter(None, [tuple(body)])


class _Splitter:
    def __init__(self, model: Model, layout: Layout, groups: StepGroups) -> None:
        self._layout, self._groups, self._dtype = layout, groups, model.dtype
        self._head = model.head.steps[-1] if model.head.steps else None
        self.width = next(
            step.op.width for step in model.steps() if isinstance(step.op, Norm) and step.op.role == "decoder"
        )
        # Chains share steps, and a tied head shares the embedding's weight.
        self._shard = cache(lambda body, shard: Sharder(shard, layout.shards, groups.shards).body(body))
        self._table = cache(self._own_tokens)

    def talk(self, kind: type[Op], group: Any, **spec: Any) -> Step:
        return Step(kind(dtype=self._dtype, **spec), group=group)

    def all_rows(self, steps: Sequence[Step]) -> Iterator[Step]:
        """Tensor parallelism over all of the stage's ranks."""
        everyone = self._groups.shards
        for body in _bodies(steps):
            step, op = body[0], body[0].op
            if isinstance(op, Embedding) and op.role != "vision":
                table = self._table(step.weights["weight"])
                fields: dict[str, Any] = vars(op) | {"vocabulary": table.shape[0]}
                yield Step(talk.SharedEmbedding(**fields), {"weight": table}, group=everyone)
            elif step is self._head:
                table = self._table(step.weights["weight"])
                own = local(step, {"out_features": table.shape[0]}, bias=table.share)
                yield Step(own.op, own.weights | {"weight": table})
                yield self.talk(talk.GatherColumns, everyone, width=op.out_features)
            elif is_shardable(body):
                yield from self._shard(body, self._layout.shard)
                if not body[-1].cache:  # a body that ends in the cache has no output
                    yield self.talk(talk.AllReduce, everyone, role=op.role)
            else:
                yield from body

    def own_rows(self, steps: Sequence[Step], is_first: bool, is_last: bool) -> list[Leg]:
        """A layer whose residual stream holds only this rank's rows."""
        ulysses = self._layout.sequence > 1
        group = self._groups.sequence if ulysses else self._groups.shards
        marked = [self.talk(talk.KeepOwnRows, group)] * is_first
        for body in _bodies(steps):
            if not is_shardable(body):
                marked += body
            elif ulysses:
                marked += self._ulysses(body)
            else:
                inner = self._shard(body, self._layout.shard)
                marked += [self.talk(talk.GatherRows, group), *inner, self.talk(talk.ReduceScatter, group)]
        marked += [self.talk(talk.GatherRows, group)] * is_last
        legs, start, share = [], 0, None if is_first else (group.rank, group.size)
        for stop, step in enumerate(marked, 1):
            to_all = isinstance(step.op, talk.GatherRows | talk.ToOwnHeads)
            if (
                to_all
                or isinstance(step.op, talk.KeepOwnRows | talk.ReduceScatter | talk.ToOwnRows)
                or stop == len(marked)
            ):
                legs.append(Leg(Chain(*marked[start:stop]), share))
                start, share = stop, None if to_all else (group.rank, group.size)
        return legs

    def _ulysses(self, body: tuple[Step, ...]) -> list[Step]:
        """A rank holds its tensor shard as the separate shards of all its group, so a shifted step needs no copy."""
        layout, group = self._layout, self._groups.sequence
        first = layout.shard - group.rank
        shards = [self._shard(body, first + place) for place in range(layout.sequence)]
        keep, swap, add = (Step(kind(dtype=self._dtype, width=self.width)) for kind in (Keep, Swap, Add))

        def each_on_the_input(branches: list[list[Step]]) -> list[Step]:
            return [step for branch in branches[:-1] for step in (keep, *branch, swap)] + branches[-1]

        if any(step.op.per_sequence for step in body):
            steps = [
                *each_on_the_input([own[:1] for own in shards]),
                self.talk(talk.ToOwnHeads, group, ranks=group.size),
                *shards[group.rank][1:-1],
                self.talk(talk.ToOwnRows, group, ranks=group.size),
                shards[-1][-1],
                *(step for own in shards[-2::-1] for step in (swap, own[-1], add)),
            ]
        else:
            steps = each_on_the_input(shards) + [add] * (len(shards) - 1)
        return steps + [self.talk(talk.AllReduce, self._groups.tensor)] * (layout.tensor > 1)

    def _own_tokens(self, table: Weight) -> Weight:
        return table.shared(Selection(even_share(table.shape[0], self._layout.shard, self._layout.shards)))
