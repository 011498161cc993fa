"""NVIDIA's backends on a real GPU, with the real libraries. The first run compiles for many minutes."""

import pytest
import torch

from polyport.conformance.cases import accepted_cases
from polyport.registry.discovery import find_backends, open_platform
from polyport_platforms.cuda import CudaPlatform
from support.vendor_checks import assert_conforms, assert_llama_matches

pytestmark = pytest.mark.skipif(CudaPlatform.absence() is not None, reason="needs an NVIDIA GPU")
each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def skip_unless_usable(backend, dtype):
    platform = open_platform("cuda")
    catalogue = find_backends(platform)
    if backend in catalogue.unavailable:
        pytest.skip(catalogue.unavailable[backend])
    if not any(accepted_cases(backend, catalogue.kernels[backend], platform, getattr(torch, dtype))):
        pytest.skip(f"{backend} takes no {dtype} on this chip, or in this build")


@each_dtype
@pytest.mark.parametrize("backend", ["fa3", "fa4", "flashinfer", "flashinfer_cudnn"])
def test_cases(backend, dtype):
    skip_unless_usable(backend, dtype)
    assert_conforms("cuda", backend, [getattr(torch, dtype)])


@each_dtype
@pytest.mark.parametrize("family", ["llama-128", "qwen3-128"])
@pytest.mark.parametrize("backend", ["fa3", "fa4", "flashinfer"])
def test_engine(checkpoints, backend, family, dtype):
    skip_unless_usable(backend, dtype)
    explanation = assert_llama_matches(checkpoints, "cuda", backend, dtype, family, kv_cache_memory_bytes=2**26)
    served = [line.split()[2] for line in explanation.splitlines() if line.startswith("decoder: attention")]
    assert {name.split(".")[0] for name in served} == {backend}
