"""The DLPack bridge against real Paddle, on the CPU. Run as a script, this file makes the checks."""

import gc
import os
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import polyport_backends
from polyport.disk_cache import cache_folder

REQUIREMENT = "paddlepaddle==3.3.1"


@pytest.mark.wheels
def test_bridge():
    """In a process of its own, since Paddle brings its own NumPy and threading libraries."""
    folder = cache_folder("test-wheels") / f"{REQUIREMENT}-installed"
    if not (folder / "paddle").exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, REQUIREMENT], check=True)
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run([sys.executable, "-P", __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def check_memory_is_shared(paddle, call_shared, dtype):
    """Axes of size 1 matter: Paddle would copy a cache that it took for strided, and lose the write."""
    pool = torch.empty_permuted((3, 16, 1, 8), (0, 2, 1, 3), dtype=dtype).zero_().transpose(1, 2)
    row = torch.arange(24).view(3, 8).to(dtype)[1:2]
    addresses = []

    def operator(x, *, cache, same, setting):
        assert (same is x, setting) == (True, 7)
        assert (x.data_ptr(), cache.data_ptr()) == (row.data_ptr(), pool.data_ptr())
        assert x.is_contiguous() and cache.is_contiguous()
        assert (list(x.strides), list(cache.strides)) == ([8, 1], [128, 128, 8, 1])
        paddle.assign(paddle.ones(cache.shape).astype(cache.dtype), cache)
        result = x.clone()
        addresses.append(result.data_ptr())
        return result

    result = call_shared(operator, row, cache=pool, same=row, setting=7)
    gc.collect()
    assert [result.data_ptr()] == addresses
    assert torch.equal(result, row)
    assert pool.eq(1).all()


def check_nothing_leaks(call_shared):
    lent = torch.ones(4)
    memory = weakref.ref(lent.untyped_storage())
    for _ in range(2):
        call_shared(lambda q, k, v: q + k + v, lent, k=lent, v=lent)
    del lent
    gc.collect()
    assert memory() is None


def main():
    import paddle

    # By path, since its package imports FastDeploy.
    call_shared = runpy.run_path(Path(polyport_backends.__file__).parent / "fastdeploy" / "bridge.py")["call_shared"]
    with torch.inference_mode():
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.int32):
            check_memory_is_shared(paddle, call_shared, dtype)
        check_nothing_leaks(call_shared)
    assert hasattr(paddle.base.core.CustomDeviceStream, "raw_stream")
    assert hasattr(paddle.to_tensor(1).place, "is_custom_place")


if __name__ == "__main__":
    main()
