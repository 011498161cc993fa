"""Moore Threads GPUs. Importing torch_musa adds `torch.musa`."""

from importlib import import_module
from importlib.util import find_spec

import torch

from polyport.kv_cache import CacheFormat
from polyport.registry.rules import Rule
from polyport_platforms.accelerator import Accelerator


class MusaPlatform(Accelerator):
    name = "musa"
    api_version = 1
    device_type = "musa"
    device_files = "mtgpu*"
    collective_backend = "mccl"
    visible_devices_variable = "MUSA_VISIBLE_DEVICES"
    graph_class = "MUSAGraph"

    rules = (Rule("musa"), Rule("triton"))
    cache_format = CacheFormat("NHD", 64)

    def __init__(self, index: int | None = None) -> None:
        import_module("torch_musa")
        super().__init__(index)
        self.capability = self.properties.major, self.properties.minor
        self.parallelism = self.properties.multi_processor_count
        self.features = frozenset({"musa", "triton"})
        if self.capability == (3, 1):
            self.features |= {"mp31"}
            self.local_memory = 192 * 1024
        if self.capability < (2, 2):
            self.dtypes = (torch.float16, torch.float32)

    @classmethod
    def missing_software(cls) -> str | None:
        if find_spec("torch_musa") is None:
            return "torch_musa is not installed: install the MUSA toolkit, then Moore Threads' torch and torch_musa"
        try:
            import_module("torch_musa")
        except Exception as error:
            return (
                f"importing torch_musa raised {type(error).__name__}: {error}. Check that the MUSA toolkit matches it"
            )
        return None

    def describe(self) -> dict[str, str]:
        return {
            "chip": self.properties.name,
            "capability": "mp{}{}".format(*self.capability),
            "runtime": f"MUSA {getattr(torch.version, 'musa', 'unknown')}",
        }
