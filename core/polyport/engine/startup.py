"""From a model's name to a warm engine: read, bind, load, allocate, record."""

from dataclasses import dataclass
from typing import Any

import torch

from polyport.batch import RowKind
from polyport.checkpoint.architecture import choose_dtype, read_config
from polyport.checkpoint.files import ModelFiles, reporting
from polyport.checkpoint.tensors import StoredTensors, fill_weights
from polyport.engine.capacity import check_room, fit_capacity
from polyport.engine.drafts import Lookup
from polyport.engine.engine import Engine
from polyport.engine.runner import Runner
from polyport.errors import OutOfMemoryError
from polyport.layers.chain import Chain
from polyport.layers.model import Model
from polyport.lora.runtime import Lora
from polyport.ops import Sample, Step, TokenMask
from polyport.options import EngineOptions
from polyport.platform import Platform
from polyport.registry.binding import Binding, bind


@dataclass
class BoundModel:
    """A model with its kernels chosen and no weights yet."""

    config: Any
    model: Model
    sample: Chain
    mask: Chain
    binding: Binding
    stored: StoredTensors | None
    lora: Lora | None


def bind_model(files: ModelFiles, platform: Platform, options: EngineOptions, to_load: bool) -> BoundModel:
    """Unless it is `to_load`, only the config is read."""
    kind, config = read_config(files)
    dtype = choose_dtype(options.dtype, config, platform)

    def build() -> tuple[Model, Lora | None]:
        with reporting(f"config.json of {files.name} is not valid"):
            model = kind(config, dtype)
        if options.speculation and options.speculation.method == "mtp":
            model.add_draft_heads()
        return model, Lora(model, options) if options.enable_lora else None

    (model, lora), stored = build(), None
    if to_load:
        check_room(model, platform, options, lora.slot_bytes if lora else 0)
    if to_load and options.load_format != "dummy":
        stored = StoredTensors(files.weight_files(), model.renames)
        if config.tie_word_embeddings and not stored.tie(*kind.tied_tensors):
            config.tie_word_embeddings = False
            model, lora = build()
        stored.check(model)
    sample = Chain(Step(Sample(dtype=torch.float32, vocabulary=model.vocabulary)))
    mask = Chain(Step(TokenMask(dtype=torch.float32, vocabulary=model.vocabulary)))
    with torch.inference_mode(), platform.active():
        kinds = RowKind.ANY if options.speculation else ~RowKind.VERIFY
        chains = [*model.chains(), sample, mask, *(lora.chains if lora else ())]
        binding = bind(chains, platform, options.backend, model.wishes, kinds=kinds)
    return BoundModel(config, model, sample, mask, binding, stored, lora)


@torch.inference_mode()
def start_engine(bound: BoundModel, platform: Platform, options: EngineOptions) -> Engine:
    model, form = bound.model, bound.binding.cache_format
    try:
        with platform.active():
            fill_weights(model, bound.stored, platform.device, options.seed or 0)
            if lora := bound.lora:
                lora.start(platform)
            capacity = fit_capacity(model, platform, options, form.page_size, lora.slots.patch_budget if lora else 0)
            for cache in model.caches():
                cache.allocate(capacity.pages, form, platform.device, bound.binding.needs_clean_pages)
            for state, op in model.states().items():
                state.allocate(capacity.states, op.state_shape, op.stored_dtype, platform.device)
            if model.tower:
                model.tower.start(platform, replay=not options.enforce_eager)
            runner = Runner(model, bound.sample, bound.mask, lora, platform, capacity, replay=not options.enforce_eager)
            if platform.records_at_start:
                runner.record_all()
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"too little memory to start: {error}") from error
    drafter = runner.head_drafter or (Lookup(options.speculation) if options.speculation else None)
    return Engine(runner, drafter, platform, capacity, options.enable_prefix_caching)
