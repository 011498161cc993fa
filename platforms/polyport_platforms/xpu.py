"""Intel GPUs."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import torch

from polyport.kv_cache import CacheFormat
from polyport.registry.rules import Rule
from polyport_platforms.accelerator import Accelerator

_RENDER_NODES = Path("/sys/class/drm")
_INTEL = "0x8086"
_INTEGRATED_GPU = "0000:00:02.0"
_ONEAPI_2026 = 20260000


class XpuPlatform(Accelerator):
    name = "xpu"
    api_version = 1
    device_type = "xpu"
    device_files = "dri/renderD*"
    collective_backend = "xccl"
    visible_devices_variable = "ZE_AFFINITY_MASK"
    graph_class = "XPUGraph"
    capture_options: ClassVar[dict[str, Any]] = {}

    rules = (Rule("xpu"), Rule("triton"))
    cache_format = CacheFormat("NHD", 64)  # vllm-xpu-kernels builds most of its variants for this size

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        self.parallelism = self.properties.gpu_subslice_count
        self.local_memory = getattr(self.properties, "local_mem_size", 64 * 1024)
        self.features = frozenset({"intel_gpu", "triton"})
        if int(torch.version.xpu or 0) < _ONEAPI_2026:  # earlier ones are reported unable to capture attention
            self.replay_sizes = ()

    @classmethod
    def missing_software(cls) -> str | None:
        if not torch.version.xpu:
            return (
                f"torch {torch.__version__} is not a build for Intel GPUs: install their driver and torch's XPU build"
            )
        return None

    @classmethod
    def has_hardware(cls) -> bool:
        """Most Intel processors hold a small GPU, which is no reason for a warning."""
        with suppress(OSError):
            cards = [card.resolve() for card in _RENDER_NODES.glob("renderD*/device")]
            intel = [card.name for card in cards if (card / "vendor").read_text().strip() == _INTEL]
            return super().has_hardware() and any(address != _INTEGRATED_GPU for address in intel)
        return False

    def describe(self) -> dict[str, str]:
        return {
            "chip": self.properties.name,
            "runtime": f"oneAPI {torch.version.xpu}",
            "driver": f"driver {self.properties.driver_version}",
        }
