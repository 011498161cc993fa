"""Sixteen float32 lanes as a Numba type. LLVM maps them onto whatever registers the CPU has.

Arithmetic operators work on vectors, and between a vector and a number. Memory is reached through typed pointers,
and `load` and `store` convert from and to whichever type a pointer has.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from polyport_platforms.cpu.native import (
    I32,
    I64,
    Pointer,
    as_operand,
    call_external,
    emit_prefetch,
    inlined,
    instruction,
    outlined,
)

FEATURES = (
    binding.get_host_cpu_features().flatten() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
).split(",")
BFLOAT16, FLOAT16, FLOAT32 = types.uint16, types.int16, types.float32
"""Numba has no 16-bit floats on the CPU, so pointers to them are told apart by sign."""
INT8, FLOAT8 = types.int8, types.uint8
FLOAT8_UNIT = 256.0
"""An e4m3 number is loaded and stored as this many times smaller, which makes its bits those of a float16."""
HAS_PAIR_PRODUCTS = "+avx512bf16" in FEATURES
LANES = 16
FLOATS, INTS, SHORTS, BYTES = (ir.VectorType(each, LANES) for each in (ir.FloatType(), *map(ir.IntType, (32, 16, 8))))
LOG2_E = 1.4426950408889634
INFINITY = float("inf")

Vector = Any
Address = Any
"""A typed pointer in native code."""


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("float32x16")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


class _Bfloat16Type(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat16Type)

    def __hash__(self) -> int:
        return hash(_Bfloat16Type)


PAIRS = ir.VectorType(_Bfloat16Type(), 2 * LANES)


def spread(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The scalar in every lane."""
    lanes = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(lanes, value, I32(0)), lanes, INTS([0] * LANES))


