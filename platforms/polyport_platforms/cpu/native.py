"""Compiling Python to native functions with Numba, and keeping the result on disk."""

import hashlib
import inspect
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, NamedTuple

import numba
from filelock import FileLock
from llvmlite import ir
from numba import types
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic

from polyport.disk_cache import cache_folder

I32, I64 = ir.IntType(32), ir.IntType(64)
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that only native code calls."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def outlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same, for one that is too large to copy into each caller. Left unsaid, inlining would be inherited."""
    return numba.njit(function, forceinline=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


class Pointer(NamedTuple):
    """LLVM does not tell the two 16-bit types apart, so instructions get Numba's element type too."""

    value: ir.Value
    element: types.Type


def instruction(returns: Any = types.none) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns `emit(builder, *operands)`, which writes LLVM IR, into something that native code can call.

    Integers arrive as i64 and floats as f32. `returns` is a Numba type, or a function of the operands' types.
    """

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            result = emit(
                builder, *(as_operand(context, builder, *pair) for pair in zip(values, signature.args, strict=True))
            )
            return context.get_dummy_value() if result is None else result

        @wraps(emit)
        def typed(_: Any, *operands: Any) -> Any:
            result = returns if isinstance(returns, types.Type) else returns(*operands)
            return result(*operands), lower

        return intrinsic(typed)

    return decorate


def as_operand(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: Any) -> Any:
    if isinstance(kind, types.CPointer):
        return Pointer(value, kind.dtype)
    for family, plain in ((types.Integer, types.int64), (types.Float, types.float32)):
        if isinstance(kind, family):
            return context.cast(builder, value, kind, plain)
    return value


def call_external(builder: ir.IRBuilder, name: str, returns: ir.Type, *operands: ir.Value, **options: Any) -> ir.Value:
    """An LLVM intrinsic, or a function of the C library."""
    signature = ir.FunctionType(returns, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, operands, **options)


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value, locality: int = 3, to_write: bool = False) -> None:
    line = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    call_external(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(to_write)), I32(locality), I32(1))


@instruction()
def prefetch_to_write(builder: ir.IRBuilder, pointer: Pointer, index: ir.Value) -> None:
    """Takes the line from any other core that has it."""
    emit_prefetch(builder, builder.gep(pointer.value, [index]), to_write=True)


@instruction(types.int64)
def fetch_add(builder: ir.IRBuilder, words: Pointer, index: ir.Value, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", builder.gep(words.value, [index]), amount, "seq_cst")


@cache
def compile_function(function: Callable[..., Any], signature: Any) -> Any:
    """A C function. Numba notices edits only to the function's own file, so the folder is named after all sources."""
    compile_with = lambda **options: numba.cfunc(signature, **_OPTIONS, **options)(function)  # noqa: E731
    folder = cache_folder("numba") / _digest(_source_folders(function)) / function.__name__
    previous = numba.config.CACHE_DIR
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # were it read-only, Numba would write beside our sources
        numba.config.CACHE_DIR = str(folder)
        with FileLock(folder.with_suffix(".lock")), _emptied_if_changed(folder):
            with suppress(Exception):
                return compile_with(cache=True)
            shutil.rmtree(folder)  # damaged
            return compile_with(cache=True)
    except OSError:
        return compile_with()
    finally:
        numba.config.CACHE_DIR = previous


@contextmanager
def _emptied_if_changed(folder: Path) -> Iterator[None]:
    """Numba would load damaged machine code as it is."""

    def checksum() -> bytes:
        return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.rglob("*.nb[ci]")))).digest()

    recorded = folder.with_suffix(".sha256")
    if not recorded.exists() or recorded.read_bytes() != checksum():
        shutil.rmtree(folder)
    yield
    recorded.write_bytes(checksum())


def _source_folders(function: Callable[..., Any]) -> frozenset[Path]:
    """Its own, and those of the native functions that its module imports."""
    used = [each.py_func for each in function.__globals__.values() if isinstance(each, Dispatcher)]
    return frozenset(Path(inspect.getfile(each)).parent for each in (function, *used))


@cache
def _digest(folders: frozenset[Path]) -> str:
    sources = sorted({Path(__file__), *(source for folder in folders for source in folder.glob("*.py"))})
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]


HEADER_WORDS = 5
SIZE, FUNCTION, TASKS, STREAM, STREAM_STEP = range(HEADER_WORDS)
"""What comes before the arguments in the record of a call."""


class Task:
    """A native function `(arguments, task index, scratch, like[, stored])`, of which a team runs many at once.

    `arguments` points to a NamedTuple of ints, floats and such tuples. `scratch` points to float32 that belong to the
    thread, and `scratch[-1]` is 0 when it takes its first task of a call. `like` and `stored` are null pointers: only
    their types matter, which select the variant that is compiled.
    """

    def __init__(self, function: Callable[..., Any], arguments: Any, *elements: types.Type) -> None:
        record, codes = _record(arguments)
        parameters = types.CPointer(record), types.int64, *map(types.CPointer, (types.float32, *elements))
        self._address = compile_function(function, types.void(*parameters)).address
        self._format = struct.Struct("q" * HEADER_WORDS + codes)

    def call(self, tasks: int, arguments: tuple[Any, ...], stream: tuple[int, int] = (0, 0)) -> bytes:
        """The record that a team runs. Nested arguments are laid end to end.

        If the tasks read some memory in order, `stream` gives its address and the bytes of each, to be fetched early.
        """
        return self._format.pack(self._format.size // 8, self._address, tasks, *stream, *arguments)


def _record(kind: Any) -> tuple[types.Type, str]:
    """Numba's type for an argument, and `struct`'s codes."""
    if kind in (int, float):
        return (types.int64, "q") if kind is int else (types.float64, "d")
    members, codes = zip(*map(_record, kind.__annotations__.values()), strict=True)
    return types.BaseTuple.from_types(members, kind), "".join(codes)
