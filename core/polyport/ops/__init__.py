"""Every operation that a model can ask for."""

from polyport.ops.attention import Attention, AttentionOp, PagedAttention
from polyport.ops.base import Op, Step, Tensors
from polyport.ops.cache import CacheOp, CacheWrite, PageCopy
from polyport.ops.dense import Embedding, GatedActivation, Linear
from polyport.ops.norms import HeadNorm, Norm
from polyport.ops.rope import Rope
from polyport.ops.sampling import Sample
from polyport.ops.stack import Add, HeadsOp, Keep, SplitHeads

OPS: tuple[type[Op], ...] = (
    Embedding, Keep, Norm, Linear, SplitHeads, HeadNorm, Rope, CacheWrite, PageCopy, PagedAttention, Attention,
    GatedActivation, Add, Sample,
)  # fmt: skip

__all__ = [
    "OPS", "Add", "Attention", "AttentionOp", "CacheOp", "CacheWrite", "Embedding", "GatedActivation", "HeadNorm",
    "HeadsOp", "Keep", "Linear", "Norm", "Op", "PageCopy", "PagedAttention", "Rope", "Sample", "SplitHeads", "Step",
    "Tensors",
]  # fmt: skip
