"""Everything that `enable_lora` adds to an engine."""

import torch

from polyport.layers.chain import Chain
from polyport.layers.model import Model
from polyport.lora.head import AdaptedHead
from polyport.lora.sites import Sites
from polyport.lora.slots import AdapterSlots
from polyport.lora.store import AdapterStore
from polyport.ops import Sample, Step
from polyport.options import EngineOptions
from polyport.platform import Platform


class Lora:
    """Made before binding, and started once the weights are loaded."""

    def __init__(self, model: Model, options: EngineOptions) -> None:
        self._options, self.sites = options, Sites(model, options.max_lora_rank)
        self._sample = Chain(
            Step(Sample(dtype=torch.float32, vocabulary=model.vocabulary + options.lora_extra_vocab_size))
        )
        self.chains = [*self.sites.chains, self._sample]
        self.slot_bytes = options.max_loras * self.sites.slot_size * model.dtype.itemsize

    def start(self, platform: Platform) -> None:
        options = self._options
        self.store = AdapterStore(self.sites, platform, options.max_cpu_loras or 4 * options.max_loras)
        self.slots = AdapterSlots(self.sites, self.store, platform, options.max_loras)
        self.head = AdaptedHead(self.sites, self.slots, self._sample, platform)
