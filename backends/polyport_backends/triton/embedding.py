"""Rows of a table. torch copies a few rows one after another, and would take several launches to decode 8 bits."""

import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Embedding, Tensors
from polyport.registry.kernel import Claim, Steps
from polyport_backends.triton.eight_bits import matrix_of, row_scales, scale_block, widen
from polyport_backends.triton.launch import TritonKernel, await_inputs, ceil_div, let_next_start

_COLUMNS = tl.constexpr(1024)


@triton.jit(do_not_specialize_on_alignment=["TOKENS"])
def _look_up(
    TOKENS: tl.tensor, TABLE: tl.tensor, SCALES: tl.tensor, Y: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    await_inputs(EARLY)
    token = tl.load(TOKENS + row).to(tl.int64)
    y = tl.load(TABLE + token * WIDTH + columns, columns < WIDTH)
    if SCALES is not None:
        y = widen(y, tl.float32) * row_scales(SCALES, token, columns, WIDTH, BLOCK)
    tl.store(Y + row * WIDTH + columns, y, columns < WIDTH)


class LookUp(TritonKernel):
    claims = (Claim(Embedding, "quantization"),)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [op], [tokens] = self.ops, tensors
        y = tokens.new_empty((len(tokens), op.width), dtype=op.dtype)
        _look_up[len(tokens), ceil_div(op.width, _COLUMNS.value)](
            tokens.contiguous(), *matrix_of(steps[0], self.platform), y, op.width, scale_block(op), **self.launch
        )
        return (y,)
