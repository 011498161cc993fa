"""Our kernels on chips that are not here."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from polyport_backends.cpu.vectors import FEATURES

TESTS = Path(__file__).parents[1]


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    ended = subprocess.run([sys.executable, *arguments], env=environment, cwd=TESTS, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.parametrize("target", ["sm80", "sm89", "sm100", "gfx942"])
def test_triton_kernels_compile_and_fit_shared_memory(target):
    compiled = python("-m", "support.compile_ahead", target).split()
    assert {"_attend", "_cut", "_vector_product", "_skinny_product", "_prepare", "_race"} <= set(compiled)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs AVX2")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_cpu_kernels_without_avx512(dtype):
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+sse2,+avx,+avx2,+fma,+f16c"}
    command = ("-m", "polyport", "conformance", "--device", "cpu", "--backend", "cpu", "--dtype", dtype, "--json")
    [report] = json.loads(python(*command, **haswell, OMP_NUM_THREADS="1"))
    assert report["passed"] > 200


@pytest.mark.skipif("+avxvnni" not in FEATURES, reason="needs AVX-VNNI")
def test_int8_on_256_bit_vnni():
    alder_lake = {"NUMBA_CPU_NAME": "alderlake", "NUMBA_CPU_FEATURES": "+sse2,+avx,+avx2,+fma,+f16c,+avxvnni"}
    script = """
import torch
from polyport.batch import RowKind
from polyport.conformance.batches import Extent
from polyport.conformance.trial import trial
from polyport.ops import Linear
from polyport.quantization import SCHEMES
from polyport.registry.discovery import open_platform
from polyport.registry.kernel import Candidate
from polyport_backends.cpu import Product
op = Linear(dtype=torch.bfloat16, in_features=1100, out_features=70, quantization=SCHEMES["int8"])
cpu, candidate = open_platform("cpu"), Candidate("cpu", Product, (None, op, None, None, None))
print(Product.matrix_layout(op, cpu).group, *(trial(candidate, cpu, [Extent(RowKind.FRESH, n, n)]) for n in (1, 5)))
"""
    assert python("-c", script, **alder_lake).split() == ["4", "None", "None"]
