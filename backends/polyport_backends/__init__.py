"""Descriptors of the backends that ship with Polyport. Each one's kernels are imported only where it can run."""

from polyport.registry.backend import Backend

CPU = Backend(
    api_version=1,
    kernels="polyport_backends.cpu:KERNELS",
    needs=frozenset({"native_calls"}),
    libraries=("numba", "llvmlite"),
)
SDPA = Backend(api_version=1, kernels="polyport_backends.sdpa:KERNELS")
TRITON = Backend(
    api_version=1,
    kernels="polyport_backends.triton:KERNELS",
    needs=frozenset({"triton"}),
    libraries=("triton",),
)
