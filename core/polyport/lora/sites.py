"""Where adapters act on a model. Each chain gets a twin with LoRA's steps, for the steps that have an adapter."""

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
    """Which of the module's rows they are."""
    linear: Step
    columns: range


class Sites:
    def __init__(self, model: Model, max_rank: int) -> None:
        self.model, self.max_rank = model, max_rank
        self.parts: list[Part] = []
        self.low_ranks: list[Step] = []
        """Their parts are `parts`, in order."""
        self.embeddings: list[Step] = []
        *before_head, self.head = model.head.steps
        self.before_head = Chain(*before_head)
        drafting = set(model.draft_heads.modules()) if model.draft_heads else set()
        self.chains = [self.before_head]
        for chain in model.chains():
            if chain is not model.head and chain not in drafting and chain.ops[0].role == "decoder":
                self.chains.append(Chain(*(each for step in chain.steps for each in self._adapt(step))))
                chain.adapt(self.chains[-1])

    @property
    def slot_size(self) -> int:
        """Elements, for an adapter of the highest rank on every part."""
        sizes = (
            self.max_rank * part.linear.op.in_features + (self.max_rank + 2) * len(part.columns) for part in self.parts
        )
        return sum(size - size % -ALIGNMENT + ALIGNMENT for size in sizes)

    def _adapt(self, step: Step) -> list[Step]:
        op = step.op
        if isinstance(op, Embedding):
            self.embeddings.append(Step(AdaptedEmbedding(**vars(op)), step.weights))
            return self.embeddings[-1:]
        if not isinstance(op, Linear):
            return [step]
        self.parts += (parts := _parts(step))
        low_rank = LowRank(
            dtype=op.dtype,
            in_features=op.in_features,
            parts=tuple(len(part.columns) for part in parts),
            max_rank=self.max_rank,
            float32_output=op.float32_output,
        )
        self.low_ranks.append(Step(low_rank))
        return [Step(Keep(dtype=op.dtype, width=op.in_features)), step, self.low_ranks[-1]]


def _parts(linear: Step) -> list[Part]:
    weight = linear.weights["weight"]
    names, sizes = zip(*((name, shape[0]) for name, shape in weight.stored_shapes(weight.sources).items()), strict=True)
    owners, rows = torch.repeat_interleave(torch.tensor(sizes)), torch.cat(list(map(torch.arange, sizes)))
    if weight.take is not None:
        owners, rows = owners[weight.take], rows[weight.take]
    parts, start = [], 0
    for owner, count in zip(*(each.tolist() for each in owners.unique_consecutive(return_counts=True)), strict=True):
        module = names[owner].removesuffix(".weight")
        parts.append(Part(module, sizes[owner], rows[start : start + count], linear, range(start, start + count)))
        start += count
    return parts
