"""Steps that talk to other ranks, through `step.group`. The platform's collective backend does the work.

Where rows are shared out, each rank has the same count, and the last ones are padded with zeros.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from polyport.batch import Batch
from polyport.ops.base import Op, Step, Tensors
from polyport.ops.dense import Embedding
from polyport.ops.norms import HeadNorm


@dataclass(frozen=True, kw_only=True)
class Collective(Op):
    needs_kernel = False
    collective = True


def _padded(x: Tensor, ranks: int) -> Tensor:
    return functional.pad(x, (0, 0, 0, -len(x) % ranks)) if len(x) % ranks else x


@dataclass(frozen=True, kw_only=True)
class AllReduce(Collective):
    """x -> its sum over the ranks, in place."""

    name = "all_reduce"

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return (step.group.all_reduce(tensors[0]),)


@dataclass(frozen=True, kw_only=True)
class Broadcast(Collective):
    """x -> the first rank's x, in place."""

    name = "broadcast"

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return (step.group.broadcast(tensors[0]),)


@dataclass(frozen=True, kw_only=True)
class GatherColumns(Collective):
    """x -> all ranks' x side by side, without the padding past `width`."""

    name = "gather_columns"

    width: int

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        pieces = step.group.all_gather(tensors[0]).unflatten(0, (step.group.size, -1))
        return (pieces.transpose(0, 1).flatten(1)[:, : self.width].contiguous(),)


@dataclass(frozen=True, kw_only=True)
class KeepOwnRows(Collective):
    """All rows -> this rank's."""

    name = "own_rows"

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return (_padded(tensors[0], step.group.size).chunk(step.group.size)[step.group.rank].clone(),)


@dataclass(frozen=True, kw_only=True)
class GatherRows(Collective):
    """This rank's rows -> all rows."""

    name = "gather_rows"

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return (step.group.all_gather(tensors[0])[: batch.rows],)


@dataclass(frozen=True, kw_only=True)
class ReduceScatter(Collective):
    """All rows -> this rank's, summed over the ranks."""

    name = "reduce_scatter"

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return (step.group.reduce_scatter(_padded(tensors[0], step.group.size)),)


@dataclass(frozen=True, kw_only=True)
class ToOwnHeads(Collective):
    """This rank's rows of each rank's heads -> all rows of this rank's heads."""

    name = "to_own_heads"

    ranks: int

    @property
    def inputs(self) -> int:  # type: ignore[override]
        return self.ranks

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return (step.group.all_to_all(torch.cat(tensors))[: batch.rows],)


@dataclass(frozen=True, kw_only=True)
class ToOwnRows(Collective):
    """The reverse of `ToOwnHeads`."""

    name = "to_own_rows"

    ranks: int

    @property
    def outputs(self) -> int:  # type: ignore[override]
        return self.ranks

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return step.group.all_to_all(_padded(tensors[0], self.ranks)).chunk(self.ranks)


@dataclass(frozen=True, kw_only=True)
class Send(Collective):
    """x -> x, which also goes to the next stage of the pipeline."""

    name = "send"

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        step.group.send(tensors[0], 1)
        return tensors


@dataclass(frozen=True, kw_only=True)
class Receive(Collective):
    """Token ids -> their hidden states, from the stage before."""

    name = "receive"

    width: int

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return (step.group.receive(tensors[0].new_empty((batch.rows, self.width), dtype=self.dtype), 0),)


@dataclass(frozen=True, kw_only=True)
class SharedEmbedding(Embedding):
    """Each rank has `vocabulary` rows of the table, in the order of the ranks."""

    name = "shared_embedding"
    needs_kernel = False
    collective = True

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        return (shared_rows(step, tensors[0]),)


def shared_rows(step: Step, ids: Tensor) -> Tensor:
    table = step.weights["weight"]
    ids = ids - step.group.rank * table.shape[0]
    own = ids.clamp(0, table.shape[0] - 1)
    return step.group.all_reduce(table.rows(own).masked_fill_((own != ids)[:, None], 0))


@dataclass(frozen=True, kw_only=True)
class SharedHeadNorm(HeadNorm):
    """The norm over the whole width, of heads that are spread over the ranks."""

    name = "shared_head_norm"
    needs_kernel = False
    collective = True

    widths: tuple[int, int]
    """The real channels of q and of k on all ranks together. Dummy heads are zeros, and repeated ones count again."""

    def reference(self, batch: Batch, step: Step, *tensors: Tensor) -> Tensors:
        both = [x.float().flatten(1) for x in tensors[:2]]
        squares = step.group.all_reduce(torch.stack([x.square().sum(1, keepdim=True) for x in both]))
        q, k = (
            (x * torch.rsqrt(own / width + self.eps) * (step.weights[name].data.float() + self.offset)).to(self.dtype)
            for name, x, own, width in zip("qk", both, squares, self.widths, strict=True)
        )
        return q.view(tensors[0].shape), k.view(tensors[1].shape), tensors[2]
