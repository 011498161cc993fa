"""FlashInfer 0.6.13 to 0.7.8. It compiles each variant with nvcc on first use, and keeps it on disk."""

from polyport_backends.flashinfer.attention import (
    DecodeAttention,
    DenseAttention,
    FreshAttention,
    PromptAttention,
    VerifyAttention,
)
from polyport_backends.flashinfer.delta_rule import DecodeDeltaRule, PromptDeltaRule
from polyport_backends.flashinfer.rowwise import Append, HeadRmsNorm, RmsNorm, Rotate

KERNELS = (
    DecodeAttention, VerifyAttention, FreshAttention, PromptAttention, DenseAttention,
    Append, Rotate, RmsNorm, HeadRmsNorm, DecodeDeltaRule, PromptDeltaRule,
)  # fmt: skip
