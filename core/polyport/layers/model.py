"""What the engine needs of a model."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from polyport.batch import Batch
from polyport.kv_cache import KVCache
from polyport.layers.chain import Chain
from polyport.ops import Step
from polyport.registry.rules import Rule
from polyport.weights import Weight


class Model(nn.Module):
    """Building one allocates nothing. Its entry point is named after the config's `model_type`."""

    api_version: ClassVar[int]
    architectures: ClassVar[tuple[str, ...]]
    wishes: ClassVar[tuple[Rule, ...]] = ()
    """Backends that it prefers to the platform's defaults."""
    tied_tensors: ClassVar[tuple[str, str]] = ("model.embed_tokens.weight", "lm_head.weight")
    ignored_tensors: ClassVar[tuple[str, ...]] = ()
    """Patterns of checkpoint tensors that do not affect the result. Any other unused tensor is an error."""

    vocabulary: int
    max_context: int
    head: Chain
    """Hidden states to float32 logits."""

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, batch: Batch) -> Tensor:
        """The hidden states of the rows that need logits."""
        raise NotImplementedError

    def chains(self) -> list[Chain]:
        """The head comes first: it reads all of a tied embedding at every step, so it should choose the layout."""
        return list(dict.fromkeys([self.head, *(each for each in self.modules() if isinstance(each, Chain))]))

    def steps(self) -> Iterator[Step]:
        return (step for chain in self.chains() for step in chain.steps)

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for step in self.steps() for weight in step.weights.values()))

    def caches(self) -> list[KVCache]:
        return list(dict.fromkeys(step.cache for step in self.steps() if step.cache))
