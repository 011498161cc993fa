"""The host's own processor."""

from __future__ import annotations

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch
from llvmlite import binding

from polyport.errors import DeviceError
from polyport.kv_cache import CacheFormat
from polyport.platform import Platform
from polyport.registry.rules import Rule
from polyport_platforms.cpu.arena import Arena

if TYPE_CHECKING:
    from polyport_platforms.cpu.team import Team

_CGROUP = Path("/sys/fs/cgroup")


class CpuPlatform(Platform):
    name = "cpu"
    api_version = 1
    is_accelerator = False
    takes_host_cores = True
    ray_resource = "CPU"

    rules = (Rule("amx"), Rule("cpu"))
    cache_format = CacheFormat("HND", 16)
    max_batched_tokens = 1024
    memory_utilization = 0.5
    # A padding row costs real arithmetic here, and beyond these sizes Python's share of a step is small.
    replay_sizes = (*range(1, 17), *range(18, 49, 2))
    records_at_start = False

    def __init__(self, index: int | None = None) -> None:
        if index:
            raise DeviceError(f"there is no cpu:{index}: all the cores are one device")
        self.device = torch.device("cpu")
        self.parallelism = usable_cores()
        self._ranks, self.arena = 1, Arena()
        self.features = frozenset({"native_calls", "amx"} if tiles_granted() else {"native_calls"})

    @cached_property
    def team(self) -> Team:
        """Runs the native calls of the backends that need `native_calls`."""
        from polyport_platforms.cpu.team import Team

        return Team(self.parallelism)

    @classmethod
    def absence(cls) -> None:
        return None

    def describe(self) -> dict[str, str]:
        vectors = [name for name, on in binding.get_host_cpu_features().items() if on and name in _NOTABLE_FEATURES]
        return {"chip": f"{platform.machine()} {binding.get_host_cpu_name()}", "features": " ".join(sorted(vectors))}

    def spare_memory(self, utilization: float) -> int:
        available = psutil.virtual_memory().available
        with suppress(OSError, ValueError):  # no container, or no limit
            limit = int((_CGROUP / "memory.max").read_text())
            used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
            available = min(available, limit - int(used["anon"]))
        return int(available * utilization / self._ranks)

    def devices_for(self, ranks: int) -> list[str]:
        return [self.name] * ranks

    def share_machine(self, ranks: int) -> None:
        self._ranks, self.parallelism = ranks, max(usable_cores() // ranks, 1)

    @contextmanager
    def between_kernels(self) -> Iterator[None]:
        """On one thread: torch's others would go on spinning for milliseconds, on the cores that the team needs."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def recorder(self) -> Team:
        return self.team

    def close(self) -> None:
        vars(self).pop("team", None)
        self.arena = Arena()


_NOTABLE_FEATURES = ("avx2", "avx512f", "avx512bf16", "avx512vnni", "avxvnni", "amx-bf16", "neon", "sve", "bf16")


def usable_cores() -> int:
    """torch's count follows `OMP_NUM_THREADS` and leaves out hyperthreads. Affinity and a quota may lower it."""
    limits = [torch.get_num_threads()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        limits.append(math.ceil(quota / period))
    return min(limits)


def tiles_granted() -> bool:
    """A CPU may have AMX and its operating system still refuse it. Linux must be asked, once for each process."""
    if platform.system() != "Linux" or not binding.get_host_cpu_features().get("amx-bf16"):
        return False
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0
