"""Huawei's Ascend NPUs, through torch_npu."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from polyport.batch import Batch
from polyport.errors import DeviceError
from polyport.kv_cache import CacheFormat
from polyport.recording import Recorder
from polyport.registry.rules import Rule
from polyport_platforms.accelerator import Accelerator, GraphRecorder

Launch = Callable[[Batch], object]
"""Calls one operator on fixed tensors, with the host-side lengths of the batch that it is given."""

_INSTALL = (
    "Install Huawei's driver and CANN toolkit, source CANN's set_env.sh, and install the torch_npu that matches "
    "your torch (the extra `ascend`)"
)


class Chip(enum.Enum):
    A2 = "A2"
    A3 = "A3"
    A5 = "A5"
    P310 = "310P"


_SOC_VERSIONS = {Chip.P310: range(200, 206), Chip.A2: range(220, 226), Chip.A3: range(250, 256), Chip.A5: (260,)}


class _Task(NamedTuple):
    launch: Launch
    handle: Any
    updated: Any
    """The event for which the graph waits before it runs this task."""


class UpdatingRecorder(GraphRecorder):
    """A graph freezes an operator's host arguments. So such operators are issued again, into it, for each replay."""

    def __init__(self, platform: "NpuPlatform") -> None:
        api = platform.api()
        super().__init__(api, api.NPUGraph)
        self._platform, self._update_stream = platform, api.Stream()
        self._tasks: list[_Task] = []

    def begin(self) -> None:
        super().begin()
        self._platform.capturing = self

    @contextmanager
    def updatable(self, launch: Launch) -> Iterator[None]:
        """Around the capture of one operator. At each replay, the call that `launch` makes takes its place."""
        stream, updated = self._api.current_stream(), self._api.ExternalEvent()
        updated.wait(stream)
        updated.reset(stream)
        self._api.graph_task_group_begin(stream)
        yield
        self._tasks.append(_Task(launch, self._api.graph_task_group_end(stream), updated))

    def end(self) -> Callable[[Batch], None]:
        tasks, self._tasks, self._platform.capturing = self._tasks, [], None
        replay = super().end()
        if not tasks:
            return replay
        api, stream, finished = self._api, self._update_stream, self._api.Event()

        def replay_and_update(batch: Batch) -> None:
            finished.synchronize()  # an update must not overtake the previous replay
            replay(batch)  # first, so that early layers run while later ones are being updated
            with api.stream(stream):
                for task in tasks:
                    api.graph_task_update_begin(stream, task.handle)
                    task.launch(batch)
                    api.graph_task_update_end(stream)
                    task.updated.record(stream)
            finished.record()

        return replay_and_update


class NpuPlatform(Accelerator):
    name = "npu"
    api_version = 1
    device_type = "npu"
    device_files = "davinci[0-9]*"
    collective_backend = "hccl"
    ray_resource = "NPU"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"

    features = frozenset({"ascend"})
    rules = (Rule("ascend"),)
    cache_format = CacheFormat("NHD", 128)
    largest_pool = 2**31 - 1
    # Few, since each graph takes streams from a small supply.
    replay_sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
    capturing: UpdatingRecorder | None = None
    """Set while a graph is being captured."""

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        api = self.api()
        version = api.get_soc_version()
        chip = next((chip for chip, versions in _SOC_VERSIONS.items() if version in versions), None)
        if chip is None:
            known = ", ".join(chip.value for chip in Chip)
            raise DeviceError(f"the npu device {self.properties.name} (SoC {version}) is none of {known}")
        self.chip = chip
        if chip is not Chip.A5:
            self.fp8_cache_dtype = None
        if chip is Chip.P310:
            self.dtypes = (torch.float16,)
            api.set_compile_mode(jit_compile=False)  # or each new shape compiles its operators
            api.config.allow_internal_format = True  # or its tiled cache would silently be allocated plain

    @classmethod
    def missing_software(cls) -> str | None:
        if find_spec("torch_npu") is None:
            return f"torch_npu is not installed. {_INSTALL}"
        try:
            import_module("torch_npu")  # it adds `torch.npu`
        except Exception as error:
            return f"torch_npu is installed, but importing it raised {type(error).__name__}: {error}. {_INSTALL}"
        return None

    @classmethod
    def absence(cls) -> str | None:
        try:
            return super().absence()
        except RuntimeError as error:
            return f"torch_npu cannot count its devices: {error}. Check that the driver and CANN match"

    @classmethod
    def has_hardware(cls) -> bool:
        """Nobody installs torch_npu by chance, so a broken one is a sign too."""
        return super().has_hardware() or (find_spec("torch_npu") is not None and cls.missing_software() is not None)

    def describe(self) -> dict[str, str]:
        version = self.api().utils.get_cann_version
        return {
            "chip": self.properties.name,
            "family": self.chip.value,
            "runtime": f"CANN {version('CANN') or 'unknown'}",
            "driver": f"driver {version('DRIVER') or 'unknown'}",
        }

    def recorder(self) -> Recorder:
        return UpdatingRecorder(self)
