"""What accelerators share: each vendor's `torch.<device>` module is modelled on `torch.cuda`."""

import gc
import os
import warnings
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.errors import DeviceError
from polyport.platform import Fence, Platform
from polyport.recording import Recorder
from polyport.registry.kernel import DEVICE_GRAPH


class GraphRecorder:
    """Device graphs that share one pool of memory."""

    mechanism = DEVICE_GRAPH

    def __init__(self, api: Any, new_graph: Callable[[], Any], **capture_options: Any) -> None:
        self._api, self._new_graph, self._capture_options = api, new_graph, capture_options
        self._pool, self._stream = api.graph_pool_handle(), api.Stream()
        self._capture = ExitStack()

    def begin(self) -> None:
        # Not the `graph` context manager, which empties the allocator's cache each time.
        self._api.synchronize()
        if gc.isenabled():  # freeing another engine's graph would break the capture
            gc.disable()
            self._capture.callback(gc.enable)
        self._capture.enter_context(self._api.stream(self._stream))
        self._graph = self._new_graph()
        self._graph.capture_begin(pool=self._pool, **self._capture_options)
        self._capture.callback(self._graph.capture_end)

    def end(self) -> Callable[[Batch], None]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Graph is empty")  # as it is between two unrecorded kernels
            self._capture.close()
        graph = self._graph
        return lambda _batch: graph.replay()


class Accelerator(Platform):
    device_type: ClassVar[str]
    """torch's name for it. Three vendors use `cuda`."""
    device_files: ClassVar[str | None] = None
    """A pattern under /dev that the vendor's driver creates."""
    graph_class: ClassVar[str] = "CUDAGraph"
    capture_options: ClassVar[dict[str, Any]] = {"capture_error_mode": "thread_local"}

    index: int
    replay_sizes: tuple[int, ...] = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 32))

    def __init__(self, index: int | None = None) -> None:
        api = self.api()
        try:
            if index is not None and index >= api.device_count():
                raise DeviceError(f"there is no {self.name}:{index}: {api.device_count()} devices are visible")
            self.index = api.current_device() if index is None else index
            self.properties = api.get_device_properties(self.index)
        except RuntimeError as error:
            raise DeviceError(f"the {self.name} device is present but cannot be opened: {error}") from error
        self.device = self.torch_device()

    @classmethod
    def api(cls) -> Any:
        return getattr(torch, cls.device_type)

    def torch_device(self) -> torch.device:
        return torch.device(self.device_type, self.index)

    @classmethod
    @abstractmethod
    def missing_software(cls) -> str | None:
        """What must be installed before `torch.<device>` is this vendor's, or None."""

    @classmethod
    def absence(cls) -> str | None:
        if missing := cls.missing_software():
            return missing
        visible = cls.api().is_available()
        return None if visible else f"no device is visible: check the driver and {cls.visible_devices_variable}"

    @classmethod
    def has_hardware(cls) -> bool:
        hidden_on_purpose = os.environ.get(cls.visible_devices_variable or "") in ("", "-1")
        return not hidden_on_purpose and bool(cls.device_files and any(Path("/dev").glob(cls.device_files)))

    def devices_for(self, ranks: int) -> list[str]:
        if self.index + ranks > (count := self.api().device_count()):
            raise DeviceError(
                f"{ranks} ranks need as many devices from {self.name}:{self.index} on, and {count} are visible"
            )
        return super().devices_for(ranks)

    def spare_memory(self, utilization: float) -> int:
        gc.collect()  # an engine that was dropped without `close` is held by cycles
        self.close()
        free, total = self.api().mem_get_info(self.index)
        return int(free - (1 - utilization) * total)

    def active(self) -> AbstractContextManager[object]:
        return self.api().device(self.index)

    def fence(self) -> Fence:
        event = self.api().Event()
        event.record()
        return event

    def host_buffer(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)

    def copy_in(self, target: Tensor, source: Tensor) -> None:
        """All of torch's threads read into pinned memory while the last piece travels. The driver would use one."""
        staged = self.host_buffer(target.nbytes).view(target.dtype).view(target.shape)
        target.copy_(staged.copy_(source), non_blocking=True)

    def recorder(self) -> Recorder:
        return GraphRecorder(self.api(), getattr(self.api(), self.graph_class), **self.capture_options)

    def close(self) -> None:
        self.api().synchronize(self.index)
        self.api().empty_cache()
