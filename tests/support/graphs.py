"""An emulated accelerator on which every reference can be recorded, as our Triton kernels can on a GPU."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from polyport.ops import OPS
from polyport.platform import Platform
from polyport.registry.rules import Rule
from polyport_platforms.accelerator import Accelerator
from support.emulation import device_api, emulate, vendor_call


class GraphPlatform(Accelerator):
    name = "graphs"
    api_version = 1
    device_type = "cpu"
    rules = (Rule("reference"),)
    prompt_replay_sizes = (16, 64)
    mixed_replay_sizes = (32, 64, 128)
    host_buffer = Platform.host_buffer  # the emulation does not reach the thread that loads adapters

    @classmethod
    def missing_software(cls):
        return None

    def describe(self):
        return {"chip": "emulated"}


def _current(adapters):
    return adapters and replace(adapters, host_slots=adapters.slots.numpy(), outputs=_current(adapters.outputs))


def _as_kernel(reference):
    """One launch, which takes the lengths from the device each time, whatever the host knew when it was recorded."""

    @vendor_call
    def launch(op, batch, step, *tensors):
        lengths = {"host_query_starts": batch.query_starts.numpy(), "host_context_lens": batch.context_lens.numpy()}
        if states := batch.states:
            lengths["states"] = type(states)(
                states.sources.numpy(), states.targets.numpy(), states.sources, states.targets
            )
        return reference(op, replace(batch, **lengths, adapters=_current(batch.adapters)), step, *tensors)

    return launch


@contextmanager
def graph_device():
    with emulate(GraphPlatform, device_api({}), {}) as device, pytest.MonkeyPatch.context() as patch:
        for op in (op for op in OPS if op.reference_waits):
            patch.setattr(op, "reference", _as_kernel(op.reference))
            patch.setattr(op, "reference_waits", False)
        platform = GraphPlatform()
        platform.emulator = device
        yield platform
