"""Which of a model's weights and caches are kept in 8 bits. The specs are changed before they are bound."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from polyport.checkpoint.formats import Format
from polyport.checkpoint.tensors import StoredTensors
from polyport.errors import OptionError
from polyport.layers.model import Model
from polyport.ops import CacheOp, Embedding, Linear, MatrixOp, Step
from polyport.options import EngineOptions
from polyport.platform import Platform
from polyport.quantization import FP8, SCHEMES, Quantization
from polyport.weights import Weight

_LEAST_BLOCK = 16
"""With fewer columns to a scale, 8 bits would save little."""


def lower_weights(model: Model, options: EngineOptions, form: Format, stored: StoredTensors | None) -> None:
    """Of the whole model. An FP8 checkpoint's tensors decide, and without them its config does."""
    if form.schemes and options.quantization not in (None, "fp8"):
        raise OptionError(f"quantization is {options.quantization!r}, but the checkpoint is already in FP8")
    head = {weight for step in model.head.steps for weight in step.weights.values()}
    tables = {step.weights["weight"] for step in model.steps() if isinstance(step.op, Embedding)}
    # In FP8, SmolLM2-135M's head would add over 2% to the perplexity: twice as much as all the rest.
    rounds_head = options.quantization != "fp8"
    for step, matrices in _matrix_steps(model):
        if form.schemes:
            parts = [
                stored.quantizations(each) if stored else _expected(each, each in tables, form, model)
                for each in matrices
            ]
            _keep_in(step, _common([part for own in parts for part in own]))
        elif options.quantization and (rounds_head if head.intersection(matrices) else _gains(step)):
            _keep_in(step, SCHEMES[options.quantization])


def fit_blocks(model: Model) -> None:
    """Where a weight has only some stored columns, its blocks shrink till each lies within a stored one.

    Shares are equal runs of columns, so their width decides, and every rank comes to the same block.
    """
    for step, matrices in _matrix_steps(model):
        if (quantization := step.op.quantization) and quantization.block:
            cut = (each for each in matrices if each.share.within((each.whole or each).take).columns is not None)
            block = math.gcd(quantization.block, *(each.shape[1] for each in cut))
            _keep_in(step, replace(quantization, block=block) if block >= _LEAST_BLOCK else None)


def lower_caches(model: Model, options: EngineOptions, platform: Platform) -> None:
    if options.kv_cache_dtype != "auto":
        if platform.fp8_cache_dtype is None:
            raise OptionError(f'this {platform.name} device has no FP8 type: leave kv_cache_dtype at "auto"')
        for step in (step for step in model.steps() if isinstance(step.op, CacheOp)):
            step.op = replace(step.op, cache_dtype=platform.fp8_cache_dtype)
            for cache in (step.cache, *step.cache.layers):
                cache.stored_dtype = platform.fp8_cache_dtype


def _matrix_steps(model: Model) -> Iterator[tuple[Step, list[Weight]]]:
    return ((step, _matrices(step)) for step in dict.fromkeys(model.steps()) if isinstance(step.op, MatrixOp))


def _matrices(step: Step) -> list[Weight]:
    return [weight for weight in step.weights.values() if len(weight.shape) > 1]


def _keep_in(step: Step, quantization: Quantization | None) -> None:
    step.op = replace(step.op, quantization=quantization)
    for weight in _matrices(step):
        weight.quantization = quantization


def _gains(step: Step) -> bool:
    """A step reads little of an embedding. Routers and vision towers are small, and sensitive."""
    op = step.op
    return not (isinstance(op, Embedding) or op.role == "vision" or (isinstance(op, Linear) and op.float32_output))


def _expected(weight: Weight, is_table: bool, form: Format, model: Model) -> list[Quantization | None]:
    """The first expert speaks for all."""
    found = []
    for name, shape in islice(weight.stored_shapes(weight.other_sources or weight.sources).items(), 4):
        module = name.removesuffix(".weight")
        names = [old + module.removeprefix(new) for old, new in model.renames.items() if module.startswith(new)]
        scheme = form.expected([module, *names], "Embedding" if is_table else "Linear") if len(shape) == 2 else None
        found.append(scheme and scheme.quantization)
    return found


def _common(parts: Sequence[Quantization | None]) -> Quantization | None:
    """What holds them all exactly. If any is in 16 bits, the rest are decoded to join it."""
    if len(own := [each for each in parts if each]) < len(parts):
        return None
    block = math.gcd(*(each.block or 0 for each in own))
    return Quantization(FP8, block or None, all(each.rounds_inputs for each in own))
