"""An adapter's changes to the embedding or the head. Few adapters have any, and torch's own kernels apply them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class TokenPatch(NamedTuple):
    """A table of [tokens, width], with some rows replaced, plus a low-rank product, times a gain."""

    size: int
    """The adapter's count of tokens."""
    ids: Tensor | None = None
    """int64, ascending."""
    rows: Tensor | None = None
    by_token: Tensor | None = None
    """[size, rank]."""
    by_channel: Tensor | None = None
    """[rank, width]."""
    gain: Tensor | None = None
    """float32. For each channel of an embedding, and for each token of a head."""
    shift: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self[1:] if isinstance(each, Tensor)]

    def map(self, move: Callable[[Tensor], Tensor]) -> "TokenPatch":
        return TokenPatch(self.size, *(None if each is None else move(each) for each in self[1:]))

    def embed(self, ids: Tensor, base: Tensor) -> Tensor:
        """A refused draft may be any token of the base model, which a smaller vocabulary lacks."""
        rows, ids = base.float(), ids.clamp(max=self.size - 1)
        if self.ids is not None and self.rows is not None:
            places = torch.searchsorted(self.ids, ids).clamp(max=len(self.ids) - 1)
            rows = torch.where((self.ids[places] == ids)[:, None], self.rows[places], rows)
        if self.by_token is not None and self.by_channel is not None:
            rows = rows.addmm(self.by_token[ids].float(), self.by_channel.float())
        return (rows if self.gain is None else rows * self.gain).to(base.dtype)

    def score(self, hidden: Tensor, logits: Tensor, scale: float) -> Tensor:
        """Changes the base model's logits in place. They have -inf for tokens that only adapters know."""
        own = logits[:, : self.size]
        if self.ids is not None and self.rows is not None:
            own[:, self.ids] = (hidden @ self.rows.T).float() * scale
        if self.by_token is not None and self.by_channel is not None:
            own.add_(hidden @ self.by_channel.T @ self.by_token.T, alpha=scale)
        if self.gain is not None:
            own.mul_(self.gain)
        if self.shift is not None:
            own.add_(self.shift, alpha=scale)
        logits[:, self.size :] = -torch.inf
        return logits
