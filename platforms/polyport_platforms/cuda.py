"""NVIDIA GPUs."""

import ctypes
import gc
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import Tensor

from polyport.batch import RowKind
from polyport.errors import DeviceError
from polyport.kv_cache import CacheFormat
from polyport.platform import Fence, Platform
from polyport.registry.kernel import DEVICE_GRAPH
from polyport.registry.rules import ALL_ROWS, Rule


class GraphRecorder:
    """CUDA graphs that share one pool of memory."""

    mechanism = DEVICE_GRAPH

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._capture = ExitStack()

    def begin(self) -> None:
        # Not `torch.cuda.graph`, which empties the allocator's cache each time.
        torch.cuda.synchronize()
        if gc.isenabled():  # freeing another engine's graph would break the capture
            gc.disable()
            self._capture.callback(gc.enable)
        self._capture.enter_context(torch.cuda.stream(self._stream))
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._capture.callback(self._graph.capture_end)

    def end(self) -> Callable[[], None]:
        self._capture.close()
        return self._graph.replay


class CudaPlatform(Platform):
    name = "cuda"
    api_version = 1

    # cuDNN wins on long dense prompts, but builds a plan for each length.
    rules = (Rule("sdpa", "attention", kinds=RowKind.FRESH, rows=range(3072, ALL_ROWS.stop)), Rule("triton"))
    cache_format = CacheFormat("HND", 16)
    replay_sizes = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 32))
    prompt_replay_sizes = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024)

    def __init__(self, index: int | None = None) -> None:
        if index is not None and index >= torch.cuda.device_count():
            raise DeviceError(f"there is no cuda:{index}: {torch.cuda.device_count()} devices are visible")
        try:
            self.device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
            self._properties = torch.cuda.get_device_properties(self.device)
        except RuntimeError as error:
            raise DeviceError(f"the GPU is present but cannot be opened: {error}") from error
        self.parallelism = self._properties.multi_processor_count
        self.local_memory = self._properties.shared_memory_per_block_optin
        self.features = frozenset({"triton", "float32_products"})
        if self._properties.major >= 9:
            self.features |= {"dependent_launch"}
        if self._properties.major < 8:
            self.dtypes = (torch.float16, torch.float32)

    @classmethod
    def absence(cls) -> str | None:
        if not torch.version.cuda or hasattr(torch, "corex"):
            return f"torch {torch.__version__} is not a build for NVIDIA GPUs: install one that is"
        return (
            None if torch.cuda.is_available() else "no NVIDIA GPU is visible: check the driver and CUDA_VISIBLE_DEVICES"
        )

    def describe(self) -> dict[str, str]:
        return {
            "chip": self._properties.name,
            "capability": f"sm{self._properties.major}{self._properties.minor}",
            "runtime": f"CUDA {torch.version.cuda}",
            "driver": _driver_version(),
            "cudnn": f"cuDNN {torch.backends.cudnn.version()}",
        }

    def spare_memory(self, utilization: float) -> int:
        gc.collect()  # an engine that was dropped without `close` is held by cycles
        self.close()
        free, total = torch.cuda.mem_get_info(self.device)
        return int(free - (1 - utilization) * total)

    def active(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    def fence(self) -> Fence:
        event = torch.cuda.Event()
        event.record()
        return event

    def host_buffer(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)

    def recorder(self) -> GraphRecorder:
        return GraphRecorder()

    def close(self) -> None:
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()


def _driver_version() -> str:
    version = ctypes.c_int()
    ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"driver API {version.value // 1000}.{version.value % 1000 // 10}"
