"""transformers describes a step by a mask, and our kernels by lengths. What lengths cannot express is refused."""

from typing import NamedTuple

import torch
from torch import Tensor

from polyport.errors import RequestError

_REFUSAL = "the polyport attention implementation takes only padding, causal and sliding-window masks"


class Packing(NamedTuple):
    """Sequences made of the real rows of a padded batch, as indices into its flattened queries and keys."""

    causal: bool
    window: tuple[int, int] | None
    queries: list[Tensor]
    keys: list[Tensor]


def read_mask(mask: Tensor) -> Packing:
    """`mask` is [batch, 1, queries, keys]. The reading is checked against every row that it keeps."""
    visible = mask if mask.dtype == torch.bool else mask == 0
    if mask.shape[1] != 1 or not (mask.dtype == torch.bool or (visible | (mask < -1e3)).all()):
        raise RequestError(f"{_REFUSAL}, not biases or a mask for each head")
    _, _, rows, columns = mask.shape
    masks = {index: own for index, own in enumerate(visible[:, 0]) if own.any()}
    seen = {index: own.any(0).nonzero().flatten() for index, own in masks.items()}
    if all(own[:, seen[index]].all() for index, own in masks.items()):
        # Order is then no matter, so queries that outnumber the keys can go in groups.
        everyone = torch.arange(rows, device=mask.device)
        groups = [(index, group) for index in masks for group in everyone.split(len(seen[index]))]
        causal, window = rows == 1, None
    else:
        groups = [(index, _real_queries(own, seen[index])) for index, own in masks.items()]
        causal, window = _read_band([masks[index][group][:, seen[index]] for index, group in groups])
    queries = [group + index * rows for index, group in groups]
    return Packing(causal, window, queries, [seen[index] + index * columns for index, _ in groups])


def _real_queries(mask: Tensor, seen: Tensor) -> Tensor:
    """A query is padding if nobody sees its own key. The others' keys must be the last that anybody sees."""
    first = int(mask.any(1).nonzero()[0])
    # Behind a cache, the first query's own key is the last that it sees.
    offset = 0 if mask.shape[0] == mask.shape[1] else int(mask[first].nonzero()[-1]) - first
    own_keys = torch.arange(mask.shape[0], device=mask.device) + offset
    real = torch.isin(own_keys, seen).nonzero().flatten()
    if not len(real) or not torch.equal(own_keys[real], seen[-len(real) :]):
        raise RequestError(_REFUSAL)
    return real


def _read_band(masks: list[Tensor]) -> tuple[bool, tuple[int, int] | None]:
    """Whether these masks without padding are causal, and the one window that they all have."""

    def distances(mask: Tensor) -> Tensor:
        at = torch.arange(mask.shape[1], device=mask.device, dtype=torch.int32)
        return at[-mask.shape[0] :, None] - at

    extremes = [(distances(mask) * mask).aminmax() for mask in masks]
    left, right = max(int(most) for _, most in extremes), -min(int(least) for least, _ in extremes)
    if min(left, right) < 0 or not all(
        torch.equal(each, distances(each).clamp(-right, left) == distances(each)) for each in masks
    ):
        raise RequestError(_REFUSAL)
    unlimited = all(left >= mask.shape[1] - 1 and (right == 0 or right >= mask.shape[0] - 1) for mask in masks)
    return right == 0, None if unlimited else (left, right)
