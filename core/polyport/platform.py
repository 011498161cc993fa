"""A platform says where tensors live. It is the only object that knows the device."""

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from polyport.errors import OptionError
from polyport.kv_cache import CacheFormat
from polyport.options import DTYPE_NAMES, dtype_name
from polyport.recording import Recorder
from polyport.registry.rules import Rule


class Fence(Protocol):
    """A point in the device's queue of work. torch's events fit."""

    def query(self) -> bool:
        """Has the device passed it?"""

    def synchronize(self) -> None:
        """Wait until it has."""


class _PassedFence:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Platform(ABC):
    """The defaults suit a device that finishes each call before it returns."""

    name: ClassVar[str]
    api_version: ClassVar[int]
    """The plugin API that the subclass was written for."""
    is_accelerator: ClassVar[bool] = True
    """`--device auto` prefers accelerators, and a fall back to the reference on one is announced."""
    takes_host_cores: ClassVar[bool] = False
    """Its kernels run on the cores that a server's other work needs."""
    collective_backend: ClassVar[str] = "gloo"
    """Its name in `torch.distributed`."""
    records_collectives: ClassVar[bool] = False
    """Its recordings can hold that backend's calls."""
    ray_resource: ClassVar[str] = "GPU"
    """What Ray calls one such device."""
    visible_devices_variable: ClassVar[str | None] = None
    """The environment variable that limits which devices a process sees."""

    device: torch.device
    index: int | None = None
    """What opens the same device again."""
    parallelism: int = 1
    """Cores or multiprocessors: how many pieces of work fill the chip."""
    local_memory: int = 48 * 1024
    """The bytes of fast memory that one such piece may fill."""
    features: frozenset[str] = frozenset()
    """What backends may rely on here, such as `triton`."""
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)
    """Best first."""
    rules: tuple[Rule, ...] = ()
    """Default backend priorities, highest first."""
    cache_format: CacheFormat = CacheFormat()
    """Used unless a preferred kernel needs another."""
    fp8_cache_dtype: torch.dtype | None = torch.float8_e4m3fn
    """What `kv_cache_dtype="fp8"` means here. None if torch cannot even convert 8-bit floats on this device."""
    largest_pool: int = 2**62
    """The most elements that one layer's keys may have."""
    max_batched_tokens: int = 8192
    memory_utilization: float = 0.9
    """The default for `gpu_memory_utilization`."""
    replay_sizes: tuple[int, ...] = ()
    """Ascending row counts. A decode step is padded to the next one, and replayed from its recording."""
    prompt_replay_sizes: tuple[int, ...] = ()
    """The same for a step of a few short prompts."""
    launch_flops: float = math.inf
    """A kernel with this much arithmetic outlasts its launch from Python. A long prompt of such is not replayed."""
    mixed_replay_sizes: tuple[int, ...] = ()
    """The same for a step of decodes and prompts together, which is recorded when it first comes."""
    least_shared_saving: int = 8192
    """Kernels are told of shared prefixes only if that spares them reading this many tokens."""
    isolates_probes: bool = True
    """Probe in a second process, which opens this platform for itself."""
    records_at_start: bool = True
    """Record every size at start, each after one plain run. Otherwise a size is recorded when it first comes."""

    @abstractmethod
    def __init__(self, index: int | None = None) -> None:
        """Open the device, or raise `DeviceError`."""

    @classmethod
    @abstractmethod
    def absence(cls) -> str | None:
        """What is missing and how to get it, or None if this machine has such a device."""

    @classmethod
    def has_hardware(cls) -> bool:
        """Is there a sign of such a chip, whatever the state of its software? If so, its absence is announced."""
        return False

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The chip and its driver. Probe verdicts are kept only while this stays the same."""

    @abstractmethod
    def spare_memory(self, utilization: float) -> int:
        """The bytes that we may still take, if only this share of the device's memory may be in use."""

    def devices_for(self, ranks: int) -> list[str]:
        """The device of each of so many ranks on this machine, beginning with this one."""
        return [f"{self.name}:{(self.index or 0) + rank}" for rank in range(ranks)]

    def share_machine(self, ranks: int) -> None:  # noqa: B027 (optional)
        """Called first, if this machine has so many ranks. Those that share a device divide it here."""

    def active(self) -> AbstractContextManager[object]:
        """A context in which kernels launch on this device."""
        return nullcontext()

    def between_kernels(self) -> AbstractContextManager[object]:
        """A context for the engine's own small torch calls within a step."""
        return nullcontext()

    def fence(self) -> Fence:
        """Mark the end of the work queued so far."""
        return _PassedFence()

    def host_buffer(self, nbytes: int) -> Tensor:
        """Host bytes that the device can copy from without making the host wait."""
        return torch.empty(nbytes, dtype=torch.uint8)

    def copy_in(self, target: Tensor, source: Tensor) -> None:
        """From a mapped file to the device. The source may be dropped at once."""
        target.copy_(source)

    def recorder(self) -> Recorder:
        """Needed only with `replay_sizes`. Recordings made by one recorder never run at the same time."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 (optional)
        """Give back threads and cached memory. The platform may be used again afterwards."""

    def dtype_named(self, name: str) -> torch.dtype:
        dtype = getattr(torch, DTYPE_NAMES[name])
        if dtype not in self.dtypes:
            supported = ", ".join(map(dtype_name, self.dtypes))
            raise OptionError(f"this {self.name} device has no {name}: choose from {supported}")
        return dtype

    def upload(self, array: np.ndarray) -> Tensor:
        """Copy an array to the device without waiting."""
        source = torch.from_numpy(array)
        staged = self.host_buffer(array.nbytes).view(source.dtype).view(source.shape).copy_(source)
        return staged.to(self.device, non_blocking=True)
