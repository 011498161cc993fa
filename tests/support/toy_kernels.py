"""Kernels with one trait each, for testing binding. They live in a module so that a probing process can import them."""

import os
import signal
import time
from pathlib import Path

import torch

from polyport.ops import Add, Linear, Norm, Step
from polyport.plugin import Chain, Claim, Kernel, WeightLayout
from polyport.registry.discovery import Catalogue
from polyport.weights import Weight


class Honest(Kernel):
    """Computes whatever it claims, by the references."""

    claims = (Claim(Norm),)

    def run(self, plan, steps, *tensors):
        stack = list(tensors)
        for step in filter(None, steps):
            stack[-step.op.inputs :] = step.op.reference(plan, step, *stack[-step.op.inputs :])
        return tuple(stack)


class Fused(Honest):
    claims = (Claim(Norm, optional=True), Claim(Linear), Claim(Add, optional=True))


class Transposed(WeightLayout):
    def pack(self, dense):
        return dense.T.contiguous()

    def unpack(self, packed, shape):
        return packed.T


class FewRows(Honest):
    claims = (Claim(Linear),)
    rows = range(1, 5)

    @classmethod
    def matrix_layout(cls, op, platform):
        return Transposed()


class Counted(Honest):
    """Leaves a mark for each call, in whichever process it runs."""

    def run(self, plan, steps, *tensors):
        with Path(os.environ["POLYPORT_CACHE_DIR"], "calls").open("a") as marks:
            marks.write(f"{os.getpid()}\n")
        return self.then(super().run(plan, steps, *tensors))

    def then(self, outputs):
        return outputs


class Wrong(Counted):
    def then(self, outputs):
        return (outputs[0] * 1.01,)


class Raises(Counted):
    def then(self, outputs):
        raise RuntimeError("no kernel image")


class Crashes(Counted):
    def then(self, outputs):
        os.kill(os.getpid(), signal.SIGSEGV)


class Hangs(Counted):
    def then(self, outputs):
        time.sleep(600)


def catalogue(**backends):
    return Catalogue(kernels={name: (kernel,) for name, kernel in backends.items()})


def step(op):
    return Step(op, {name: Weight(shape, op.dtype) for name, shape in op.weight_shapes().items()})


def norm_chain(**options):
    return Chain(step(Norm(dtype=torch.float32, width=8, eps=1e-5, **options)))


class CrashesWithOffset(Counted):
    claims = (Claim(Norm, "offset"),)

    def then(self, outputs):
        return Crashes.then(self, outputs) if self.ops[0].offset else outputs
