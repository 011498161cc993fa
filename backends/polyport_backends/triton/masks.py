"""Writing -inf over the tokens that a grammar rules out. The logits are never read."""

import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Tensors, TokenMask
from polyport.registry.kernel import Claim, Steps
from polyport_backends.triton.launch import TritonKernel, ceil_div


@triton.jit
def _mask_block(
    LOGITS: tl.tensor, INDICES: tl.tensor, MASKS: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    blocks: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // blocks
    tokens = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(INDICES + row)
    if index >= 0:
        words = tl.load(MASKS + index * ((VOCABULARY + 31) // 32) + tokens // 32, tokens < VOCABULARY, -1)
        tl.store(LOGITS + row.to(tl.int64) * VOCABULARY + tokens, -float("inf"), (words >> (tokens % 32)) & 1 == 0)


class MaskTokens(TritonKernel):
    claims = (Claim(TokenMask),)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        (rows, vocabulary), block = tensors[0].shape, 2048
        _mask_block[(rows * ceil_div(vocabulary, block),)](*tensors, vocabulary, block)
        return (tensors[0],)
