"""AMX's instructions, for CPUs that lack them. Compiled code calls back into these."""

import ctypes
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from llvmlite import binding, ir

import polyport_platforms.cpu
from polyport_platforms.cpu import native
from standins.common import require

_thread = threading.local()
STATE = SimpleNamespace(calls=Counter(), faults=[])


def _memory(address, rows, row_bytes, stride):
    flat = np.ctypeslib.as_array((ctypes.c_uint8 * ((rows - 1) * stride + row_bytes)).from_address(address))
    return np.lib.stride_tricks.as_strided(flat, (rows, row_bytes), (stride, 1))


def _tile(number):
    require(number in getattr(_thread, "tiles", {}), f"tile {number} is not configured on this thread")
    return _thread.tiles[number]


def ldtilecfg(address):
    config = _memory(address, 1, 64, 64)[0].copy()
    widths, heights = config[16:32].view(np.uint16), config[48:56]
    require(
        config[0] == 1 and not (config[1:16].any() or config[32:48].any() or config[56:].any()), "bad configuration"
    )
    require(widths.max() <= 64 and heights.max() <= 16, "a tile is too large")
    _thread.tiles = {
        n: np.zeros(shape, np.uint8) for n, shape in enumerate(zip(heights, widths, strict=True)) if all(shape)
    }


def tilerelease():
    _thread.tiles = {}


def tilezero(number):
    _tile(number)[:] = 0


def tileloadd64(number, address, stride):
    _tile(number)[:] = _memory(address, *_tile(number).shape, stride)


def tilestored64(number, address, stride):
    _memory(address, *_tile(number).shape, stride)[:] = _tile(number)


def tdpbf16ps(sums, left, right):
    require(len({sums, left, right}) == 3, "the three tiles must differ")
    a, b = ((_tile(n).view(np.uint16).astype(np.uint32) << 16).view(np.float32) for n in (left, right))
    with np.errstate(all="ignore"):
        _tile(sums).view(np.float32)[:] += a @ b.reshape(len(b), -1, 2).transpose(0, 2, 1).reshape(2 * len(b), -1)


def tdpbsud(sums, left, right):
    """Signed bytes on the left, unsigned on the right, and int32 sums."""
    require(len({sums, left, right}) == 3, "the three tiles must differ")
    a, b, c = _tile(left).view(np.int8).astype(np.int32), _tile(right).astype(np.int32), _tile(sums).view(np.int32)
    require((len(c), a.shape[1], 4 * c.shape[1]) == (len(a), 4 * len(b), b.shape[1]), "the tiles' shapes do not agree")
    c += a @ b.reshape(len(b), -1, 4).transpose(0, 2, 1).reshape(4 * len(b), -1)


def _callback(function):
    def guarded(*operands):
        STATE.calls[function.__name__] += 1
        try:
            function(*operands)
        except Exception as error:  # it cannot pass through compiled code
            STATE.faults.append(error)

    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * function.__code__.co_argcount)(guarded)


_CALLBACKS = {
    f.__name__: _callback(f) for f in (ldtilecfg, tilerelease, tilezero, tileloadd64, tilestored64, tdpbf16ps, tdpbsud)
}


def _emit(builder, name, *operands):
    words = [native.I64(x) if isinstance(x, int) else x for x in operands]
    words = [x if x.type == native.I64 else builder.ptrtoint(x, native.I64) for x in words]
    binding.add_symbol(f"emulated_{name}", ctypes.cast(_CALLBACKS[name], ctypes.c_void_p).value)
    native.call_external(builder, f"emulated_{name}", ir.VoidType(), *words)


@contextmanager
def emulated():
    """On a CPU with AMX, this changes nothing."""
    from polyport_backends.amx import tiles

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        if not polyport_platforms.cpu.tiles_granted():
            patch.setenv("POLYPORT_CACHE_DIR", folder)  # emulated code must never reach the real cache
            patch.setattr(tiles, "emit", _emit)
            patch.setattr(polyport_platforms.cpu, "tiles_granted", lambda: True)
        yield STATE
        assert not STATE.faults


DEVICE = "cpu"
SETUPS = {"AMX": emulated}
