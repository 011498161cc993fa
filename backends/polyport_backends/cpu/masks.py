"""Writing -inf over the tokens that a grammar rules out."""

from typing import NamedTuple

from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Tensors, TokenMask
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.cpu.kernel import NativeKernel, address
from polyport_backends.cpu.vectors import INFINITY, LANES, Address, at, int32s, int64s, store


class Masked(NamedTuple):
    logits: int
    indices: int
    masks: int
    vocabulary: int


def _mask_row(arguments: Address, index: int, scratch: Address, like: Address) -> None:
    a = arguments[0]
    own, size = int64s(a.indices)[index], a.vocabulary
    if own < 0:
        return
    row, words = at(a.logits, scratch, index * size), (size + 31) // 32
    for first in range(0, size, LANES):
        bits = int32s(a.masks)[own * words + first // 32] >> first % 32 & 0xFFFF
        if bits == 0 and first + LANES <= size:
            store(row, first, -INFINITY)
        elif bits != 0xFFFF:
            for token in range(first, min(first + LANES, size)):
                if not bits >> (token - first) & 1:
                    row[token] = -INFINITY


class MaskTokens(NativeKernel):
    claims = (Claim(TokenMask),)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._task = self.task(_mask_row, Masked)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        rows, vocabulary = tensors[0].shape
        self.team.run(self._task.call(rows, Masked._make((*map(address, tensors), vocabulary))))
        return (tensors[0],)
