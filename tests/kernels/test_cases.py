"""Every backend faces the same cases against the reference."""

import pytest
import torch

from polyport.conformance.cases import accepted_cases
from polyport.conformance.trial import trial
from polyport.registry.discovery import find_backends, open_platform
from support.platforms import HAS_GPU, triton_platform

PLATFORMS = {"cpu": open_platform("cpu"), "gpu": triton_platform()}


def cases():
    for where, platform in PLATFORMS.items():
        for backend, kernels in find_backends(platform).kernels.items():
            if backend == "sdpa" and where == "gpu" and not HAS_GPU:
                continue
            for dtype in platform.dtypes:
                # The interpreter is slow, and runs every case in float32.
                stride = 3 if where == "gpu" and not HAS_GPU and dtype != torch.float32 else 1
                for index, case in list(enumerate(accepted_cases(backend, kernels, platform, dtype)))[::stride]:
                    name = f"{where}-{case.candidate.name}-{str(dtype).removeprefix('torch.')}-{index}"
                    yield pytest.param(platform, case, id=name)


@pytest.mark.parametrize(("platform", "case"), list(cases()))
def test_kernel_agrees_with_the_reference(platform, case):
    with torch.inference_mode(), platform.active():
        assert trial(case.candidate, platform, case.extents) is None, case
