"""Asking where binding sends a run of ops on the platform that is being emulated."""

import torch

from polyport.batch import RowKind
from polyport.layers.chain import Chain
from polyport.ops import Attention, DeltaRule, PagedAttention, Step
from polyport.registry.binding import bind
from polyport.registry.discovery import find_backends, open_platform
from support.vendor_checks import assert_conforms

HEADS = {"dtype": torch.bfloat16, "heads": 4, "kv_heads": 2, "head_dim": 128}
PAGED, DENSE = PagedAttention(**HEADS, scale=0.1), Attention(**HEADS, scale=0.1)
DELTA = DeltaRule(dtype=torch.bfloat16, key_heads=1, value_heads=2, key_dim=128, value_dim=128)
SLOPES = (0.5, 0.25, 0.0625, 0.01)


def bind_run(device, *ops, backend=None):
    return bind([Chain(*map(Step, ops))], open_platform(device), backend)


def delta_routes(device, op):
    """The state's format, and the kinds of row that each kernel gets. They have all passed their probes on `op`."""
    binding, kinds = bind([Chain(Step(op))], open_platform(device), kinds=RowKind.ANY), {}
    for phase, choice in binding.choices():
        kinds[choice.candidate.name] = kinds.get(choice.candidate.name, phase.kinds) | phase.kinds
    return binding.state_format, kinds


def serving(binding):
    """The names of all the kernels that some kind of row goes to."""
    return {choice.candidate.name for _, choice in binding.choices()}


def assert_every_kernel_conforms(device, backend, dtypes):
    """Returns the specs that were accepted."""
    cases = assert_conforms(device, backend, dtypes)
    assert {case.candidate.kernel for case in cases} == set(find_backends(open_platform(device)).kernels[backend])
    return {op for case in cases for op in case.candidate.run}


def options_of(specs, kind):
    """The attention options that at least one of these specs uses."""
    own = [op for op in specs if type(op) is kind]
    used = {
        name for name in ("window", "softcap", "sinks", "alibi_slopes", "sqrt_alibi") for op in own if getattr(op, name)
    }
    return used | {"bidirectional" for op in own if not op.causal}
