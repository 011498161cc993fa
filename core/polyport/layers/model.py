"""What the engine needs of a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from polyport.batch import Batch
from polyport.errors import OptionError
from polyport.kv_cache import KVCache
from polyport.layers.chain import Chain
from polyport.ops import RecurrentOp, Step
from polyport.registry.rules import Rule
from polyport.state import State
from polyport.weights import Weight

if TYPE_CHECKING:
    from polyport.checkpoint.files import ModelFiles
    from polyport.vision.reader import ImageReader
    from polyport.vision.tower import Tower


class DraftHeads(nn.Module):
    """Small layers that guess the token after next, from a hidden state and the next token."""

    count: int
    width: int
    dtype: torch.dtype
    head: Chain
    """Its hidden states to float32 logits."""

    def forward(self, batch: Batch, hidden: Tensor, turn: int) -> Tensor:
        """`hidden` is the model's output in turn 0, and after that the previous turn's. Heads take turns."""
        raise NotImplementedError


class Model(nn.Module):
    """Building one allocates nothing. Its entry point is named after the config's `model_type`."""

    api_version: ClassVar[int]
    architectures: ClassVar[tuple[str, ...]]
    config_type: ClassVar[str | None] = None
    """The `model_type` whose transformers class reads its config, if transformers does not know its own."""
    renames: ClassVar[Mapping[str, str]] = {}
    """Prefixes of the checkpoint's tensor names, each with the prefix by which the model knows them."""
    wishes: ClassVar[tuple[Rule, ...]] = ()
    """Backends that it prefers to the platform's defaults."""
    tied_tensors: ClassVar[tuple[str, str]] = ("model.embed_tokens.weight", "lm_head.weight")
    ignored_tensors: tuple[str, ...] = ()
    """Patterns of checkpoint tensors that do not affect the result. Any other unused tensor is an error."""

    vocabulary: int
    max_context: int
    head: Chain
    """Hidden states to float32 logits."""
    position_axes: int = 1

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.embed: Chain | None = None
        self.layers: Any = None
        """The chains that take every row, in order. With `embed`, they let a model be cut into stages or by rows."""
        self.tower: Tower | None = None
        self.draft_heads: DraftHeads | None = None

    def forward(self, batch: Batch) -> Tensor:
        """The hidden states of the rows that need logits."""
        raise NotImplementedError

    @property
    def token_tables(self) -> tuple[str, str]:
        """The modules of the embedding and the head."""
        return self.tied_tensors[0].removesuffix(".weight"), self.tied_tensors[1].removesuffix(".weight")

    def add_draft_heads(self) -> None:
        """Set `draft_heads`. It is called only for those who ask for MTP."""
        raise OptionError('this model has no MTP head: use the speculative method "ngram"')

    def image_reader(self, files: ModelFiles, tokenizer: Any) -> ImageReader | None:
        """What turns a prompt's images into pictures for the tower, or None for a model of text alone."""
        return None

    def chains(self) -> list[Chain]:
        """The head comes first: it reads all of a tied embedding at every step, so it should choose the layout."""
        own = dict.fromkeys([self.head, *(each for each in self.modules() if isinstance(each, Chain))])
        return [*own, *(leg.chain for chain in own for leg in chain.legs)]

    def steps(self) -> Iterator[Step]:
        return (step for chain in self.chains() for step in chain.steps)

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for step in self.steps() for weight in step.weights.values()))

    def caches(self) -> list[KVCache]:
        """Those that own their memory."""
        caches = dict.fromkeys(step.cache for step in self.steps() if step.cache)
        parts = {layer for cache in caches for layer in cache.layers}
        return [cache for cache in caches if cache not in parts]

    def states(self) -> dict[State, RecurrentOp]:
        return {step.state: step.op for step in self.steps() if step.state}
