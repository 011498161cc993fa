"""FastDeploy's attention for Iluvatar GPUs: Paddle operators, run on torch's tensors."""

from polyport_backends.fastdeploy.attention import DenseAttention, FusedAttention, FusedDecode

KERNELS = (FusedAttention, FusedDecode, DenseAttention)
