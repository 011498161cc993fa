"""Log-probabilities: computed on the device, and read once it has got that far."""

from collections.abc import Sequence

import torch
from torch import Tensor

from polyport.results import Logprob, TokenLogprobs


def to_host(tensor: Tensor) -> Tensor:
    """A copy that is valid after the next fence."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class PendingLogprobs:
    def __init__(self, logprobs: Tensor, tokens: Tensor, rivals: Sequence[int]) -> None:
        """For each row: its actual token, and how many of the likeliest to report beside it."""
        self._rivals = rivals
        actual = logprobs.gather(1, tokens[:, None])
        best = logprobs.topk(max(rivals))
        self._ids = to_host(torch.cat([tokens[:, None], best.indices], 1))
        self._values = to_host(torch.cat([actual, best.values], 1))
        self._ranks = to_host((logprobs > actual).sum(1, dtype=torch.int32) + 1)

    def read(self) -> list[TokenLogprobs]:
        rows = zip(self._ids.tolist(), self._values.tolist(), self._ranks.tolist(), self._rivals, strict=True)
        return [
            {ids[at]: Logprob(values[at], at or rank) for at in range(rivals + 1)} for ids, values, rank, rivals in rows
        ]
