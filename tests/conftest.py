import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import polyport_platforms.cpu
from polyport.platform import Platform

pytest.register_assert_rewrite("support")
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

os.environ.setdefault("POLYPORT_CACHE_DIR", str(Path(__file__).parents[1] / ".polyport_cache"))
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined
    if find_spec("triton"):
        from support.interpreter import mend_interpreter

        mend_interpreter()
# A process for each tiny model would take most of the run. Isolation has tests of its own.
Platform.isolates_probes = False
# torch's threads crawl when test processes share cores. Ours must not, and an odd count shares tasks out unevenly.
torch.set_num_threads(1)
polyport_platforms.cpu.usable_cores = lambda: 3

_VENDORS = {"cuda": "nvidia", "npu": "ascend"}


def pytest_addoption(parser):
    parser.addoption("--platform", help="Run only this platform's tests.")
    parser.addoption("--device", default="cpu", help="The real device for test_on_device.py and for scenarios.")
    parser.addoption("--scenarios", type=int, help="How many test_features_together.py runs, in place of a quick few.")
    parser.addoption("--first-seed", type=int, default=0, help="The seed of the first of those.")
    parser.addoption(
        "--cases", choices=("cover", "all"), help="Of tests/kernels. A GPU runs all unless told otherwise."
    )
    parser.addoption("--update-support", action="store_true", help="Rewrite the table in docs/support.md.")


def pytest_collection_modifyitems(config, items):
    if platform := config.getoption("--platform"):
        items[:] = [item for item in items if _platform_of(item) == _VENDORS.get(platform, platform)]


def _platform_of(item):
    """Vendors' tests are named after them. Triton's count as NVIDIA's, and all the rest as the CPU's."""
    if item.path.parent.name == "vendors":
        return item.path.stem.split("_")[1]
    return "nvidia" if any(word in item.nodeid for word in ("gpu", "triton", "cuda")) else "cpu"


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Tiny random models that transformers builds and saves, each made once."""
    from support.tiny_models import Checkpoints

    return Checkpoints(tmp_path_factory.mktemp("models"))
