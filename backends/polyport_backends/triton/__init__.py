"""Our Triton kernels, with the platform's BLAS for large products. Nothing here needs a particular GPU."""

from polyport_backends.triton.decode import DecodeAttention
from polyport_backends.triton.library import LibraryAdd, LibraryEmbedding, LibraryProduct
from polyport_backends.triton.prefill import DenseAttention, PromptAttention
from polyport_backends.triton.products import SkinnyProduct, VectorProduct, WideProduct
from polyport_backends.triton.rotary import PrepareHeads
from polyport_backends.triton.rowwise import Activate, ActivatePlainly, ApplyGate, Normalise, Rescale
from polyport_backends.triton.sampling import Sampler

KERNELS = (
    VectorProduct, SkinnyProduct, WideProduct, LibraryProduct, DecodeAttention, PromptAttention, DenseAttention,
    PrepareHeads, Normalise, Activate, ActivatePlainly, ApplyGate, Rescale, Sampler, LibraryEmbedding, LibraryAdd,
)  # fmt: skip
