"""An accelerator made of host memory, for running vendors' platforms and adapters against stand-ins.

It tracks which tensors would be on the device, and its graphs behave like real ones: a replay repeats the captured
calls on the same memory with the same Python arguments, and a capture refuses to read the device from the host.
"""

import functools
import gc
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from polyport.ops import CacheWrite, Rope
from polyport_platforms import accelerator
from polyport_platforms.accelerator import Accelerator

_HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__index__", "__float__"}
_current = None


def on_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "emulated_device", False)


def _place(tensor):
    tensor.untyped_storage().emulated_device = True


def _tensors(tree):
    """Several times quicker than torch's `tree_leaves`, and it runs for every call."""
    if isinstance(tree, list | tuple | dict):
        return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in _tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


class Graph:
    """Stands in for `torch.cuda.CUDAGraph` and its like."""

    def __init__(self):
        self.calls = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert _current.capturing is None, "a capture is already under way"
        _current.capturing = self

    def capture_end(self):
        _current.capturing = None

    def replay(self):
        _current.replays += 1
        with _current.inside_vendor():
            for function, args, kwargs, outputs in self.calls:
                for fixed, fresh in zip(outputs, _tensors(function(*args, **kwargs)), strict=True):
                    if fixed.data_ptr() != fresh.data_ptr():
                        fixed.copy_(fresh)


class Emulator(TorchFunctionMode):
    """A tensor is on the device if it was made with a `torch.device`, or computed from one that is."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()
        """How often each stand-in was called, by name."""
        self.replays = 0
        self.capturing = None

    def inside_vendor(self):
        return torch._C.DisableTorchFunction()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        name = getattr(function, "__name__", "")
        target = kwargs.get("device", args[1] if name == "to" and len(args) > 1 else None)
        from_device = any(map(on_device, _tensors((args, kwargs))))
        reads_back = from_device and (name in _HOST_READS or (isinstance(target, str) and target == "cpu"))
        if reads_back:
            assert not self.capturing, f"{name} waits on the device during a capture"
            result = function(*args, **kwargs)
            return result.clone() if isinstance(result, torch.Tensor) and on_device(result) else result
        uploads = isinstance(target, torch.device) and not from_device
        assert not (uploads and self.capturing and name in ("to", "tensor", "as_tensor")), "an upload during a capture"
        if uploads and name == "to":
            kwargs["copy"] = True
        return self.launch(function, args, kwargs) if from_device or uploads else function(*args, **kwargs)

    def launch(self, function, args, kwargs):
        with self.inside_vendor():
            result = function(*args, **kwargs)
            outputs = _tensors(result)
            given = _tensors((args, kwargs))
            for output in outputs:
                if not any(output is each for each in given):
                    _place(output)
        if self.capturing:
            self.capturing.calls.append((function, *tree_map(lambda leaf: leaf, (args, kwargs)), outputs))
        return result


def vendor_call(function):
    """Makes a stand-in one launch: it is counted, its results are on the device, and a graph can hold it."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        _current.calls[function.__name__] += 1
        return _current.launch(function, args, kwargs)

    return launch


def capturing():
    """For stand-ins of functions that must not be called during a capture."""
    return _current.capturing is not None


def device_api(properties, graph_class="CUDAGraph", **extra):
    """What stands in for `torch.cuda` and its like: one device with 4 GiB."""
    event = SimpleNamespace(record=lambda: None, query=lambda: False, synchronize=lambda: None)
    members = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda index: SimpleNamespace(**properties),
        "mem_get_info": lambda index: (2**32, 2**32),
        "device": lambda index: nullcontext(),
        "stream": lambda stream: nullcontext(),
        "Stream": object,
        "Event": lambda: event,
        "synchronize": lambda index=None: None,
        "empty_cache": lambda: None,
        "graph_pool_handle": object,
        graph_class: Graph,
    }
    return SimpleNamespace(**members | extra)


@contextmanager
def emulate(platform, api, modules, attributes=()):
    """Within this, `platform` is present, and the vendor's libraries are the stand-ins.

    `modules` maps import names to dicts of members, and `attributes` holds (object, name, value) to set meanwhile.
    Our modules that import a stand-in are imported afresh. The reference takes the place of Triton, whose
    interpreter no graph can hold.
    """
    global _current
    opened = platform.__init__

    def open_without_triton(self, index=None):
        opened(self, index)
        self.features -= {"triton"}
        self.replay_sizes = self.replay_sizes[:4]
        self.prompt_replay_sizes = self.prompt_replay_sizes[:2]

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("POLYPORT_CACHE_DIR", folder)  # a stand-in's verdicts must never speak for the real library
        patch.setattr(Accelerator, "torch_device", lambda self: torch.device("cpu"))
        patch.setattr(Accelerator, "api", classmethod(lambda cls: api))
        # A collection would take half of a tiny model's time, and frees nothing that the emulated device counts.
        patch.setattr(accelerator, "gc", SimpleNamespace(**vars(gc) | {"collect": lambda: 0}))
        patch.setattr(platform, "__init__", open_without_triton)
        for owner, name, value in attributes:
            patch.setattr(owner, name, value, raising=False)
        with _installed(modules), Emulator() as _current:
            yield _current


@contextmanager
def references_as_launches():
    """Like the Triton kernels that they stand for, these references can then be recorded, and so can a whole prompt."""
    with pytest.MonkeyPatch.context() as patch:
        for op in (Rope, CacheWrite):
            patch.setattr(op, "reference", vendor_call(op.reference))
            patch.setattr(op, "reference_waits", False)
        yield


_NEUTRAL_BACKENDS = ("cpu", "amx", "triton", "sdpa", "varlen")


@contextmanager
def _installed(modules):
    def affected():
        roots = {name.split(".")[0] for name in modules}
        for name in list(sys.modules):
            root, *rest = name.split(".")
            if root in roots or (root == "polyport_backends" and rest and rest[0] not in _NEUTRAL_BACKENDS):
                yield name

    def forget():
        removed = {name: sys.modules.pop(name) for name in affected()}
        for name in removed:
            if name.count(".") == 1 and name.startswith("polyport_backends."):
                vars(sys.modules["polyport_backends"]).pop(name.split(".")[1], None)
        return removed

    real = forget()
    for name, members in modules.items():
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            module = sys.modules.setdefault(".".join(parts[:depth]), ModuleType(".".join(parts[:depth])))
            module.__path__, module.__spec__ = [], ModuleSpec(module.__name__, None)
            if depth > 1:
                setattr(sys.modules[".".join(parts[: depth - 1])], parts[depth - 1], module)
        vars(module).update(members)
    try:
        yield
    finally:
        forget()
        sys.modules.update(real)
