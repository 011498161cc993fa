"""The amx backend: on real tiles where the CPU has them, and otherwise emulated."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from polyport import LLM, PolyportError
from polyport_backends.cpu.vectors import HAS_PAIR_PRODUCTS
from polyport_platforms.cpu import tiles_granted
from standins.amx import emulated
from support.vendor_checks import assert_conforms, assert_llama_matches

REAL = tiles_granted()


@pytest.mark.skipif(not HAS_PAIR_PRODUCTS, reason="needs AVX-512 BF16")
def test_cases_and_engine(checkpoints):
    with emulated() as state:
        cases = assert_conforms("cpu", "amx", [torch.bfloat16])
        explanation = assert_llama_matches(checkpoints, "cpu", dtype="bfloat16")
    print(len(cases), "cases on", "real tiles" if REAL else "emulated tiles")
    kernels = {case.candidate.kernel.__name__ for case in cases}
    assert kernels == {"Product", "MixExperts", "PromptAttention", "DenseAttention"}
    assert "amx.Product" in explanation
    assert "amx.PromptAttention" in explanation
    assert REAL or min(state.calls["tdpbf16ps"], state.calls["tdpbsud"]) > 1000


@pytest.mark.skipif(REAL, reason="this CPU has AMX")
def test_it_is_refused_without_tiles(checkpoints):
    with pytest.raises(PolyportError, match="lacks amx"):
        LLM(checkpoints.folder(), device="cpu", backend="amx")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs LLVM's x86 target")
def test_it_compiles_to_tile_instructions():
    script = """
from numba import types
from polyport_backends.amx.tiles import multiply
floats, halves = types.CPointer(types.float32), types.CPointer(types.uint16)
for panel in (halves, types.CPointer(types.int8)):
    multiply.compile((floats, types.int64, panel, types.int64, floats, types.boolean, halves, types.int64, types.int64))
print(*multiply.inspect_asm().values())
"""
    features = "+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512bf16,+avx512vnni,+amx-tile,+amx-bf16,+amx-int8"
    environment = os.environ | {"NUMBA_CPU_NAME": "sapphirerapids", "NUMBA_CPU_FEATURES": features}
    assembly = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True).stdout
    assert min(assembly.count("tdpbf16ps"), assembly.count("tdpbsud")) >= 6
    assert all(name in assembly for name in ("ldtilecfg", "tileloadd", "tilestored", "tilerelease"))
