"""A plugin for a made-up chip, whose memory is the host's and whose library is NumPy."""

import os

import torch

from polyport.plugin import Backend, DeviceError, Platform, Rule

# Only a name for the kernels: they are imported when the platform has what they need.
BACKEND = Backend(
    api_version=1, kernels="polyport_abacus.kernels:KERNELS", needs=frozenset({"beads"}), libraries=("numpy",)
)


class AbacusPlatform(Platform):
    name = "abacus"
    api_version = 1
    features = frozenset({"beads"})
    dtypes = (torch.float32,)
    rules = (Rule("abacus"),)

    def __init__(self, index: int | None = None) -> None:
        if index:
            raise DeviceError(f"there is no abacus:{index}")
        self.device = torch.device("cpu")

    @classmethod
    def absence(cls) -> str | None:
        return None if os.environ.get("ABACUS") else "no abacus is attached: set ABACUS=1"

    def describe(self) -> dict[str, str]:
        return {"chip": "Abacus One"}

    def spare_memory(self, utilization: float) -> int:
        return int(2**31 * utilization)
