"""Log-probabilities: computed on the device, and read once it has got that far."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from polyport.results import Logprob, TokenLogprobs

_BLOCK = 128


def to_host(tensor: Tensor) -> Tensor:
    """A copy that is valid after the next fence."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def tabulate(logits: Tensor, tokens: Tensor, rivals: int) -> Tensor:
    """A row has the ids of its actual token and the likeliest ones, their log-probabilities, and how many beat it.

    It overwrites the logits. A device gives one row's softmax or top-k few processors, so neither sees a whole row.
    """
    ids, (rows, width) = tokens[:, None], logits.shape
    if rivals:
        size = math.gcd(width, _BLOCK)
        blocks = logits.reshape(rows, -1, size)
        leading = blocks.amax(2).topk(min(rivals, width // size), sorted=False).indices
        best = blocks.gather(1, leading[:, :, None].expand(-1, -1, size)).flatten(1).topk(min(rivals, width))
        ids = torch.cat([ids, (best.indices % size).add_(leading.gather(1, best.indices // size), alpha=size)], 1)
    peak = best.values[:, :1] if rivals else logits.amax(1, keepdim=True)
    values = logits.sub_(peak).gather(1, ids)
    ahead = (logits > values[:, :1]).sum(1, keepdim=True, dtype=torch.float32)
    return torch.cat([ids.float(), values - logits.exp_().sum(1, keepdim=True).log_(), ahead], 1)


class PendingLogprobs:
    def __init__(self, table: Tensor, rivals: Sequence[int]) -> None:
        """For each leading row of `tabulate`'s result: how many of the likeliest to report beside its token."""
        self._table, self._rivals = to_host(table), rivals

    def read(self) -> list[TokenLogprobs]:
        table = self._table.numpy()[: len(self._rivals)]
        width = table.shape[1] // 2
        ids, values, ahead = table[:, :width].astype(int), table[:, width:-1], table[:, -1].astype(int)
        return [
            dict(zip(own_ids, map(Logprob, own_values, (beaten + 1, *range(1, rivals + 1))), strict=False))
            for own_ids, own_values, beaten, rivals in zip(
                ids.tolist(), values.tolist(), ahead.tolist(), self._rivals, strict=True
            )
        ]
