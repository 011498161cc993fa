"""The blocks of a vision transformer."""

import math
from dataclasses import dataclass

from polyport.layers.blocks import Blocks
from polyport.ops import Norm, PlainActivation, Step
from polyport.ops.dense import Activation
from polyport.weights import Shape


@dataclass(frozen=True)
class TowerBlocks(Blocks):
    role: str = "vision"

    def norm(self, name: str) -> Step:
        op = self.op(Norm, width=self.width, eps=self.norm_eps, subtract_mean=True, bias=True)
        return self.step(op, weight=f"{name}.weight", bias=f"{name}.bias")

    def patch_projection(self, name: str, kernel: Shape) -> Step:
        """A convolution whose stride is its size is a product with each flattened patch."""
        step = self.linear(math.prod(kernel), {name: self.width}, bias=True)
        step.weights["weight"].sources = {f"{name}.weight": (self.width, *kernel)}
        return step

    def plain_mlp(self, name: str, widths: tuple[int, int, int], activation: Activation) -> list[Step]:
        """Its two products are called `name` followed by 1 and 2."""
        first, inner, last = widths
        return [
            self.linear(first, {f"{name}1": inner}, bias=True),
            Step(self.op(PlainActivation, width=inner, activation=activation)),
            self.linear(inner, {f"{name}2": last}, bias=True),
        ]
