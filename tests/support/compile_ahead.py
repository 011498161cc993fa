"""Compiles our Triton kernels for a GPU that is not here: `python -m support.compile_ahead sm90`. Nothing runs."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from polyport.conformance.cases import accepted_cases
from polyport.conformance.trial import make_scene
from polyport.registry.kernel import line_up
from polyport_backends.triton import KERNELS
from support.platforms import chip_like

TARGETS = {f"sm{arch}": GPUTarget("cuda", arch, 32) for arch in (80, 89, 90, 100)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(name):
    """Returns a platform for the target, and the list that gathers what is compiled for it."""
    triton.runtime.driver.set_active(AbsentDriver(TARGETS[name]))
    compiled, launch = [], JITFunction.run
    JITFunction.run = lambda self, *args, warmup, **kwargs: compiled.append(launch(self, *args, warmup=True, **kwargs))
    platform = chip_like(name)
    if "tile_copies" in platform.features:
        platform.features |= {"dependent_launch"}
    return platform, compiled


def compile_case(case, platform):
    scene = make_scene(case.candidate, platform, case.extents)
    kernel = case.candidate.kernel(case.candidate.ops, platform)
    kernel.run(kernel.plan(scene.batch), line_up(kernel.ops, scene.steps), *scene.inputs)


def main(name):
    platform, compiled = compile_only(name)
    by_kernel = {}
    for case in accepted_cases("triton", KERNELS, platform, torch.bfloat16):
        by_kernel.setdefault(case.candidate.kernel, []).append(case)
    for cases in by_kernel.values():
        # The longest runs with the most options, and the widest heads.
        compile_case(max(reversed(cases), key=lambda case: len(case.candidate.run)), platform)
        compile_case(max(cases, key=lambda case: getattr(case.candidate.run[-1], "head_dim", 0)), platform)
    for kernel in compiled:
        assert kernel.metadata.shared <= platform.local_memory, (kernel.name, kernel.metadata.shared)
    print(*sorted({kernel.name for kernel in compiled}))


if __name__ == "__main__":
    main(sys.argv[1])
