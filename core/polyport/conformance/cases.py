"""The cases that every backend faces: each op's own, and the runs that real blocks are made of."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch

from polyport.batch import SHARING_STEP, RowKind
from polyport.conformance.batches import SHARING, Extent, example_extents
from polyport.kv_cache import cache_formats
from polyport.ops import (
    OPS,
    Add,
    CacheOp,
    CacheWrite,
    CausalConv,
    DeltaRule,
    Experts,
    Gate,
    GatedActivation,
    HeadNorm,
    Keep,
    Linear,
    LowRank,
    Norm,
    Op,
    PagedAttention,
    PlainActivation,
    Rope,
    Split,
    SplitHeads,
)
from polyport.ops.cache import in_format
from polyport.ops.recurrent import in_state_format
from polyport.ops.rope import YarnScaling
from polyport.platform import Platform
from polyport.quantization import FP8, SCHEMES
from polyport.registry.kernel import Candidate, Kernel, candidates
from polyport.state import STATE_FORMATS


class Case(NamedTuple):
    candidate: Candidate
    extents: list[Extent]


def accepted_cases(
    backend: str, kernels: Sequence[type[Kernel]], platform: Platform, dtype: torch.dtype, more: Iterable[Op] = ()
) -> Iterator[Case]:
    """Every case to which one of the kernels has no objection, with its fewest rows and with many."""
    runs: list[tuple[Op, ...]] = [(op,) for kind in OPS if not kind.free for op in kind.cases(dtype)]
    runs += [(op,) for op in more]
    runs += [
        layer[start:]
        for layer in (*_layers(dtype), *_other_blocks(dtype), *_adapted_blocks(dtype))
        for start in range(len(layer))
    ]
    runs = [tuple(_in_own_fp8(op, platform) for op in run) for run in runs]
    for kernel in kernels:
        offered = dict.fromkeys(found for run in runs for found in candidates(backend, kernel, run))
        for candidate in dict.fromkeys(filter(None, (in_accepted_format(each, platform) for each in offered))):
            yield from (Case(candidate, extents) for extents in _batches(candidate))


def _in_own_fp8(op: Op, platform: Platform) -> Op:
    own = platform.fp8_cache_dtype
    return replace(op, cache_dtype=own) if isinstance(op, CacheOp) and op.cache_dtype and own else op


def in_accepted_format(candidate: Candidate, platform: Platform) -> Candidate | None:
    """In the case's own cache and state formats, or else in the first that the kernel takes."""
    cached = (in_format(candidate.ops, form) for form in cache_formats(candidate.kernel.custom_layouts))
    recurrent = (in_state_format(candidate.ops, form) for form in STATE_FORMATS)
    others = (replace(candidate, ops=ops) for ops in chain(cached, recurrent))
    return next((each for each in chain([candidate], others) if not each.objections(platform)), None)


def meets_sharing(candidate: Candidate) -> bool:
    sizes = (op.page_size for op in candidate.run if isinstance(op, PagedAttention))
    return candidate.kernel.reads_shared_once and max(sizes, default=0) <= SHARING_STEP


def _batches(candidate: Candidate) -> Iterator[list[Extent]]:
    kernel = candidate.kernel
    if RowKind.DECODE | RowKind.VERIFY in kernel.kinds and any(op.per_sequence for op in candidate.run):
        yield example_extents(RowKind.VERIFY, kernel.rows, padded_prompts=bool(kernel.recorded_by))
    if meets_sharing(candidate):
        yield SHARING
    yield example_extents(kernel.kinds, kernel.rows[:1])
    if len(kernel.rows) > 1:
        yield example_extents(kernel.kinds, kernel.rows, padded_prompts=bool(kernel.recorded_by))


def _layers(dtype: torch.dtype) -> Iterator[tuple[Op, ...]]:
    """A plain layer, the same in 8 bits, then odd sizes with every option, in both rope styles."""
    heads: dict[str, Any] = {"dtype": dtype, "heads": 4, "kv_heads": 2, "head_dim": 64}
    attention = PagedAttention(**heads, scale=0.125, layout="HND")
    yield _layer(
        128,
        Rope(**heads, theta=1e4, max_positions=131072),
        attention,
        GatedActivation(dtype=dtype, width=192),
        plain=True,
    )
    rope, activation = Rope(**heads, theta=1e4, max_positions=131072), GatedActivation(dtype=dtype, width=192)
    for scheme, cache_dtype in zip(SCHEMES.values(), (FP8, None), strict=True):
        layer = _layer(128, rope, replace(attention, cache_dtype=cache_dtype), activation, plain=True)
        yield tuple(replace(op, quantization=scheme) if isinstance(op, Linear) else op for op in layer)
    heads |= {"heads": 3, "kv_heads": 1, "head_dim": 72}
    rope = Rope(
        **heads,
        theta=1e4,
        max_positions=131072,
        rotary_dim=36,
        scaling=YarnScaling(factor=4, amplitude=1.2, original_context=512),
    )
    attention = PagedAttention(**heads, scale=0.2, window=(70, 0), softcap=3.0, sinks=True, page_size=32)
    activation = GatedActivation(dtype=dtype, width=75, activation="gelu_tanh")
    yield _layer(50, rope, attention, activation, plain=False)
    rope = replace(rope, interleaved=True, sections=(6, 6, 6), interleaved_sections=True)
    attention = replace(attention, window=None, alibi_slopes=(0.3, 0.1, 0.02), sqrt_alibi=True)
    yield _layer(50, rope, attention, activation, plain=False)