def _as_vector(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    if value.type == FLOATS:
        return value
    return spread(builder, builder.sitofp(value, ir.FloatType()) if value.type == I64 else value)


def _define_operator(python_operator: Callable[..., Any], name: str) -> None:
    type_callable(python_operator)(lambda _: lambda a, b: VECTOR if VECTOR in (a, b) else None)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        operands = (as_operand(context, builder, *pair) for pair in zip(values, signature.args, strict=True))
        return getattr(builder, name)(*(_as_vector(builder, each) for each in operands), flags=["contract"])

    for kinds in ((VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR)):
        lower_builtin(python_operator, *kinds)(lower)


for _python, _llvm in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_operator(getattr(operator, _python), _llvm)
    _define_operator(getattr(operator, f"i{_python}"), _llvm)


# Memory


@instruction(lambda address, like, index: like)
def at(builder: ir.IRBuilder, address: ir.Value, like: Pointer, index: ir.Value) -> ir.Value:
    """Element `index` of the array at an integer address, as a pointer of the same type as `like`."""
    return builder.gep(builder.inttoptr(address, like.value.type), [index])


@instruction(lambda pointer, index: pointer)
def ahead(builder: ir.IRBuilder, pointer: Pointer, index: ir.Value) -> ir.Value:
    return builder.gep(pointer.value, [index])


@instruction(types.CPointer(types.int32))
def int32s(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I32.as_pointer())


@instruction(types.CPointer(types.int64))
def int64s(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


@instruction(lambda pointer, like: like)
def retyped(builder: ir.IRBuilder, pointer: Pointer, like: Pointer) -> ir.Value:
    return builder.bitcast(pointer.value, like.value.type)


@instruction(types.int64)
def bytes_of(builder: ir.IRBuilder, pointer: Pointer) -> ir.Value:
    """Of one element. It is a constant, so a branch on it costs nothing."""
    return I64(pointer.element.bitwidth // 8)


@instruction()
def prefetch(builder: ir.IRBuilder, pointer: Pointer, index: ir.Value) -> None:
    emit_prefetch(builder, builder.gep(pointer.value, [index]))


def _stored(builder: ir.IRBuilder, pointer: Pointer, index: ir.Value) -> ir.Value:
    kind = ir.VectorType(pointer.value.type.pointee, LANES)
    return builder.bitcast(builder.gep(pointer.value, [index]), kind.as_pointer())


def emit_load(builder: ir.IRBuilder, pointer: Pointer, index: ir.Value) -> ir.Value:
    return _widened(builder, builder.load(_stored(builder, pointer, index), align=1), pointer.element)


def emit_float8_as_halves(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    shorts = ir.VectorType(ir.IntType(16), bits.type.count)
    return builder.and_(builder.shl(builder.sext(bits, shorts), shorts(7)), shorts(~0x4000))


def _widened(builder: ir.IRBuilder, bits: ir.Value, element: types.Type) -> ir.Value:
    if element == INT8:
        return builder.sitofp(bits, FLOATS)
    if element == FLOAT8:
        return _widened(builder, emit_float8_as_halves(builder, bits), FLOAT16)
    if element == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(bits, INTS), INTS(16)), FLOATS)
    if element == FLOAT16:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    return bits


def _rounded_to_bfloat16(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """In the upper half of each lane, with ties to even."""
    bits = builder.bitcast(x, INTS)
    odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    return builder.add(bits, builder.add(odd, INTS(0x7FFF)))


@instruction(VECTOR)
def load(builder: ir.IRBuilder, pointer: Pointer, index: ir.Value) -> ir.Value:
    return emit_load(builder, pointer, index)


def emit_bfloat16s(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """One after the other. Only with `HAS_PAIR_PRODUCTS`."""
    return call_external(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", PAIRS, second, first)


def _rounded_to_float8(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Clamped to its range. Adding a number 2**20 times larger rounds to three bits of mantissa, with ties to even."""
    size, largest = call_external(builder, "llvm.fabs.v16f32", FLOATS, x), FLOATS(448 / FLOAT8_UNIT)
    size = builder.select(builder.fcmp_ordered("<", size, largest), size, largest)
    normal = builder.select(builder.fcmp_ordered("<", size, FLOATS(2.0**-14)), FLOATS(2.0**-14), size)
    large = builder.add(builder.and_(builder.bitcast(normal, INTS), INTS(0x7F800000)), INTS(20 << 23))
    size = builder.fsub(builder.fadd(size, builder.bitcast(large, FLOATS)), builder.bitcast(large, FLOATS))
    sign = builder.and_(builder.trunc(builder.lshr(builder.bitcast(x, INTS), INTS(24)), BYTES), BYTES(-0x80))
    return builder.or_(sign, builder.trunc(builder.lshr(_narrowed(builder, size, FLOAT16), SHORTS(7)), BYTES))


def _narrowed(builder: ir.IRBuilder, x: ir.Value, element: types.Type) -> ir.Value:
    if element == BFLOAT16 and HAS_PAIR_PRODUCTS:
        halves = ir.VectorType(PAIRS.element, LANES)
        return builder.bitcast(call_external(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", halves, x), SHORTS)
    if element == BFLOAT16:
        return builder.trunc(builder.lshr(_rounded_to_bfloat16(builder, x), INTS(16)), SHORTS)
    if element == FLOAT16:
        return builder.bitcast(builder.fptrunc(x, ir.VectorType(ir.HalfType(), LANES)), SHORTS)
    if element == INT8:
        return builder.trunc(builder.fptosi(x, INTS), BYTES)
    return _rounded_to_float8(builder, x) if element == FLOAT8 else x


def _emit_store(builder: ir.IRBuilder, pointer: Pointer, index: ir.Value, x: ir.Value) -> None:
    builder.store(
        _narrowed(builder, _as_vector(builder, x), pointer.element), _stored(builder, pointer, index), align=1
    )


@instruction()
def store(builder: ir.IRBuilder, pointer: Pointer, index: ir.Value, x: ir.Value) -> None:
    _emit_store(builder, pointer, index, x)


@instruction()
def stream(builder: ir.IRBuilder, floats: Pointer, index: ir.Value, x: ir.Value) -> None:
    """Store a whole, aligned cache line without reading it first, or keeping it in the cache."""
    stored = builder.store(x, _stored(builder, floats, index), align=4 * LANES)
    stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@instruction(lambda like: like)
def _spare_lanes(builder: ir.IRBuilder, like: Pointer) -> ir.Value:
    with builder.goto_entry_block():
        return builder.alloca(like.value.type.pointee, LANES)


@outlined
def _load_tail(pointer: Address, index: int, stop: int) -> Vector:
    lanes = _spare_lanes(pointer)
    store(lanes, 0, 0.0)
    for lane in range(stop - index):
        lanes[lane] = pointer[index + lane]
    return load(lanes, 0)


@outlined
def _store_tail(pointer: Address, index: int, stop: int, x: Vector) -> None:
    lanes = _spare_lanes(pointer)
    store(lanes, 0, x)
    for lane in range(stop - index):
        pointer[index + lane] = lanes[lane]


@inlined
def load_until(pointer: Address, index: int, stop: int) -> Vector:
    """Elements from `stop` on are not touched, and read as 0."""
    return load(pointer, index) if index + LANES <= stop else _load_tail(pointer, index, stop)


@inlined
def store_until(pointer: Address, index: int, stop: int, x: Vector) -> None:
    if index + LANES <= stop:
        store(pointer, index, x)
    else:
        _store_tail(pointer, index, stop, x)


@instruction(FLOAT32)
def scalar(builder: ir.IRBuilder, pointer: Pointer, index: ir.Value) -> ir.Value:
    """One element, as float32."""
    bits = spread(builder, builder.load(builder.gep(pointer.value, [index])))
    return builder.extract_element(_widened(builder, bits, pointer.element), I32(0))


@instruction()
def copy(builder: ir.IRBuilder, source: Pointer, target: Pointer, index: ir.Value) -> None:
    """A vector, which is converted only if the types differ."""
    if source.element == target.element:
        builder.store(builder.load(_stored(builder, source, index), align=1), _stored(builder, target, index), align=1)
    else:
        _emit_store(builder, target, index, emit_load(builder, source, index))


# Lanes


@instruction(VECTOR)
def splat(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _as_vector(builder, x)


@instruction(VECTOR)
def lane_numbers(builder: ir.IRBuilder) -> ir.Value:
    return FLOATS(list(map(float, range(LANES))))


@instruction(VECTOR)
def if_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    a, b, then, otherwise = (_as_vector(builder, each) for each in (a, b, then, otherwise))
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@inlined
def maximum(a: Vector, b: Vector) -> Vector:
    """A NaN in `a` passes through, and one in `b` is dropped."""
    return if_less(a, b, b, a)


@instruction(VECTOR)
def sqrt(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call_external(builder, "llvm.sqrt.v16f32", FLOATS, x)


@instruction(FLOAT32)
def lane_sum(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    zero = ir.FloatType()(0)
    return call_external(builder, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), zero, x, fastmath=["reassoc"])


@instruction(FLOAT32)
def lane_max(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call_external(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), x, fastmath=["nnan"])


@instruction(VECTOR)
def bfloat16_pairs(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Each lane holds the bits of two bfloat16."""
    if not HAS_PAIR_PRODUCTS:  # no operand then holds pairs
        return first
    both = emit_bfloat16s(builder, first, second)
    order = ir.VectorType(I32, 2 * LANES)([lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)])
    return builder.bitcast(builder.shuffle_vector(both, both, order), FLOATS)


def _evens_and_odds(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[list[ir.Value]]:
    """For each two rows, their even lanes and their odd lanes."""
    picks = [INTS(list(range(parity, 2 * LANES, 2))) for parity in (0, 1)]
    return [[builder.shuffle_vector(a, b, pick) for a, b in zip(rows[::2], rows[1::2], strict=True)] for pick in picks]


def emit_row_sums(builder: ir.IRBuilder, rows: list[ir.Value]) -> ir.Value:
    """Lane i is the sum of the i-th of 16 vectors."""
    while len(rows) > 1:
        rows = list(map(builder.fadd, *_evens_and_odds(builder, rows)))
    return rows[0]


@instruction()
def transpose(
    builder: ir.IRBuilder, source: Pointer, source_stride: ir.Value, target: Pointer, target_stride: ir.Value
) -> None:
    """A 16 by 16 square of 32-bit words."""
    rows = [emit_load(builder, source, builder.mul(source_stride, I64(row))) for row in range(LANES)]
    for _ in range(4):
        evens, odds = _evens_and_odds(builder, rows)
        rows = evens + odds
    for row, value in enumerate(rows):
        builder.store(value, _stored(builder, target, builder.mul(target_stride, I64(row))), align=4)


# Functions


@instruction(VECTOR)
def nearest_integer(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call_external(builder, "llvm.rint.v16f32", FLOATS, x)


@instruction(VECTOR)
def _power_of_two(builder: ir.IRBuilder, whole: ir.Value) -> ir.Value:
    """0 at -127."""
    exponent = builder.bitcast(builder.fadd(whole, FLOATS(2.0**23 + 127)), INTS)
    return builder.bitcast(builder.shl(exponent, INTS(23)), FLOATS)


@inlined
def exp2(x: Vector) -> Vector:
    """Within 2e-7 of its size. Exactly 0 below -126.5, so that no slow subnormal number arises from -inf."""
    x = if_less(127.0, x, 127.0, maximum(x, -127.0))
    whole = nearest_integer(x)
    t = (x - whole) * (1 / LOG2_E)
    series = 1 + t * (1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * (1 / 720))))))
    return series * _power_of_two(whole)


@inlined
def rough_exp2(x: Vector) -> Vector:
    """For x up to 0, within 1e-4 of its size: enough for a softmax in 16 bits."""
    x = maximum(x, -127.0)
    whole = nearest_integer(x)
    t = x - whole
    return (1 + t * (0.69328293 + t * (0.24221096 + t * 0.05500893))) * _power_of_two(whole)


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp2(x * -LOG2_E))


@inlined
def tanh(x: Vector) -> Vector:
    # The series near 0, where the difference would cancel.
    return if_less(x * x, 0.0025, x - x * x * x * (1 / 3), 2 * sigmoid(2 * x) - 1)
