import pytest
import torch

from polyport.ops import Norm, Step
from polyport.weights import Weight


@pytest.mark.parametrize("subtract_mean", [False, True])
def test_norm_reference_is_torchs(subtract_mean):
    op = Norm(dtype=torch.float32, width=9, eps=0.1, offset=1.0, subtract_mean=subtract_mean, bias=subtract_mean)
    step, x = Step(op, {name: Weight(shape, op.dtype) for name, shape in op.weight_shapes().items()}), torch.randn(3, 9)
    for weight in step.weights.values():
        weight.fill(torch.randn(9))
    gain, functional = step.tensor("weight") + 1, torch.nn.functional
    expected = (
        functional.layer_norm(x, (9,), gain, step.tensor("bias"), 0.1)
        if subtract_mean
        else functional.rms_norm(x, (9,), gain, 0.1)
    )
    torch.testing.assert_close(op.reference(None, step, x)[0], expected)
