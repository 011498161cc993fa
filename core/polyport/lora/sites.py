"""Where adapters act on a model. Each chain gets a twin with LoRA's steps, for the steps that have an adapter."""

from functools import cache
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from polyport.adapters import ALIGNMENT
from polyport.layers.chain import Chain
from polyport.layers.model import Model
from polyport.ops import AdaptedEmbedding, Embedding, Keep, Linear, LowRank, Step


class Part(NamedTuple):
    """Neighbouring columns of a projection's output that all come from one module of the checkpoint."""

    module: str
    module_rows: int
    rows: Tensor
    """Which of the module's rows they are. -1 is padding."""
    linear: Step
    columns: slice


class Sites:
    def __init__(self, model: Model, max_rank: int) -> None:
        """Takes the model while it is whole."""
        self.model, self.max_rank, self.head = model, max_rank, model.head.steps[-1]
        steps = [step for chain in self._adaptable() for step in chain.steps]
        self.modules = {part.module for step in steps if isinstance(step.op, Linear) for part in _parts(step)}
        embedding = next(step for step in steps if isinstance(step.op, Embedding))
        self.tables = embedding.weights["weight"], self.head.weights["weight"]
        self.parts: list[Part] = []
        self.low_ranks: list[Step] = []
        """Their parts are `parts`, in order."""
        self.embeddings: list[Step] = []

    def attach(self) -> list[Chain]:
        """Give the chains their twins, once the model has been split among ranks. Returns all that must be bound."""
        self.before_head = Chain(*takewhile(lambda step: not isinstance(step.op, Linear), self.model.head.steps))
        adapt, chains = cache(self._adapt), [self.before_head]
        for chain in self._adaptable():
            chains.append(Chain(*(each for step in chain.steps for each in adapt(step))))
            chain.adapt(chains[-1])
        return chains

    def _adaptable(self) -> list[Chain]:
        model = self.model
        others = {model.head, *(each for part in (model.draft_heads, model.tower) if part for each in part.modules())}
        return [chain for chain in model.chains() if chain not in others]

    @property
    def slot_size(self) -> int:
        """Elements, for an adapter of the highest rank on every part."""
        sizes = (
            self.max_rank * part.linear.op.in_features + (self.max_rank + 2) * len(part.rows) for part in self.parts
        )
        return sum(size - size % -ALIGNMENT + ALIGNMENT for size in sizes)

    def _adapt(self, step: Step) -> list[Step]:
        op = step.op
        if isinstance(op, Embedding):
            self.embeddings.append(Step(AdaptedEmbedding(**vars(op)), step.weights, group=step.group))
            return self.embeddings[-1:]
        if not isinstance(op, Linear):
            return [step]
        self.parts += (parts := _parts(step))
        low_rank = LowRank(
            dtype=op.dtype,
            in_features=op.in_features,
            parts=tuple(len(part.rows) for part in parts),
            max_rank=self.max_rank,
            float32_output=op.float32_output,
        )
        self.low_ranks.append(Step(low_rank))
        return [Step(Keep(dtype=op.dtype, width=op.in_features)), step, self.low_ranks[-1]]


def _parts(linear: Step) -> list[Part]:
    weight = linear.weights["weight"]
    whole = weight.whole or weight
    names, sizes = zip(*((name, shape[0]) for name, shape in whole.stored_shapes(whole.sources).items()), strict=True)
    owners, rows = torch.repeat_interleave(torch.tensor(sizes)), torch.cat(list(map(torch.arange, sizes)))
    if (taken := weight.share.within(whole.take).rows) is not None:
        latest_real = torch.arange(len(taken)).where(taken >= 0, 0).cummax(0).values
        owners, rows = owners[taken[latest_real]], rows[taken].where(taken >= 0, -1)
    parts, start = [], 0
    for owner, count in zip(*(each.tolist() for each in owners.unique_consecutive(return_counts=True)), strict=True):
        own = slice(start, start := start + count)
        parts.append(Part(names[owner].removesuffix(".weight"), sizes[owner], rows[own], linear, own))
    return parts
