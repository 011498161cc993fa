"""From a model's name to a warm engine: read, bind, load, allocate, record."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from polyport.batch import RowKind
from polyport.checkpoint.architecture import choose_dtype, read_config
from polyport.checkpoint.files import ModelFiles, reporting
from polyport.checkpoint.filling import fill_weights, leave_unloaded
from polyport.checkpoint.formats import read_format
from polyport.checkpoint.precision import fit_blocks, lower_caches, lower_weights
from polyport.checkpoint.tensors import RandomTensors, StoredTensors, TensorSource
from polyport.engine.capacity import Capacity, check_room, fit_capacity
from polyport.engine.drafts import Drafter, Lookup
from polyport.engine.engine import Engine
from polyport.engine.runner import Runner
from polyport.engine.scrubbing import Scrubber
from polyport.errors import OutOfMemoryError
from polyport.layers.chain import Chain
from polyport.layers.model import Model
from polyport.lora.runtime import Lora
from polyport.lora.store import AdapterStore
from polyport.ops import Sample, Step, TokenMask
from polyport.options import EngineOptions
from polyport.platform import Platform
from polyport.registry.binding import Binding, bind
from polyport.weights import Weight

_T = TypeVar("_T")


class Alone:
    """An engine on one device. One rank of several overrides all of this."""

    samples = True

    def split(self, model: Model) -> None:
        """Leave only this device's part."""

    def after_sampling(self) -> tuple[Step, ...]:
        return ()

    def adapter_store(self, *arguments: Any) -> AdapterStore:
        return AdapterStore(*arguments)

    def common(self, items: list[_T]) -> list[_T]:
        """Those that every rank has."""
        return items


ALONE = Alone()


@dataclass
class BoundModel:
    """A model with its kernels chosen and no weights yet."""

    config: Any
    model: Model
    sample: Chain
    mask: Chain
    binding: Binding
    source: TensorSource
    wholes: list[Weight]
    """The weights from before the model was split."""
    lora: Lora | None


def build_model(kind: type[Model], config: Any, dtype: torch.dtype, files: ModelFiles, options: EngineOptions) -> Model:
    with reporting(f"config.json of {files.name} is not valid"):
        model = kind(config, dtype)
    if options.uses_draft_heads:
        model.add_draft_heads()
    return model


def bind_model(
    files: ModelFiles, platform: Platform, options: EngineOptions, to_load: bool, ranks: Alone = ALONE
) -> BoundModel:
    """Unless it is `to_load`, only the config is read."""
    kind, config = read_config(files)
    dtype, form = choose_dtype(options.dtype, config, platform), read_format(files)

    def build(stored: StoredTensors | None = None) -> tuple[Model, list[Weight], Lora | None]:
        model = build_model(kind, config, dtype, files, options)
        wholes, lora = model.weights(), Lora(model, options) if options.enable_lora else None
        lower_weights(model, options, form, stored)
        ranks.split(model)
        lower_caches(model, options, platform)
        if form.schemes:
            fit_blocks(model)
        if lora:
            lora.attach(ranks.after_sampling())
        return model, wholes, lora

    model, wholes, lora = build()
    source: TensorSource = RandomTensors(options.seed or 0)
    if to_load:
        check_room(model, platform, options, lora.slot_bytes if lora else 0)
    if to_load and options.load_format != "dummy":
        source = stored = StoredTensors(files.weight_files(), model.renames, form)
        if config.tie_word_embeddings and not stored.tie(*kind.tied_tensors):
            config.tie_word_embeddings = False
            model, wholes, lora = build()
        stored.check(wholes, model.ignored_tensors)
        if form.schemes:
            model, wholes, lora = build(stored)
        stored.give_scales(model.caches(), wholes)
    sample = Chain(Step(Sample(dtype=torch.float32, vocabulary=model.vocabulary)), *ranks.after_sampling())
    mask = Chain(Step(TokenMask(dtype=torch.float32, vocabulary=model.vocabulary)))
    with torch.inference_mode(), platform.active():
        kinds = RowKind.ANY if options.speculation else ~RowKind.VERIFY
        chains = [*model.chains(), sample, mask, *(lora.chains if lora else ())]
        binding = bind(chains, platform, options.backend, model.wishes, kinds=kinds)
    return BoundModel(config, model, sample, mask, binding, source, wholes, lora)


def load_model(bound: BoundModel, platform: Platform, options: EngineOptions, ranks: Alone = ALONE) -> Capacity:
    """Returns what the memory that is left can hold."""
    with _starting(platform):
        fill_weights(bound.model, bound.source, platform)
        leave_unloaded(set(bound.wholes) - set(bound.model.weights()), bound.source, platform.device)
        if lora := bound.lora:
            lora.start(platform, ranks.adapter_store)
        reserved = lora.slots.patch_budget if lora else 0
        return fit_capacity(bound.model, platform, options, bound.binding.cache_format.page_size, reserved)


def warm_up(
    bound: BoundModel, platform: Platform, options: EngineOptions, capacity: Capacity, ranks: Alone = ALONE
) -> tuple[Runner, Drafter | None]:
    model, replay = bound.model, not options.enforce_eager
    with _starting(platform):
        for cache in model.caches():
            cache.allocate(capacity.pages, bound.binding.cache_format, platform.device, bound.binding.needs_clean_pages)
        for state, op in model.states().items():
            state.allocate(capacity.states, op.state_shape, op.stored_dtype, platform.device)
        if model.tower:
            model.tower.start(platform, replay)
        scrubber = Scrubber(model.caches(), platform, capacity.page_size, bound.binding.kinds_needing_clean_pages)
        runner = Runner(
            model, bound.sample, bound.mask, bound.lora, platform, capacity, replay, ranks.samples, scrubber
        )
        runner.replays.shapes = ranks.common(runner.replays.shapes)  # padding must be the same on all
        if platform.records_at_start:
            runner.record_all()
    return runner, runner.head_drafter or (Lookup(options.speculation) if options.speculation else None)


def start_engine(bound: BoundModel, platform: Platform, options: EngineOptions) -> Engine:
    capacity = load_model(bound, platform, options)
    runner, drafter = warm_up(bound, platform, options, capacity)
    return Engine(runner, drafter, platform, capacity, options.enable_prefix_caching)


@contextmanager
def _starting(platform: Platform) -> Iterator[None]:
    try:
        with torch.inference_mode(), platform.active():
            yield
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"too little memory to start: {error}") from error
