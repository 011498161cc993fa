"""Logits for steps in which an adapter changes the head."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polyport.batch import Batch
from polyport.layers.chain import Chain
from polyport.lora.sites import Sites
from polyport.lora.slots import AdapterSlots
from polyport.platform import Platform


class AdaptedHead:
    """Its logits have room for every adapter's added tokens, at -inf for all other requests."""

    def __init__(self, sites: Sites, slots: AdapterSlots, sample: Chain, platform: Platform) -> None:
        self._sites, self._patches, self._sample, self._platform = sites, slots.heads, sample, platform

    @property
    def width(self) -> int:
        return self._sample.ops[0].vocabulary  # type: ignore[attr-defined]

    def logits(self, batch: Batch, hidden: Tensor, slots: Sequence[int]) -> Tensor:
        """`slots` are those of the leading rows."""
        sites, width = self._sites, self.width
        base, normed = sites.model.head(batch, hidden), sites.before_head(batch, hidden)
        with self._platform.between_kernels():
            logits = functional.pad(base, (0, width - base.shape[1]), value=-torch.inf)
            for slot in set(slots) - {-1}:
                if patch := self._patches[slot]:
                    rows = self._platform.upload(np.flatnonzero(np.array(slots) == slot))
                    logits[rows] = patch.score(normed[rows], logits[rows], sites.head.op.scale)
        return logits

    def sample(self, batch: Batch, logits: Tensor, settings: Tensor, keys: Tensor, slots: Sequence[int]) -> Tensor:
        """Even NaN gives each request a token of its own vocabulary."""
        patches = [self._patches[slot] if slot >= 0 else None for slot in slots] + [None] * (len(logits) - len(slots))
        sizes = np.array([patch.size if patch else self._sites.model.vocabulary for patch in patches])
        return self._sample(batch, logits, settings, keys).minimum(self._platform.upload(sizes - 1))
