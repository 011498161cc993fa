"""Left operands: rows of 32-bit words, in the form that this CPU multiplies fastest by the panel at hand.

A word is four int8 where the panel is int8 and the CPU has byte dot products, a pair of bfloat16 where the model is
bfloat16 and the CPU has those dot products, and otherwise one float32. Its elements are neighbours along the depth.
"""

import numpy as np
from llvmlite import ir
from numba import types

from polyport.quantization import SCHEMES
from polyport_backends.cpu.vectors import (
    BFLOAT16,
    FEATURES,
    FLOAT32,
    HAS_PAIR_PRODUCTS,
    INT8,
    LANES,
    Address,
    ahead,
    bytes_of,
    copy,
    int32s,
    lane_max,
    lane_sum,
    load,
    load_until,
    maximum,
    nearest_integer,
    retyped,
    store,
)
from polyport_platforms.cpu.native import Pointer, inlined, instruction

HAS_BYTE_PRODUCTS = "+avx512vnni" in FEATURES or "+avxvnni" in FEATURES
PITCH = 400
"""Words from one row to the next. An odd count of cache lines spreads rows over the cache."""
MOST_WORDS = 384
BYTE_BLOCK = 2 * LANES
"""The int8 values that share a scale, in an operand as in a weight."""
MOST_BYTES = 1024
BLOCK_SCALES, BLOCK_OFFSETS = MOST_BYTES // 4, MOST_BYTES // 4 + MOST_BYTES // BYTE_BLOCK
"""The words at which a row of int8 has each block's scale, and the int32 from which its sums start."""
BYTE_BIAS = 128
"""One side of a byte product must be unsigned, so weights are stored with this added."""
SUM_BIAS, _SUM_BIAS_BITS = 1.5 * 2**23, 0x4B400000
"""An integer that is added to the bits of this float32 is added to its value, so a block's sums need no conversion."""

assert SCHEMES["int8"].block == BYTE_BLOCK


def operand_element(like: types.Type, panel: types.Type) -> types.Type:
    if panel == INT8:
        return INT8 if HAS_BYTE_PRODUCTS else FLOAT32
    return BFLOAT16 if HAS_PAIR_PRODUCTS and like == BFLOAT16 else FLOAT32


def panel_group(like: types.Type, panel: types.Type) -> int:
    """How many neighbours along the depth lie together in a panel."""
    return 2 if panel == BFLOAT16 else 32 // operand_element(like, panel).bitwidth


@instruction(lambda words, like, panel: types.CPointer(operand_element(like.dtype, panel.dtype)))
def operand_for(builder: ir.IRBuilder, words: Pointer, like: Pointer, panel: Pointer) -> ir.Value:
    """The words, as a pointer to the elements that they hold."""
    element = operand_element(like.element, panel.element)
    return builder.bitcast(
        words.value, (ir.FloatType() if element == FLOAT32 else ir.IntType(element.bitwidth)).as_pointer()
    )


@inlined
def as_operand(words: Address, like: Address) -> Address:
    return operand_for(words, like, like)


@inlined
def per_word(like: Address) -> int:
    return 4 // bytes_of(as_operand(like, like))


@inlined
def copy_to_operand(source: Address, count: int, words: Address, like: Address) -> None:
    """Padded with zeros to whole vectors of words."""
    target, whole = as_operand(words, like), count - count % LANES
    for index in range(0, whole, LANES):
        copy(source, target, index)
    for index in range(whole, count + -count % (LANES * per_word(like)), LANES):
        store(target, index, load_until(source, index, count))


@inlined
def fill_operand(floats: Address, count: int, words: Address, first: int, like: Address, panel: Address) -> None:
    """Columns from `first` on, in whole blocks. With int8, what rounding loses is left in `floats`."""
    target = ahead(operand_for(words, like, panel), first)
    for index in range(0, count, BYTE_BLOCK):
        low, high = load(floats, index), load(floats, index + LANES)
        if bytes_of(target) == 1:
            peak = lane_max(maximum(maximum(low, 0 - low), maximum(high, 0 - high)))
            scale, block = max(peak * np.float32(1 / 127), np.float32(1e-30)), (first + index) // BYTE_BLOCK
            steps = nearest_integer(low * (np.float32(1) / scale)), nearest_integer(high * (np.float32(1) / scale))
            store(floats, index, low - steps[0] * scale)
            store(floats, index + LANES, high - steps[1] * scale)
            (low, high), total = steps, lane_sum(steps[0] + steps[1])
            words[BLOCK_SCALES + block] = scale + np.float32(0) * total  # a NaN must not vanish
            retyped(words, int32s(0))[BLOCK_OFFSETS + block] = _SUM_BIAS_BITS - BYTE_BIAS * int(total)
        store(target, index, low)
        store(target, index + LANES, high)
