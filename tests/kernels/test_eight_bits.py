"""Our FP8 conversions against torch's, for chips with that type and for those that see only its bytes."""

import pytest
import torch
import triton
import triton.language as tl

from polyport.quantization import FP8
from polyport_backends.triton.eight_bits import narrow, widen
from support.platforms import HAS_GPU, triton_platform

PLATFORM = triton_platform()
STORED = [torch.uint8, *[FP8] * (not HAS_GPU or "fp8" in PLATFORM.features)]
CODES = torch.arange(256, dtype=torch.uint8)


@triton.jit
def _convert(X, Y, CONVERSION: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(Y + at, CONVERSION(tl.load(X + at), Y.dtype.element_ty))


def convert(conversion, x, dtype):
    y = torch.empty_like(x, dtype=dtype, device=PLATFORM.device)
    _convert[(len(x) // 256,)](x.to(PLATFORM.device), y, conversion)
    return y.cpu()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize("dtype", PLATFORM.dtypes, ids=str)
@pytest.mark.parametrize("stored", STORED, ids=str)
def test_triton_widens_every_code_exactly(stored, dtype):
    assert_same(convert(widen, CODES.view(stored), dtype), CODES.view(FP8).to(dtype))


@pytest.mark.parametrize("stored", STORED, ids=str)
def test_triton_rounds_to_nearest_even_saturates_and_keeps_nan(stored):
    values = CODES.view(FP8).float()
    ties = (values + values.roll(1)) / 2
    beside_ties = [ties.nextafter(torch.tensor(limit)) for limit in (-torch.inf, torch.inf)]
    x = torch.cat([values, ties, *beside_ties, values * 1.3, values * 1e-6, values * 1e6, values * torch.inf])
    assert_same(convert(narrow, x, stored).view(FP8).float(), x.clamp(-448, 448).to(FP8).float())
