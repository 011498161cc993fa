"""What a plugin may rely on, beside the ops of `polyport.ops` and the kit of `polyport.conformance.suite`.

A change that could break a plugin written against these names raises `API_VERSION`.
"""

from polyport.batch import Batch, RowKind
from polyport.errors import DeviceError
from polyport.kv_cache import CacheFormat, CustomLayout, KVCache
from polyport.layers.blocks import Blocks
from polyport.layers.chain import Chain
from polyport.layers.config import read_activation, read_rope, unsupported
from polyport.layers.model import Model
from polyport.platform import Fence, Platform
from polyport.recording import Recorder
from polyport.registry.backend import Backend
from polyport.registry.kernel import DEVICE_GRAPH, Claim, Kernel, Limits, Ops, Steps
from polyport.registry.plugins import API_VERSION
from polyport.registry.rules import ALL_ROWS, Rule
from polyport.state import StateSlots
from polyport.weights import WeightLayout

__all__ = [
    "ALL_ROWS", "API_VERSION", "DEVICE_GRAPH", "Backend", "Batch", "Blocks", "CacheFormat", "Chain", "Claim",
    "CustomLayout", "DeviceError", "Fence", "KVCache", "Kernel", "Limits", "Model", "Ops", "Platform", "Recorder",
    "RowKind", "Rule", "StateSlots", "Steps", "WeightLayout", "read_activation", "read_rope", "unsupported",
]  # fmt: skip
