"""Products of a few rows with their adapters fused in."""

from typing import Any

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Keep, LowRank, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.triton.launch import TritonKernel, power_of_two, weight_of
from polyport_backends.triton.lora_rows import RANKS, Adapted, bank_arguments, bounds_of, expand_rows, shrink_rows
from polyport_backends.triton.products import EPILOGUE, LINEAR, SkinnyProduct, VectorProduct
from polyport_backends.triton.ragged import tile_count

_ADAPTED = (Claim(Keep), LINEAR, Claim(LowRank, "float32_output"), *EPILOGUE)
_EXPANDED_AT_ONCE = 1024


class _Shrinking(TritonKernel):
    def _prepare(self, low_rank: LowRank) -> None:
        self.adapted, self.bounds = Adapted.of(low_rank), bounds_of(low_rank, self.platform.device)

    def _shrink(
        self, batch: Batch, steps: Steps, x: Tensor, norm: Any, holds_back: bool
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """x A', and the arguments that say where B is."""
        shape, (rows, depth) = self.adapted, x.shape
        places = *bank_arguments(steps[-3].bank), batch.adapters.of(rows).slots
        small = x.new_empty((rows, shape.parts, shape.max_rank), dtype=torch.float32)
        shrink_rows[RANKS.value, shape.parts, rows](
            x, weight_of(norm), *places, small, norm and norm.op, shape, min(power_of_two(depth), 1024), holds_back,
            **self.launch,
        )  # fmt: skip
        return small, (*places, self.bounds)


class AdaptedVectorProduct(_Shrinking, VectorProduct):
    """Each program of the product expands its own few columns."""

    claims = (VectorProduct.claims[0], *_ADAPTED)

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._prepare(ops[-3])

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        small, places = self._shrink(plan, steps, tensors[-1], steps[0], holds_back=False)
        return self.multiply(steps, tensors, (small, *places, self.adapted))


class AdaptedSkinnyProduct(_Shrinking, SkinnyProduct):
    """The adapters' two kernels run beside the product, which needs their result only at its end."""

    claims = _ADAPTED

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._prepare(ops[-3])

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        shape, x = self.adapted, tensors[-1]
        small, places = self._shrink(plan, steps, x, None, holds_back=True)
        terms = x.new_empty((x.shape[0], 2, shape.width), dtype=self.linear.output_dtype)
        expand_rows[tile_count(shape.width, shape.parts, _EXPANDED_AT_ONCE), x.shape[0]](
            small, *places, terms, shape, _EXPANDED_AT_ONCE, **self.launch
        )
        return self.multiply(steps, tensors, terms)
