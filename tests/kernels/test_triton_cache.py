"""Triton's own cache folder, read-only or damaged. Kernels are compiled for a GPU, and none runs."""

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

import polyport_backends.triton  # noqa: F401 (it brings the manager)


def store_one(OUT):
    tl.store(OUT, 1)


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    source = ASTSource(JITFunction(store_one), {"OUT": "*i32"})
    return lambda: triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.parametrize("damaged", ["*.cubin", "store_one.json", "__grp__*.json", "*"])
def test_a_damaged_entry_is_compiled_again(compiled, tmp_path, damaged):
    expected = compiled()
    for file in tmp_path.glob(f"cache/*/{damaged}"):
        file.write_bytes(file.read_bytes()[:9])
    assert compiled() == expected
    [mended] = tmp_path.glob("cache/*/*.cubin")
    written = mended.stat().st_mtime_ns
    assert (compiled(), mended.stat().st_mtime_ns) == (expected, written)


def test_a_folder_that_cannot_be_written_does_no_harm(compiled, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert compiled().startswith(b"\x7fELF")
