"""Changes to Triton's interpreter, which is slow to call functions and rounds to FP8 wrongly."""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from polyport.quantization import FP8


def mend_interpreter():
    function, convert = interpreter.InterpretedFunction, interpreter._convert_float
    launch, call, prepared = function.run, function.__call__, set()

    def run(self, *args, **kwargs):
        prepared.clear()
        return launch(self, *args, **kwargs)

    def call_quickly(self, *args, **kwargs):
        """It would search and patch the whole language at every call. Once for each module of a launch is enough."""
        if self.fn.__module__ in prepared:
            return self.rewrite()(*args, **kwargs)
        prepared.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    def convert_with_torch(values, source, target, rounding):
        """Its own drops the carry when a value rounds up to a power of two, and has no NaN."""
        types = {tl.float8e4nv: FP8, tl.float16: torch.float16, tl.float32: torch.float32}
        if tl.float8e4nv not in (source, target):
            return convert(values, source, target, rounding)
        converted = torch.from_numpy(values.copy()).view(types[source]).to(types[target])
        return converted.view(torch.uint8).numpy().view(getattr(np, f"uint{target.primitive_bitwidth}"))

    function.run, function.__call__, interpreter._convert_float = run, call_quickly, convert_with_torch
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # it computes those checks, and drops them
