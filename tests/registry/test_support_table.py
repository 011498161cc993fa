"""docs/support.md is generated, and pins what each backend accepts. `pytest --update-support` rewrites it."""

import json
from pathlib import Path

import pytest
import torch

from polyport.conformance.kit import cases_of, support_table, supported
from polyport.registry.discovery import find_backends, open_platform
from polyport_backends.cpu.vectors import HAS_PAIR_PRODUCTS
from standins import amx, ascend, iluvatar, musa, nvidia, rocm, xpu
from support.platforms import InterpretedPlatform

PAGE = Path(__file__).parents[2] / "docs/support.md"
MARKER = "<!-- The tables below are generated. -->\n"
# What has passed the kit on a real chip: for each backend, "all", or the `features` of its report.
ON_HARDWARE = json.loads(Path(__file__).with_name("on_hardware.json").read_text())
VENDORS = {
    "fa3": (nvidia, "sm90", "fa3"),
    "fa4": (nvidia, "sm90 and sm100", "fa4"),
    "flashinfer": (nvidia, "sm90", "flashinfer"),
    "flashinfer_cudnn": (nvidia, "sm90", "flashinfer_cudnn"),
    "aiter": (rocm, "gfx942", "aiter"),
    "ascend": (ascend, "A2", "ascend"),
    "ascend (310P)": (ascend, "310P", "ascend"),
    "ixformer": (iluvatar, "CoreX", "ixformer"),
    "fastdeploy": (iluvatar, "CoreX", "fastdeploy"),
    "xpu": (xpu, "Intel GPU", "xpu"),
    "musa": (musa, "MP31", "musa"),
}


def marks(backend, platform):
    accepted = supported(cases_of(backend, platform, find_backends(platform)))
    proven = accepted if ON_HARDWARE.get(backend) == "all" else ON_HARDWARE.get(backend, ())
    return {feature: "H" if feature in proven else "E" for feature in accepted}


def emulated_marks(vendor, setup, backend):
    found = {}
    for each in setup.split(" and "):
        with vendor.SETUPS[each]():
            found |= marks(backend, open_platform(vendor.DEVICE))
    return found


@pytest.mark.skipif(not HAS_PAIR_PRODUCTS, reason="amx accepts nothing without AVX-512 BF16")
def test_the_page_is_what_the_backends_accept(request):
    gpu = InterpretedPlatform()
    gpu.dtypes = (torch.bfloat16, *gpu.dtypes)
    ours = {"triton": marks("triton", gpu), "cpu": marks("cpu", open_platform("cpu"))}
    ours |= {"amx": emulated_marks(amx, "AMX", "amx"), "sdpa": marks("sdpa", gpu)}
    columns = ours | {title: emulated_marks(*where) for title, where in VENDORS.items()}
    titles = list(columns)
    tables = "\n".join(support_table({title: columns[title] for title in half}) for half in (titles[:8], titles[8:]))
    page = PAGE.read_text().partition(MARKER)[0] + MARKER + "\n" + tables
    if request.config.getoption("--update-support"):
        PAGE.write_text(page)
    assert PAGE.read_text() == page