def _other_blocks(dtype: torch.dtype) -> Iterator[tuple[Op, ...]]:
    """Gated attention, a delta net, experts, SwiftKV's bulk write and late attention, and a vision tower's MLP."""

    def linear(in_features: int, out_features: int, bias: bool = False) -> Linear:
        return Linear(dtype=dtype, in_features=in_features, out_features=out_features, bias=bias)

    add = Add(dtype=dtype, width=96)
    heads: dict[str, Any] = {"dtype": dtype, "heads": 4, "kv_heads": 2, "head_dim": 256}
    rope = Rope(**heads, theta=1e7, max_positions=131072, rotary_dim=64)
    yield (
        *(Split(dtype=dtype, first=1024, rest=rope.packed_width), SplitHeads(**heads, strided=True)),
        *(HeadNorm(**heads, eps=1e-6, offset=1.0), replace(rope, sections=(11, 11, 10), interleaved_sections=True)),
        *(CacheWrite(**heads), PagedAttention(**heads, scale=0.0625), Gate(dtype=dtype, heads=4, head_dim=256)),
        *(linear(1024, 96), add),
    )
    rule = DeltaRule(dtype=dtype, key_heads=2, value_heads=4, key_dim=128, value_dim=128)
    gate = Gate(dtype=dtype, heads=4, head_dim=128, activation="silu", eps=1e-6)
    yield CausalConv(dtype=dtype, channels=rule.channels, taps=4), rule, gate, linear(512, 96), add
    yield Experts(dtype=dtype, width=96, inner=32, experts=12, top_k=3, shared=True), add
    heads |= {"head_dim": 64}
    rope = Rope(**heads, theta=1e4, max_positions=131072)
    yield SplitHeads(**heads, only="q"), replace(rope, only="q"), PagedAttention(**heads, scale=0.125)
    heads |= {"heads": 6, "kv_heads": 6}
    yield SplitHeads(**heads, only="kv"), replace(rope, **heads, only="k"), CacheWrite(**heads, layers=3)
    norm = Norm(dtype=dtype, width=96, eps=1e-6, subtract_mean=True, bias=True)
    yield norm, linear(96, 200, bias=True), PlainActivation(dtype=dtype, width=200, activation="gelu_tanh")


def _adapted_blocks(dtype: torch.dtype) -> Iterator[tuple[Op, ...]]:
    """An MLP, then a biased projection of odd parts."""

    def adapted(in_features: int, *parts: int, bias: bool = False) -> tuple[Op, ...]:
        return (
            Keep(dtype=dtype, width=in_features),
            Linear(dtype=dtype, in_features=in_features, out_features=sum(parts), bias=bias),
            LowRank(dtype=dtype, in_features=in_features, parts=parts, max_rank=24),
        )

    norm, activation = Norm(dtype=dtype, width=96, eps=0.3, offset=1.0), GatedActivation(dtype=dtype, width=160)
    yield norm, *adapted(96, 160, 160), activation, *adapted(160, 96), Add(dtype=dtype, width=96)
    yield adapted(50, 37, 3, 22, bias=True)


def _layer(
    width: int, rope: Rope, attention: PagedAttention, activation: GatedActivation, plain: bool
) -> tuple[Op, ...]:
    dtype = rope.dtype
    heads: dict[str, Any] = {name: getattr(rope, name) for name in ("dtype", "heads", "kv_heads", "head_dim")}
    pages = {name: getattr(attention, name) for name in ("layout", "page_size", "cache_dtype")}
    norm = Norm(dtype=dtype, width=width, eps=1e-5 if plain else 0.3, offset=0.0 if plain else 1.0)
    keep, add = Keep(dtype=dtype, width=width), Add(dtype=dtype, width=width)

    def linear(in_features: int, out_features: int) -> Linear:
        return Linear(dtype=dtype, in_features=in_features, out_features=out_features, bias=not plain)

    return (
        *(keep, norm, linear(width, rope.packed_width), SplitHeads(**heads)),
        *(() if plain else (HeadNorm(**heads, eps=0.1, offset=1.0),)),
        *(rope, CacheWrite(**heads, **pages), attention),
        *(linear(rope.heads * rope.head_dim, width), add),
        *(keep, norm, linear(width, 2 * activation.width), activation, linear(activation.width, width), add),
        *(norm, replace(linear(width, 301), bias=False, scale=1.0 if plain else 0.5, float32_output=True)),
    )
