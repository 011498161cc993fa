"""Norms and the gated activation."""

from collections.abc import Iterator

import torch_npu
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Add, GatedActivation, HeadNorm, Keep, Norm, Tensors
from polyport.registry.kernel import Claim, Steps
from polyport_backends.ascend.kernel import AscendKernel
from polyport_platforms.npu import Chip


class _Rms(AscendKernel):
    @classmethod
    def further_objections(cls, op: Norm | HeadNorm, chip: Chip) -> Iterator[str]:
        if op.offset not in ((0, 1) if chip in (Chip.A2, Chip.A3) else (0,)):
            yield f"has no offset of {op.offset} on this chip"
        if chip is Chip.P310 and (op.width if isinstance(op, Norm) else op.head_dim) < 16:
            yield "needs at least 16 channels on this chip"

    def _normalise(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.op.offset:
            return torch_npu.npu_gemma_rms_norm(x.contiguous(), weight, self.op.eps)[0]
        return torch_npu.npu_rms_norm(x, weight, self.op.eps)[0]


class RmsNorm(_Rms):
    claims = (Claim(Norm, "offset"),)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        return (self._normalise(tensors[0], steps[0].tensor("weight")),)


class HeadRmsNorm(_Rms):
    claims = (Claim(HeadNorm, "offset"),)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [step], (q, k, v) = steps, tensors
        return self._normalise(q, step.tensor("q")), self._normalise(k, step.tensor("k")), v


class AddRmsNorm(_Rms):
    """The end of one block and the start of the next."""

    claims = (Claim(Add), Claim(Keep), Claim(Norm))

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        normalised, _, total = torch_npu.npu_add_rms_norm(*tensors, steps[-1].tensor("weight"), self.op.eps)
        return total, normalised


class SwiGlu(AscendKernel):
    claims = (Claim(GatedActivation),)

    @classmethod
    def further_objections(cls, op: GatedActivation, chip: Chip) -> Iterator[str]:
        if chip is Chip.P310 and op.width % 16:
            yield "needs width to be a multiple of 16 on this chip"

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        return (torch_npu.npu_swiglu(tensors[0]),)
