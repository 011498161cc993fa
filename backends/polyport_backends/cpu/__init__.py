"""Numba kernels for CPUs. One source serves AVX-512 BF16, and through LLVM's vectors every other instruction set."""

from polyport_backends.cpu.decode import DecodeAttention, DecodeLayer
from polyport_backends.cpu.experts import MixExperts
from polyport_backends.cpu.gates import ApplyGate, ApplyScale
from polyport_backends.cpu.lora import Adapt
from polyport_backends.cpu.masks import MaskTokens
from polyport_backends.cpu.prefill import DenseAttention, PromptAttention
from polyport_backends.cpu.products import Lookup, Product
from polyport_backends.cpu.recurrent import Convolve, Recur
from polyport_backends.cpu.rotary import NormaliseAllHeads, PrepareHeads
from polyport_backends.cpu.rowwise import Activate, ActivatePlainly, Normalise, Sum
from polyport_backends.cpu.sampling import Sampler

KERNELS = (
    Product, Lookup, PrepareHeads, DecodeLayer, DecodeAttention, PromptAttention, DenseAttention, Normalise, Activate,
    ActivatePlainly, Sum, ApplyGate, ApplyScale, Convolve, Recur, MixExperts, Sampler, MaskTokens, Adapt,
    NormaliseAllHeads,
)  # fmt: skip
