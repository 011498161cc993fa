"""Everything that `enable_lora` adds to an engine."""

from collections.abc import Callable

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
    """Made from the whole model, attached before binding, and started once the weights are loaded."""

    def __init__(self, model: Model, options: EngineOptions) -> None:
        self._options, self._sites = options, Sites(model, options.max_lora_rank)

    def attach(self, after_sampling: tuple[Step, ...]) -> None:
        options, model = self._options, self._sites.model
        widest = Sample(dtype=torch.float32, vocabulary=model.vocabulary + options.lora_extra_vocab_size)
        self._sample = Chain(Step(widest), *after_sampling)
        self.chains = [*self._sites.attach(), self._sample]
        self.slot_bytes = options.max_loras * self._sites.slot_size * model.dtype.itemsize

    def start(self, platform: Platform, new_store: Callable[..., AdapterStore]) -> None:
        options, sites = self._options, self._sites
        self.store = new_store(sites, platform, options.max_cpu_loras or 4 * options.max_loras)
        self.slots = AdapterSlots(sites, self.store, platform, options.max_loras)
        self.head = AdaptedHead(sites, self.slots, self._sample, platform)
