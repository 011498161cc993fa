"""Descriptors of the backends that ship with Polyport. Each one's kernels are imported only where it can run."""

from polyport.registry.backend import Backend


def _backend(module: str, needs: str = "", libraries: str = "", install: str = "") -> Backend:
    return Backend(
        api_version=1,
        kernels=f"polyport_backends.{module}:KERNELS",
        needs=frozenset(needs.split()),
        libraries=tuple(libraries.split()),
        install=install,
    )


CPU = _backend("cpu", "native_calls", "numba llvmlite")
AMX = _backend("amx", "native_calls amx", "numba llvmlite")
SDPA = _backend("sdpa")
TRITON = _backend("triton", "triton", "triton")

FA3 = _backend("fa3", "nvidia", "flash_attn_3", "Build FlashAttention 3 as its repository describes.")
FA4 = _backend("fa4", "nvidia", "flash-attn-4 nvidia-cutlass-dsl", "Install the extra `fa4`.")
FLASHINFER = _backend("flashinfer", "nvidia", "flashinfer-python", "Install the extra `flashinfer`.")
FLASHINFER_CUDNN = _backend(
    "flashinfer_cudnn", "nvidia", "flashinfer-python nvidia-cudnn-frontend", "Install the extra `flashinfer`."
)
AITER = _backend("aiter", "rocm gfx94x_or_later", "amd-aiter", "Install aiter as its repository describes.")
ASCEND = _backend("ascend", "ascend", "torch-npu vllm-ascend", "Install CANN and the extra `ascend`.")
IXFORMER = _backend("ixformer", "iluvatar", "ixformer", "Install ixformer from Iluvatar's CoreX SDK.")
FASTDEPLOY = _backend(
    "fastdeploy", "iluvatar", "paddlepaddle fastdeploy_iluvatar_gpu", "Install FastDeploy's build for Iluvatar."
)
XPU = _backend("xpu", "intel_gpu", "vllm-xpu-kernels", "Install the extra `xpu`.")
MUSA = _backend("musa", "musa mp31", "mate", "Install mate as its repository describes.")
