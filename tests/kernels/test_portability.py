"""Our kernels on chips that are not here."""

import os
import platform
import re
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


@pytest.mark.parametrize("target", ["sm80", "sm89", "sm90", "sm100", "gfx942"])
def test_triton_kernels_compile_and_fit_shared_memory(target):
    """Every kernel for one chip of each maker, and the most demanding for all."""
    every_kernel = target in ("sm100", "gfx942")
    compiled = set(python("-m", "support.compile_ahead", target, "kernels" if every_kernel else "few").split())
    assert {"_attend", "_attend_prefixes", "merge", "_tiled_product"} <= compiled
    assert not every_kernel or {"_vector_product", "_skinny_product", "_prepare", "_race"} <= compiled


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs AVX2")
def test_cpu_kernels_without_avx512():
    """Those that choose their instructions or their tiles by the CPU. The compiler alone adapts the rest."""
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+sse2,+avx,+avx2,+fma,+f16c"}
    kernels = "cpu.Product-bfloat16 or cpu.PromptAttention-bfloat16 or cpu.DecodeAttention-bfloat16 or cpu.Sum-float16"
    report = python("-m", "pytest", "-q", "kernels/test_cases.py", "--cases", "all", "-k", kernels, **haswell)
    assert int(re.search(r"(\d+) passed", report)[1]) > 200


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
