"""The backend of last resort: each op's own definition. It honours every field, on every platform."""

from dataclasses import fields

from torch import Tensor

from polyport.batch import Batch
from polyport.kv_cache import CustomLayout
from polyport.ops import Op, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import DEVICE_GRAPH, Claim, Kernel, Steps


class Reference(Kernel):
    @classmethod
    def matrix_layout(cls, op: Op, platform: Platform) -> None:
        return None

    @classmethod
    def knows_layout(cls, layout: CustomLayout) -> bool:
        return True

    def is_recorded_by(self, mechanism: str) -> bool:
        if self.ops[0].collective and not self.platform.records_collectives:
            return False
        return self.ops[0].free or (mechanism == DEVICE_GRAPH and not self.ops[0].reference_waits)

    def run(self, plan: Batch, steps: Steps, *tensors: Tensor) -> Tensors:
        [op] = self.ops
        if op.needs_kernel:
            return op.reference(plan, steps[0], *tensors)
        with self.platform.between_kernels():
            return op.reference(plan, steps[0], *tensors)


_KERNELS: dict[type[Op], type[Kernel]] = {}


def reference_kernel(op: type[Op]) -> type[Kernel]:
    """Made on demand, so that an op defined by a plugin has one too."""
    if op not in _KERNELS:
        _KERNELS[op] = type(op.__name__, (Reference,), {"claims": (Claim(op, *(each.name for each in fields(op))),)})
    return _KERNELS[op]
