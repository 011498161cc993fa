"""Huawei's operators for Ascend NPUs, from torch_npu."""

from polyport_backends.ascend.attention import DenseAttention, FusedAttention, ScatterWrite
from polyport_backends.ascend.attention_310p import Decode310P, Dense310P, Prefill310P, Write310P
from polyport_backends.ascend.delta_rule import (
    ChunkDeltaRule,
    RecurrentDeltaRule,
    RecurrentDeltaRule310P,
    StepwiseDeltaRule,
    StepwiseDeltaRule310P,
)
from polyport_backends.ascend.rope import GatheredRope, Rope310P, TableRope
from polyport_backends.ascend.rowwise import AddRmsNorm, HeadRmsNorm, RmsNorm, SwiGlu

KERNELS = (
    FusedAttention, DenseAttention, ScatterWrite, Decode310P, Prefill310P, Dense310P, Write310P,
    TableRope, GatheredRope, Rope310P, AddRmsNorm, RmsNorm, HeadRmsNorm, SwiGlu,
    RecurrentDeltaRule, ChunkDeltaRule, StepwiseDeltaRule, RecurrentDeltaRule310P, StepwiseDeltaRule310P,
)  # fmt: skip
