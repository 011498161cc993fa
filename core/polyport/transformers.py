"""Importing this module lets transformers models take `attn_implementation="polyport"`. It is for inference only.

transformers describes a step by a mask, and our kernels by lengths. A mask that lengths cannot express is refused.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from polyport.batch import Batch
from polyport.errors import RequestError
from polyport.ops import Attention
from polyport.ops.standalone import BoundOps

NAME = "polyport"


class Packing(NamedTuple):
    """The real rows of a padded batch, as indices into its flattened queries and keys. None takes all."""

    batch: Batch | None
    queries: Tensor | None = None
    keys: Tensor | None = None


@lru_cache(maxsize=64)
def _bind(op: Attention, device: torch.device, backend: str | None) -> BoundOps:
    return BoundOps(op, device="cpu" if device.type == "cpu" else f"auto:{device.index}", backend=backend)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, channels]. A config's `polyport_backend` holds pins, as `--backend` does."""
    for name in ("dropout", "position_bias", "head_mask", "output_attentions", "cache", "indices", "block_indices"):
        if isinstance(others.get(name), Tensor) or others.get(name):
            raise RequestError(f"the polyport attention implementation does not support {name}")
    count, heads, rows, dim = query.shape
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    op = Attention(
        dtype=query.dtype,
        role="decoder" if causal else "vision",
        heads=heads,
        kv_heads=key.shape[1],
        head_dim=dim,
        scale=dim**-0.5 if scaling is None else scaling,
        causal=causal,
        window=(sliding_window - 1, 0 if causal else sliding_window - 1) if sliding_window else None,
        softcap=softcap,
        sinks=s_aux is not None,
    )
    bound = _bind(op, query.device, getattr(getattr(module, "config", None), "polyport_backend", None))
    if attention_mask is None and causal and rows > 1:  # as in sdpa, later keys are a static cache's empty places
        key, value = key[:, :, :rows], value[:, :, :rows]
    if attention_mask is None and rows <= key.shape[2]:
        packing = Packing(_uniform_batch(bound, count, rows, key.shape[2]))
    else:
        mask = (
            query.new_ones((1, 1, rows, key.shape[2]), dtype=torch.bool) if attention_mask is None else attention_mask
        )
        # Layers share their mask, so it is read once. Its version changes if anyone writes to it.
        packings = vars(mask).setdefault("polyport_packings", {})
        identity = bound, count, None if mask.is_inference() else mask._version
        if identity not in packings:
            packings[identity] = _pack(bound, op, mask[..., : key.shape[2]].expand(count, -1, rows, -1))
        packing = packings[identity]
    sinks = {} if s_aux is None else {"sinks": s_aux.to(query.dtype)}
    return _WithoutGradient.apply(bound, packing, sinks, query, key, value), None


@lru_cache(maxsize=8)
def _uniform_batch(bound: BoundOps, count: int, rows: int, keys: int) -> Batch:
    return bound.batch([rows] * count, [keys] * count)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, bound: BoundOps, packing: Packing, sinks: dict[str, Tensor], *qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in qkv)
        if packing.queries is None:
            out: Any = packing.batch and bound(packing.batch, q, k, v, **sinks)
        else:
            out = torch.zeros_like(q)
            if packing.batch:
                out[packing.queries] = bound(
                    packing.batch, q[packing.queries], k[packing.keys], v[packing.keys], **sinks
                )
        return out.unflatten(0, (len(qkv[0]), -1))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise RequestError("the polyport attention implementation has no gradient: train with another")


def _pack(bound: BoundOps, op: Attention, mask: Tensor) -> Packing:
    """Padding queries are left out, and give zeros."""
    visible = mask if mask.dtype == torch.bool else mask == 0
    if mask.shape[1] != 1 or not (mask.dtype == torch.bool or (visible | (mask < -1e3)).all()):
        raise RequestError("the polyport attention implementation does not support biases, or a mask for each head")
    queries: list[Tensor] = []
    keys: list[Tensor] = []
    left, right = op.reach
    for index, own in enumerate(visible[:, 0]):
        seen = own.any(0).nonzero().flatten()
        real = own.any(1)
        if op.causal:  # each real query sees one key further than the one before it
            last = (own * torch.arange(1, own.shape[1] + 1, device=own.device, dtype=torch.int32)).amax(1)
            real &= last > torch.cat([last.new_zeros(1), last.cummax(0).values[:-1]])
        elif op.window and own.shape[0] == own.shape[1]:
            real = own.diagonal()
        asking = real.nonzero().flatten()
        # Without a causal mask or a window, order is no matter, and queries that outnumber the keys go in groups.
        for group in asking.split(len(seen)) if len(asking) else ():
            key_at = torch.arange(len(seen), device=own.device, dtype=torch.int32)
            distance = key_at[len(seen) - len(group) :, None] - key_at
            if not torch.equal(own[group][:, seen], (distance <= left) & (distance >= -right)):
                raise RequestError(
                    "the polyport attention implementation takes only padding, causal and sliding-window masks"
                )
            queries.append(group + index * own.shape[0])
            keys.append(seen + index * own.shape[1])
    if not queries:
        return Packing(None, *[mask.new_zeros(0, dtype=torch.int64)] * 2)
    return Packing(bound.batch(list(map(len, queries)), list(map(len, keys))), torch.cat(queries), torch.cat(keys))


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
