"""NVIDIA GPUs."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from polyport.batch import RowKind
from polyport.kv_cache import CacheFormat
from polyport.registry.rules import ALL_ROWS, Rule
from polyport_platforms.accelerator import Accelerator

_LONG_PROMPTS = range(3072, ALL_ROWS.stop)
"""Below this, a library's time on the host and a second kernel in the step cost about what its speed saves."""


class CudaPlatform(Accelerator):
    name = "cuda"
    api_version = 1
    device_type = "cuda"
    device_files = "nvidia[0-9]*"
    collective_backend = "nccl"
    records_collectives = True
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"

    cache_format = CacheFormat("HND", 16)
    prompt_replay_sizes = (16, 32, 64, 128, 192, 256, 384, 512, 768, *range(1024, 2560, 128), *range(2560, 7681, 256))
    mixed_replay_sizes = (32, 64, 128, 192, 256, *range(384, 1281, 128))

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        self.capability = self.properties.major, self.properties.minor
        self.parallelism = self.properties.multi_processor_count
        self.local_memory = self.properties.shared_memory_per_block_optin
        self.launch_flops = 1.2e11 if self.capability[0] in (9, 10) else 4e10  # an H100's, and a third of that
        self.features = frozenset({"nvidia", "triton", "float32_products"})
        self.rules = (*self._vision_rules(), *self._decoder_rules(), Rule("triton"))
        if self.capability >= (8, 0):
            self.features |= {"register_operands"}
        if self.capability >= (8, 9):
            self.features |= {"fp8"}
        if self.capability >= (9, 0):
            self.features |= {"dependent_launch", "tile_copies"}
        if self.capability[0] == 9:
            self.features |= {"warp_groups"}
        if self.capability < (8, 0):
            self.dtypes = (torch.float16, torch.float32)

    def _vision_rules(self) -> Iterator[Rule]:
        if self.capability[0] == 9:
            yield Rule("fa3", "attention", "vision")
        elif self.capability[0] == 10 and self.capability != (10, 3):  # where some of its releases fail
            yield Rule("fa4", "attention", "vision")
        yield Rule("triton", "attention", "vision")

    def _decoder_rules(self) -> Iterator[Rule]:
        """FlashAttention 4 and FlashInfer are never defaults here: they must compile first, and gain little."""
        if self.capability[0] == 9:
            yield Rule("fa3", "attention", kinds=RowKind.PROMPT, rows=_LONG_PROMPTS)
        yield Rule("sdpa", "attention", kinds=RowKind.FRESH, rows=_LONG_PROMPTS)

    @classmethod
    def missing_software(cls) -> str | None:
        if not torch.version.cuda or hasattr(torch, "corex"):
            return f"torch {torch.__version__} is not a build for NVIDIA GPUs: install one that is"
        return None

    def describe(self) -> dict[str, str]:
        driver = "unknown"
        with suppress(OSError):
            driver = Path("/sys/module/nvidia/version").read_text().strip()
        return {
            "chip": self.properties.name,
            "capability": "sm{}{}".format(*self.capability),
            "runtime": f"CUDA {torch.version.cuda}",
            "driver": f"driver {driver}",
        }
