"""Importing this lets transformers models take `attn_implementation="polyport"`. It is for inference only."""

import sys
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from polyport.batch import Batch
from polyport.errors import RequestError
from polyport.ops import Attention
from polyport.ops.standalone import BoundOps
from polyport.transformers.masks import read_mask

NAME = "polyport"
_UNSUPPORTED = ("dropout", "position_bias", "head_mask", "output_attentions", "cache", "indices", "block_indices")


class Call(NamedTuple):
    """Without indices, every row is real."""

    bound: BoundOps
    batch: Batch | None
    queries: Tensor | None = None
    keys: Tensor | None = None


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
    for name in _UNSUPPORTED:
        if isinstance(others.get(name), Tensor) or others.get(name):
            raise RequestError(f"the polyport attention implementation does not support {name}")
    count, heads, rows, dim = query.shape
    causal = getattr(module, "is_causal", None) if is_causal is None else is_causal
    op = Attention(
        dtype=query.dtype,
        role="decoder" if causal else "vision",
        heads=heads,
        kv_heads=key.shape[1],
        head_dim=dim,
        scale=dim**-0.5 if scaling is None else scaling,
        softcap=softcap,
        sinks=s_aux is not None,
    )
    place = query.device, getattr(getattr(module, "config", None), "polyport_backend", None)
    if attention_mask is None and causal is None and rows > 1:
        raise RequestError(f"{type(module).__name__} gives neither a mask nor is_causal, so its attention is unclear")
    if attention_mask is None and causal and rows > 1:  # as in sdpa, later keys are a static cache's empty places
        key, value = key[:, :, :rows], value[:, :, :rows]
    if attention_mask is None and rows <= key.shape[2]:
        window = (sliding_window - 1, sliding_window - 1) if sliding_window else None
        call = _uniform_call(_bind(replace(op, causal=bool(causal), window=window), *place), count, rows, key.shape[2])
    else:
        mask = query.new_ones((1, 1, 1, key.shape[2]), dtype=torch.bool) if attention_mask is None else attention_mask
        # Layers share the masks that we make, so each is read once. A user's may change between calls.
        calls = getattr(mask, "polyport_calls", {})
        if (op, place) not in calls:
            calls[op, place] = _masked_call(op, place, mask[..., : key.shape[2]].expand(count, -1, rows, key.shape[2]))
        call = calls[op, place]
    sinks = {} if s_aux is None else {"sinks": s_aux.to(query.dtype)}
    return _WithoutGradient.apply(call, sinks, query, key, value), None


def make_mask(config: Any = None, **arguments: Any) -> Tensor | None:
    """sdpa's mask, which a model with its own attention code would misread without ever calling us."""
    models = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    if not hasattr(models, "ALL_ATTENTION_FUNCTIONS"):
        raise RequestError(
            f"models of {type(config).__name__} have their own attention code, and cannot use polyport's"
        )
    mask = AttentionMaskInterface()["sdpa"](config=config, **arguments)
    if mask is not None:
        mask.polyport_calls = {}
    return mask


@lru_cache(maxsize=64)
def _bind(op: Attention, device: torch.device, backend: str | None) -> BoundOps:
    """Several vendors share one of torch's device types, so a numbered device's platform must be found."""
    return BoundOps(op, device=str(device) if device.index is None else f"auto:{device.index}", backend=backend)


@lru_cache(maxsize=8)
def _uniform_call(bound: BoundOps, count: int, rows: int, keys: int) -> Call:
    return Call(bound, bound.batch([rows] * count, [keys] * count))


def _masked_call(op: Attention, place: tuple[torch.device, str | None], mask: Tensor) -> Call:
    causal, window, queries, keys = read_mask(mask)
    bound = _bind(replace(op, causal=causal, window=window), *place)
    if not queries:
        return Call(bound, None)
    return Call(bound, bound.batch(list(map(len, queries)), list(map(len, keys))), torch.cat(queries), torch.cat(keys))


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Call, sinks: dict[str, Tensor], *qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in qkv)
        if call.batch and call.queries is None:
            out: Any = call.bound(call.batch, q, k, v, **sinks)
        else:
            out = torch.zeros_like(q)  # for padding
            if call.batch:
                out[call.queries] = call.bound(call.batch, q[call.queries], k[call.keys], v[call.keys], **sinks)
        return out.unflatten(0, (len(qkv[0]), -1))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise RequestError("the polyport attention implementation has no gradient: train with another")


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
