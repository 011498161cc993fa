"""Compiles our Triton kernels for a GPU that is not here: `python -m support.compile_ahead sm90 SCOPE`. Nothing runs.

The scope is `few` for the most demanding, `kernels` for one case of each too, or `tilings` for every real product.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from polyport.conformance.batches import SHARING
from polyport.conformance.cases import accepted_cases
from polyport.conformance.trial import make_scene
from polyport.registry.kernel import line_up
from polyport_backends.triton import KERNELS, DecodeAttention, PromptAttention
from support.platforms import chip_like
from support.tilings import tiling_cases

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


def demanding_cases(platform, every_kernel):
    """Those whose code differs most between chips, and those that need the most shared memory."""

    def options(case):
        return sum(bool(getattr(op, "cache_dtype", None)) for op in case.candidate.run), len(case.candidate.run)

    by_kernel = {}
    for case in accepted_cases("triton", KERNELS, platform, torch.bfloat16):
        by_kernel.setdefault(case.candidate.kernel, []).append(case)
    if every_kernel:
        yield from (max(reversed(cases), key=options) for cases in by_kernel.values())
    yield max((case for case in by_kernel[DecodeAttention] if case.extents == SHARING), key=options)
    yield max(by_kernel[PromptAttention], key=lambda case: case.candidate.run[-1].head_dim)

    def size(case):
        tiling = case.candidate.kernel.tiling
        return tiling.tile_rows * tiling.height, tiling.tile_depth, tiling.stages

    tilings = list(tiling_cases(platform, [torch.bfloat16]))
    for name in ("FewRowsProduct", "EightBitProduct"):
        yield from sorted((case for case in tilings if case.candidate.kernel.__name__ == name), key=size)[-1:]


def main(name, scope):
    platform, compiled = compile_only(name)
    if scope == "tilings":
        cases = tiling_cases(platform, [torch.bfloat16, torch.float32])
    else:
        cases = demanding_cases(platform, every_kernel=scope == "kernels")
    for case in cases:
        compile_case(case, platform)
    for kernel in compiled:
        assert kernel.metadata.shared <= platform.local_memory, (kernel.name, kernel.metadata.shared)
    print(*sorted({kernel.name for kernel in compiled}))


if __name__ == "__main__":
    main(*sys.argv[1:])
