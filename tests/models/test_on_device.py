"""A tiny Llama on whatever `--device` names: by its defaults, and with each of its backends."""

from polyport.registry.discovery import find_backends, open_platform
from support.vendor_checks import assert_llama_matches


def pytest_generate_tests(metafunc):
    device = metafunc.config.getoption("--device")
    backends = [None, *find_backends(open_platform(device)).kernels]
    metafunc.parametrize(("device", "backend"), [(device, each) for each in backends])


def test_llama(checkpoints, device, backend):
    dtype = "bfloat16" if backend == "amx" else "float16"
    assert f"Platform {device.partition(':')[0]}" in assert_llama_matches(checkpoints, device, backend, dtype)
