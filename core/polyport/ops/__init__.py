"""Every operation that a model can ask for."""

from typing import TYPE_CHECKING, Any

from polyport.ops.attention import Attention, AttentionOp, PagedAttention
from polyport.ops.base import MatrixOp, Op, Step, Tensors
from polyport.ops.cache import CacheOp, CacheWrite, PageCopy
from polyport.ops.dense import Embedding, GatedActivation, Linear, PlainActivation
from polyport.ops.experts import Experts
from polyport.ops.gates import Gate, Scale
from polyport.ops.lora import AdaptedEmbedding, LowRank
from polyport.ops.masks import TokenMask
from polyport.ops.norms import HeadNorm, Norm
from polyport.ops.recurrent import CausalConv, DeltaRule, RecurrentOp
from polyport.ops.rope import Rope
from polyport.ops.sampling import Sample
from polyport.ops.stack import Add, HeadsOp, Keep, Split, SplitHeads, Swap

if TYPE_CHECKING:
    from polyport.ops.standalone import BoundOps

OPS: tuple[type[Op], ...] = (
    Embedding, Keep, Norm, Linear, LowRank, SplitHeads, HeadNorm, Rope, CacheWrite, PageCopy, PagedAttention,
    Attention, GatedActivation, PlainActivation, Split, CausalConv, DeltaRule, Gate, Swap, Experts, Scale, Add, Sample,
    TokenMask,
)  # fmt: skip

__all__ = [
    "OPS", "AdaptedEmbedding", "Add", "Attention", "AttentionOp", "CacheOp", "CacheWrite", "CausalConv", "DeltaRule",
    "Embedding", "Experts", "Gate", "GatedActivation", "HeadNorm", "HeadsOp", "Keep", "Linear", "LowRank",
    "MatrixOp", "Norm", "Op", "PageCopy", "PagedAttention", "PlainActivation", "RecurrentOp", "Rope", "Sample",
    "Scale", "Split", "SplitHeads", "Step", "Swap", "Tensors", "TokenMask", "bind",
]  # fmt: skip


def bind(*ops: Op, **options: Any) -> "BoundOps":
    """Bind ops for use without the engine. The options are `device`, `backend` and `pages`."""
    from polyport.ops.standalone import BoundOps  # the registry is built on this package

    return BoundOps(*ops, **options)
