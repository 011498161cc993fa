"""Triton's cache of compiled kernels, made to bear a folder that is read-only or damaged."""

import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager

_CHECKSUM = ".crc"


class CheckedCache(FileCacheManager):
    """A file that fails its checksum is compiled again. One that has none is another program's, and is trusted."""

    def __init__(self, key: str, **purpose: bool) -> None:
        with suppress(OSError):  # it could not make its folder
            super().__init__(key, **purpose)

    def get_file(self, filename: str) -> str | None:
        path = super().get_file(filename)
        return path if path and _is_intact(path) else None

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename) if self.get_file(f"__grp__{filename}") else None
        return group if group and filename in group and all(map(_is_intact, group.values())) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        data = data if isinstance(data, bytes) else str(data).encode()
        try:
            super().put(_checksum(data), filename + _CHECKSUM)
            return super().put(data, filename)
        except OSError:
            file = Path(mkdtemp(dir=_spare_folder().name), filename)
            file.write_bytes(data)
            return str(file)


def use_checked_cache() -> None:
    """Unless the user has chosen a manager of their own."""
    triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or CheckedCache


def _checksum(data: bytes) -> bytes:
    return b"%d" % zlib.crc32(data)


def _is_intact(path: str) -> bool:
    with suppress(OSError):
        data, recorded = Path(path).read_bytes(), Path(path + _CHECKSUM)
        return not recorded.exists() or recorded.read_bytes() == _checksum(data)
    return False


@cache
def _spare_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="polyport-triton-")
