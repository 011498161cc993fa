"""Iluvatar GPUs, which their build of torch calls `cuda`. The capability that they report says nothing about them."""

import torch

from polyport.kv_cache import CacheFormat
from polyport.registry.rules import Rule
from polyport_platforms.accelerator import Accelerator


class IluvatarPlatform(Accelerator):
    name = "iluvatar"
    api_version = 1
    device_type = "cuda"
    device_files = "iluvatar*"
    collective_backend = "nccl"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"

    # ixformer's calls can be recorded, and FastDeploy's cannot.
    rules = (Rule("ixformer"), Rule("fastdeploy"), Rule("triton"))
    cache_format = CacheFormat("HND", 16)

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        self.parallelism = self.properties.multi_processor_count
        self.local_memory = getattr(self.properties, "shared_memory_per_block", self.local_memory)
        self.features = frozenset({"iluvatar", "triton"})

    @classmethod
    def missing_software(cls) -> str | None:
        if not hasattr(torch, "corex"):
            return f"torch {torch.__version__} is not a build for Iluvatar GPUs: install the CoreX SDK and its torch"
        return None

    def describe(self) -> dict[str, str]:
        return {"chip": self.properties.name, "runtime": f"CoreX torch {torch.__version__}"}
