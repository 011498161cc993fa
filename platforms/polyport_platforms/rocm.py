"""AMD GPUs, which torch calls `cuda`."""

import torch

from polyport.registry.rules import Rule
from polyport_platforms.accelerator import Accelerator

# The Instinct line from MI300 on. Radeon chips have higher numbers, but aiter is not built around them.
_GFX94X_OR_LATER = ("gfx94", "gfx95", "gfx125")


class RocmPlatform(Accelerator):
    name = "rocm"
    api_version = 1
    device_type = "cuda"
    device_files = "kfd"
    collective_backend = "nccl"  # RCCL answers to this name
    records_collectives = True
    visible_devices_variable = "HIP_VISIBLE_DEVICES"

    # Our kernels fuse norms and rope with their neighbours, which saves more launches than aiter's separate ones.
    rules = (Rule("aiter", "attention"), Rule("triton"))

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        self.architecture: str = self.properties.gcnArchName.partition(":")[0]
        if self.architecture.startswith("gfx94"):  # the same bits are worth half as much in its type
            self.fp8_cache_dtype = torch.float8_e4m3fnuz
        self.parallelism = self.properties.multi_processor_count
        self.local_memory = (160 if self.architecture == "gfx950" else 64) * 1024
        self.features = frozenset({"rocm", "triton"})
        if self.architecture.startswith(_GFX94X_OR_LATER):
            self.features |= {"gfx94x_or_later"}

    @classmethod
    def missing_software(cls) -> str | None:
        if not torch.version.hip:
            return f"torch {torch.__version__} is not a build for AMD GPUs: install ROCm and torch's build for it"
        return None

    def describe(self) -> dict[str, str]:
        return {"chip": self.properties.name, "architecture": self.architecture, "runtime": f"HIP {torch.version.hip}"}
