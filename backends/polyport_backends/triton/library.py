"""What torch's own kernels already do as fast as the device can."""

import torch
from torch import Tensor

from polyport.batch import Batch
from polyport.ops import Add, Linear, Tensors
from polyport.registry.kernel import DEVICE_GRAPH, Claim, Kernel, Steps
from polyport.registry.reference import Reference
from polyport_backends.triton.launch import may_overwrite


class LibraryProduct(Kernel):
    """cuBLAS or its like, accumulating straight into the residual."""

    claims = (Claim(Linear, "bias", "scale", "float32_output"), Claim(Add, optional=True))
    recorded_by = frozenset({DEVICE_GRAPH})

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        linear, add = self.ops
        x, weight, bias = tensors[-1], steps[0].tensor("weight").T, steps[0].tensor("bias")
        if add:
            residual = tensors[0] if may_overwrite(tensors[0], x) else tensors[0].clone()
            y = residual.addmm_(x, weight, alpha=linear.scale)
            return (y if bias is None else y.add_(bias, alpha=linear.scale),)
        if linear.output_dtype != linear.dtype and "float32_products" in self.platform.features:
            y = torch.mm(x, weight, out_dtype=torch.float32)
            y = y if bias is None else y.add_(bias)
        else:
            y = (torch.mm(x, weight) if bias is None else torch.addmm(bias, x, weight)).to(linear.output_dtype)
        return (y if linear.scale == 1 else y.mul_(linear.scale),)


class LibraryAdd(Reference):
    claims = (Claim(Add),)
