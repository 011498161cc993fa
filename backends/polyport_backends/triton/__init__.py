"""Our Triton kernels, with the platform's BLAS for large products. Nothing here needs a particular GPU."""

from polyport_backends.triton.convolution import Convolution
from polyport_backends.triton.decode import DecodeAttention, VerifyAttention
from polyport_backends.triton.delta_chunks import DeltaChunks
from polyport_backends.triton.delta_steps import DeltaSteps
from polyport_backends.triton.disk_cache import use_checked_cache
from polyport_backends.triton.embedding import LookUp
from polyport_backends.triton.experts import FewExperts, GroupedExperts
from polyport_backends.triton.library import LibraryAdd, LibraryProduct
from polyport_backends.triton.lora_rows import AdaptedSkinnyProduct, AdaptedVectorProduct
from polyport_backends.triton.lora_tiles import SegmentedLowRank
from polyport_backends.triton.masks import MaskTokens
from polyport_backends.triton.prefill import DenseAttention, PromptAttention
from polyport_backends.triton.product_few import FewRowsProduct
from polyport_backends.triton.product_skinny import SkinnyProduct
from polyport_backends.triton.product_tiled import EightBitProduct, LongGatedProduct, MiddleProduct
from polyport_backends.triton.product_vector import VectorProduct
from polyport_backends.triton.rotary import NormaliseAllHeads, PrepareHeads
from polyport_backends.triton.rowwise import Activate, ActivatePlainly, ApplyGate, Normalise, Rescale
from polyport_backends.triton.sampling import Sampler

# Among kernels that claim the same steps, the first wins.
use_checked_cache()

KERNELS = (
    VectorProduct, FewRowsProduct, EightBitProduct, MiddleProduct, LongGatedProduct, SkinnyProduct, LibraryProduct,
    DecodeAttention, VerifyAttention, PromptAttention, DenseAttention, PrepareHeads, Convolution, DeltaSteps,
    DeltaChunks, FewExperts, GroupedExperts, Normalise, Activate, ActivatePlainly, ApplyGate, Rescale, Sampler,
    LookUp, LibraryAdd, MaskTokens, AdaptedVectorProduct, AdaptedSkinnyProduct, SegmentedLowRank,
    NormaliseAllHeads,
)  # fmt: skip
