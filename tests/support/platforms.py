"""The platforms that tests run on: this machine's own, and Triton's interpreter where there is no GPU."""

import torch

from polyport.platform import Platform
from polyport.registry.discovery import open_platform
from polyport.registry.rules import Rule

HAS_GPU = torch.cuda.is_available()


class HostPlatform(Platform):
    """Host tensors with no features, so only the reference and sdpa run."""

    name = "host"
    api_version = 1
    is_accelerator = False

    def __init__(self, index=None):
        self.device = torch.device("cpu")

    @classmethod
    def absence(cls):
        return None

    def describe(self):
        return {"chip": "host"}

    def spare_memory(self, utilization):
        return int(2**31 * utilization)


class InterpretedPlatform(HostPlatform):
    """Emulates a GPU: our Triton kernels run in the interpreter, which has no bfloat16."""

    name = "interpreted"
    features = frozenset({"triton"})
    dtypes = (torch.float16, torch.float32)
    rules = (Rule("triton"),)
    parallelism = 4
    local_memory = 227 * 1024


# The shared memory that one block may use, in KiB, and the features beyond Triton itself.
CHIPS = {
    "sm80": (163, {"register_operands"}),
    "sm89": (99, {"register_operands", "fp8"}),
    "sm90": (227, {"register_operands", "fp8", "tile_copies", "warp_groups"}),
    "sm100": (227, {"register_operands", "fp8", "tile_copies"}),
    "gfx942": (64, set()),
}


def chip_like(name):
    """Kernels choose their paths and tilings as they would on that chip."""
    platform, (memory, features) = InterpretedPlatform(), CHIPS[name]
    platform.local_memory, platform.parallelism, platform.features = memory * 1024, 132, {"triton", *features}
    return platform


def triton_platform(*features):
    """Whole models leave out `register_operands`, whose small tiles would take half of the interpreter's time."""
    if HAS_GPU:
        return open_platform("cuda")
    platform = InterpretedPlatform()
    platform.features |= set(features)
    return platform
