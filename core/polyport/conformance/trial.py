"""One kernel, one batch, and the same inputs through the reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from polyport.adapters import ALIGNMENT, Bank, Entry
from polyport.batch import Batch
from polyport.conformance.batches import ADAPTER_SLOTS, Extent, example_batch
from polyport.conformance.guards import Guards
from polyport.kv_cache import CacheFormat, CustomLayout, KVCache
from polyport.ops import CacheOp, GatedActivation, Linear, LowRank, Op, PagedAttention, RecurrentOp, Rope, Step
from polyport.platform import Platform
from polyport.registry.kernel import Candidate, line_up, stack_effect
from polyport.state import State
from polyport.weights import PLAIN


@dataclass
class Scene:
    """Seeded steps, a batch and inputs for a candidate's run. Two scenes of one run hold equal values."""

    steps: list[Step]
    batch: Batch
    inputs: list[Tensor]
    cache: KVCache | None


def make_scene(candidate: Candidate, platform: Platform, extents: Sequence[Extent], packed: bool = True) -> Scene:
    run, device = candidate.run, platform.device
    generator = torch.Generator(device).manual_seed(0)
    cached = next((op for op in run if isinstance(op, CacheOp)), None)
    form = CacheFormat(cached.layout, cached.page_size) if cached else CacheFormat()
    rope = next((op for op in run if isinstance(op, Rope)), None)
    axes = 3 if rope and rope.sections else 1
    # A kernel that fuses rope with attention may take one-axis positions from the lengths.
    shift = rope.max_positions if rope and (axes > 1 or not any(op.per_sequence for op in run)) else 0
    batch, pages = example_batch(extents, form.page_size, device, axes, shift)
    steps = []
    for op in run:
        step = Step(op, op.declare_weights())
        for weight in step.weights.values():
            if packed and len(weight.shape) > 1:
                weight.layout = candidate.kernel.matrix_layout(op, platform) or PLAIN
            weight.fill_randomly(generator)
        if isinstance(op, RecurrentOp):
            step.state = _example_state(op, batch, generator)
        if isinstance(op, LowRank):
            step.bank = _example_bank(op, generator)
        steps.append(step)
    inputs: list[Tensor] = []
    for op, borrowed in zip(run, stack_effect(run), strict=True):
        if borrowed:
            inputs[:0] = op.example_inputs(batch, generator)[:borrowed]
    if cached is None:
        return Scene(steps, batch, inputs, None)
    count = getattr(cached, "layers", 1)
    cache = KVCache(cached.kv_heads // count, cached.head_dim, cached.dtype, stored_dtype=cached.cache_dtype)
    layers = [replace(cache, host_scales=(0.6 + 0.1 * index, 1.7 - 0.2 * index)) for index in range(count)]
    cache = replace(cache, layers=tuple(layers)) if count > 1 else layers[0]
    cache.allocate(pages, form, device)
    _fill_history(cache, batch, generator, 99.0 if candidate.kernel.needs_clean_pages else torch.nan)
    for step in steps:
        step.cache = cache
    if isinstance(cached, PagedAttention):  # no op of the run writes this step's keys and values
        real = batch.slots >= 0
        k, v = inputs[-2:] if run[0] is cached else cached.example_inputs(batch, generator)[1:]
        if cached.cache_dtype:  # so that it does not matter where a kernel takes them from
            for x, scale in zip((k, v), cache.host_scales, strict=True):
                x.copy_((x.float() / scale).to(cached.cache_dtype).float() * scale)
        cache.write(batch.slots[real], k[real], v[real])
    return Scene(steps, batch, inputs, cache)


def _example_state(op: RecurrentOp, batch: Batch, generator: torch.Generator) -> State:
    """NaN wherever no sequence starts."""
    state, sources = State(), sorted(set(batch.states.host_sources.tolist()) - {-1})
    state.allocate(max(batch.states.host_targets.max(), 1) + 2, op.state_shape, op.stored_dtype, generator.device)
    values = torch.randn(len(sources), *op.state_shape, generator=generator, device=generator.device)
    state.data.fill_(torch.nan)[sources] = values.to(op.stored_dtype)
    return state


def _example_bank(op: LowRank, generator: torch.Generator) -> Bank:
    """Ranks from 0 to the most, some with a gain and a shift, and NaN between the matrices."""
    table, pieces = np.zeros((ADAPTER_SLOTS, len(op.parts) + 1, len(Entry._fields)), np.int64), list[Tensor]()

    def add(count: int, spread: float) -> int:
        start, values = sum(map(len, pieces)), torch.randn(count, generator=generator, device=generator.device)
        pieces.extend([values * spread, values.new_full((ALIGNMENT + -count % ALIGNMENT,), torch.nan)])
        return start

    for slot, (part, width) in product(range(ADAPTER_SLOTS), enumerate(op.parts)):
        rank, affine = min((1, 0, 8, op.max_rank, 21)[(slot + part) % 5], op.max_rank), (slot + part // 2) % 2
        shrink = add(rank * op.in_features, op.in_features**-0.5)
        table[slot, part] = Entry(shrink, add((rank + 2 * affine) * width, (rank + 2) ** -0.5), rank, affine)
    return Bank(torch.cat(pieces).to(op.dtype), torch.tensor(table, device=generator.device)[:, :-1], table[:, :-1])


def _fill_history(cache: KVCache, batch: Batch, generator: torch.Generator, litter: float) -> None:
    """Random values for the tokens of earlier steps, and litter everywhere else."""
    page_size, device = cache.keys.shape[1], generator.device
    earlier = batch.context_lens - batch.query_starts.diff()
    at = torch.arange(batch.page_table.shape[1] * page_size, device=device)
    sequence, token = (at < earlier[:, None]).nonzero().T
    slots = (batch.page_table[sequence, token // page_size] * page_size + token % page_size).unique()
    for pool in (cache.keys, cache.values):
        values = torch.randn(len(slots), *pool.shape[2:], generator=generator, device=device)
        pool.fill_(litter)[slots // page_size, slots % page_size] = values.to(pool.dtype)


def run_references(run: Sequence[Op], scene: Scene) -> list[Tensor]:
    stack = list(scene.inputs)
    for op, step in zip(run, scene.steps, strict=True):
        stack[-op.inputs :] = op.reference(scene.batch, step, *stack[-op.inputs :])
    return stack


def trial(candidate: Candidate, platform: Platform, extents: Sequence[Extent]) -> str | None:
    """How the kernel's outputs, cache or state differ from the reference's, or None if they agree."""
    ours, theirs = make_scene(candidate, platform, extents), make_scene(candidate, platform, extents, packed=False)
    guards = Guards()
    ours.inputs = list(map(guards.enclose, ours.inputs))
    if ours.cache and not any(isinstance(getattr(op, "layout", None), CustomLayout) for op in candidate.run):
        ours.cache.keys, ours.cache.values = guards.enclose(ours.cache.keys), guards.enclose(ours.cache.values)
        ours.cache.share_out()
    states = [(own, other.state) for own, other in zip(ours.steps, theirs.steps, strict=True) if own.state]
    for step, _ in states:
        step.state.data = guards.enclose(step.state.data)
    kernel = candidate.kernel(candidate.ops, platform)
    platform.fence().synchronize()  # kernels may read weights and old pages ahead of their turn
    actual = kernel.run(kernel.plan(ours.batch), line_up(candidate.ops, ours.steps), *ours.inputs)
    expected = run_references(candidate.run, theirs)
    if [(x.shape, x.dtype) for x in actual] != [(x.shape, x.dtype) for x in expected]:
        return "its outputs have the wrong shapes or types"
    if not guards.intact():
        return "it wrote outside its tensors"
    if not any(op.in_place for op in candidate.run) and not all(map(torch.equal, ours.inputs, theirs.inputs)):
        return "it overwrote an input"
    real = theirs.batch.slots >= 0
    pairs = {f"output {i}": (x[real], y[real]) for i, (x, y) in enumerate(zip(actual, expected, strict=True))}
    if ours.cache and theirs.cache:
        pairs["the key cache"] = ours.cache.keys.flatten(0, 1), theirs.cache.keys.flatten(0, 1)
        pairs["the value cache"] = ours.cache.values.flatten(0, 1), theirs.cache.values.flatten(0, 1)
    pairs |= {f"the state of {step.op.name}": (step.state.data, other.data) for step, other in states}
    tolerance = _tolerance(candidate.run)
    for name, (x, y) in pairs.items():
        error = worst_row_error(x, y)
        if not error <= tolerance:
            return f"{name} is off by {error:.2g} of its size, where {tolerance:.2g} is allowed"
    return None


def _tolerance(run: Sequence[Op]) -> float:
    """The reference rounds after each op and a fused kernel does not, so independent errors add up."""
    errors = [op.tolerance for op in run if not op.free]
    if any(isinstance(op, GatedActivation) for op in run):  # rounded inputs reach both of its factors
        errors += [op.quantization.tolerance for op in run if isinstance(op, Linear) and op.quantization]
    return math.hypot(*errors)


def worst_row_error(actual: Tensor, expected: Tensor) -> float:
    """NaN counts as right only where the reference has it too: in memory that nothing wrote. So does infinity."""
    actual, expected = actual.float(), expected.float()
    unwritten = (actual.isnan() & expected.isnan()) | (actual.isinf() & (actual == expected))
    actual, expected = (x.masked_fill(unwritten, 0).reshape(len(x), -1) for x in (actual, expected))
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).max().item()
