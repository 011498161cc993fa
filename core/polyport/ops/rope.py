"""Rotary position embedding, and the ways of stretching it to longer contexts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.errors import OptionError
from polyport.ops.base import Op, Step, Tensors
from polyport.ops.stack import HeadsOp


@dataclass(frozen=True, kw_only=True)
class LinearScaling:
    """Slows every frequency by `factor`. Subclasses leave the fast ones alone."""

    factor: float
    amplitude: float = 1.0
    """Multiplies cos and sin."""

    def stretch(self, frequencies: Tensor, theta: float) -> Tensor:
        return frequencies / self.factor


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling(LinearScaling):
    original_context: int
    low_freq_factor: float
    high_freq_factor: float

    def stretch(self, frequencies: Tensor, theta: float) -> Tensor:
        turns = self.original_context / (2 * math.pi / frequencies)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


@dataclass(frozen=True, kw_only=True)
class YarnScaling(LinearScaling):
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    def stretch(self, frequencies: Tensor, theta: float) -> Tensor:
        pairs = len(frequencies)
        # The pairs that turn beta_fast and beta_slow times over the original context.
        low, high = (
            pairs * math.log(self.original_context / (2 * math.pi * turns)) / math.log(theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        slowed = ((torch.arange(pairs) - low) / (high - low or 1e-3)).clamp(0, 1)
        return slowed * frequencies / self.factor + (1 - slowed) * frequencies


@dataclass(frozen=True, kw_only=True)
class Rope(HeadsOp):
    """q, k, v -> the same, with q and k rotated by `batch.positions`. A kernel may overwrite q and k.

    Pair j turns by the float32 product position[axes()[j]] * frequencies()[j].
    """

    name = "rope"
    in_place = True
    reference_waits = True

    theta: float
    max_positions: int
    """Every position is below this, for kernels that keep a table."""
    rotary_dim: int | None = None
    """Rotate only this many leading channels."""
    interleaved: bool = False
    """Pair channels (2j, 2j + 1), not (j, j + pairs)."""
    scaling: LinearScaling | None = None
    sections: tuple[int, int, int] | None = None
    """For three-axis positions: how many pairs follow time, height and width."""
    interleaved_sections: bool = False
    """The axes take turns, pair by pair, instead of one block each."""
    restarts: bool = False
    """Each section has the frequencies of a whole rope of its own size, as in vision towers."""
    only: Literal["q", "k"] | None = None
    """Rotate just this one. The other may be a view of the same memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        channels = self.head_dim if self.rotary_dim is None else self.rotary_dim
        if channels % 2 or not 0 < channels <= self.head_dim:
            raise OptionError(f"cannot rotate {channels} of a head's {self.head_dim} channels")
        if self.sections and sum(self.sections) != self.pairs:
            raise OptionError(f"the sections {self.sections} do not add up to the rope's {self.pairs} pairs")

    @property
    def pairs(self) -> int:
        return (self.rotary_dim or self.head_dim) // 2

    @property
    def amplitude(self) -> float:
        return self.scaling.amplitude if self.scaling else 1.0

    def frequencies(self) -> Tensor:
        sizes = self.sections if self.sections and self.restarts else (self.pairs,)
        plain = 1.0 / self.theta ** torch.cat([torch.arange(size, dtype=torch.float32) / size for size in sizes])
        return self.scaling.stretch(plain, self.theta) if self.scaling else plain

    def axes(self) -> Tensor:
        pair = torch.arange(self.pairs)
        if self.sections is None:
            return torch.zeros_like(pair)
        sections = torch.tensor(self.sections)
        if self.interleaved_sections:
            return torch.where(pair < 3 * sections[pair % 3], pair % 3, 0)
        return torch.repeat_interleave(sections)

    def table(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """float32 cos and sin, each [max_positions, pairs]."""
        angles = torch.arange(self.max_positions, device=device).float()[:, None] * self.frequencies().to(device)
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        q, k, v = tensors
        positions = torch.atleast_2d(batch.positions)[self.axes().to(q.device)]
        angles = (positions.T.float() * self.frequencies().to(q.device))[:, None, :]
        cos, sin = angles.cos() * self.amplitude, angles.sin() * self.amplitude
        end = 2 * self.pairs
        halves = slice(0, self.pairs), slice(self.pairs, end)
        first, second = (slice(0, end, 2), slice(1, end, 2)) if self.interleaved else halves

        def rotate(x: Tensor) -> Tensor:
            a, b, y = x[..., first].float(), x[..., second].float(), x.clone()
            y[..., first], y[..., second] = a * cos - b * sin, b * cos + a * sin
            return y

        return q if self.only == "k" else rotate(q), k if self.only == "q" else rotate(k), v

    @classmethod
    def cases(cls, dtype: torch.dtype) -> Iterator[Op]:
        plain = cls(dtype=dtype, heads=4, kv_heads=2, head_dim=64, theta=1e4, max_positions=131072)
        yield plain
        yield replace(plain, heads=3, kv_heads=1, head_dim=72, interleaved=True)
        yield replace(plain, head_dim=16, rotary_dim=4)
        yield replace(plain, head_dim=80, rotary_dim=20, interleaved=True, scaling=LinearScaling(factor=4))
        yield replace(plain, sections=(8, 12, 12))
        yield replace(plain, head_dim=256, rotary_dim=64, sections=(11, 11, 10), interleaved_sections=True)
        yield replace(plain, head_dim=72, sections=(0, 18, 18), restarts=True)
        yield replace(plain, only="q")
        yield replace(plain, only="k")
        yield replace(plain, scaling=YarnScaling(factor=4, amplitude=1.14, original_context=4096))
        llama3 = Llama3Scaling(factor=8, original_context=8192, low_freq_factor=1, high_freq_factor=4)
        yield replace(plain, head_dim=128, theta=5e5, scaling=llama3)
