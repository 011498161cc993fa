"""Ops without the engine: bind a few, describe a batch, and call them on your own tensors."""

import threading
from collections.abc import Sequence
from itertools import takewhile
from typing import ClassVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.errors import OptionError, RequestError
from polyport.kv_cache import CacheFormat, KVCache
from polyport.layers.chain import Chain
from polyport.ops import Attention, CacheOp, CacheWrite, HeadNorm, Op, PagedAttention, Rope, Step
from polyport.platform import Platform
from polyport.registry import binding, report
from polyport.registry.discovery import open_platform

_ORDER = (HeadNorm, Rope, CacheWrite, PagedAttention, Attention)


class BoundOps:
    """A run of ops on q, k and v, bound as a model's would be. Kernels take bare addresses, so inputs are checked here.

    With `pages`, it owns a `cache` of that many pages, each of `page_size` tokens. If the ops leave both `layout`
    and `page_size` at their defaults, binding chooses them.
    """

    _platforms: ClassVar[WeakValueDictionary[object, Platform]] = WeakValueDictionary()
    """Shared, or each layer would start its own threads."""
    _made_for: ClassVar[WeakKeyDictionary[Batch, object]] = WeakKeyDictionary()
    """What each batch was checked against. Layers that agree on it may share a batch."""

    def __init__(self, *ops: Op, device: str | Platform = "auto", backend: str | None = None, pages: int = 0) -> None:
        places = [_ORDER.index(type(op)) if type(op) in _ORDER else -1 for op in ops]
        if not ops or -1 in places or places != sorted(set(places)) or any(op.outputs == 1 for op in ops[:-1]):
            raise OptionError("bind takes some of HeadNorm, Rope, CacheWrite and one attention op, in that order")
        if len({(op.dtype, op.row_shapes()) for op in ops}) > 1:
            raise OptionError("the ops must agree on dtype, heads, kv_heads and head_dim")
        if any(getattr(op, "layers", 1) > 1 for op in ops):
            raise OptionError("bound ops own one layer's cache, so `layers` must be 1")
        if any(getattr(op, "masked", False) for op in ops):
            raise OptionError("bound ops take no explicit mask: use `polyport.vision.attention.VisionAttention`")
        self.platform = self._platforms.get(device) or self._platforms.setdefault(device, open_platform(device))
        weights = [op.declare_weights() for op in ops]
        self._chain = Chain(*map(Step, ops, weights))
        self._weights = {name: weight for own in weights for name, weight in own.items()}
        self._rope = next((op for op in ops if isinstance(op, Rope)), None)
        self._lock = threading.Lock()
        cached = [step for step in self._chain.steps if isinstance(step.op, CacheOp)]
        if bool(cached) != (pages > 0):
            raise OptionError("give `pages` if, and only if, an op uses the cache")
        asked = {CacheFormat(step.op.layout, step.op.page_size) for step in cached}
        if len(asked) > 1 or any(form.layout not in ("NHD", "HND") or form.page_size < 1 for form in asked):
            raise OptionError("the ops must agree on a layout, NHD or HND, and on a positive page_size")
        form = next(iter(asked - {CacheFormat()}), None)
        with self.platform.active():
            self._binding = binding.bind([self._chain], self.platform, backend, form=form)
        self.pages, self.page_size = pages, self._binding.cache_format.page_size
        reach = self._rope and (self._rope.max_positions, bool(self._rope.sections))
        self._batch_limits = pages, self.page_size, self.platform.device, reach
        if cached:
            first = cached[0].op
            self.cache = KVCache(first.kv_heads, first.head_dim, first.dtype, stored_dtype=first.cache_dtype)
            self.cache.allocate(
                pages, self._binding.cache_format, self.platform.device, self._binding.needs_clean_pages
            )
        for step in cached:
            step.cache = self.cache

    def explain(self) -> str:
        return report.explain(self._binding)

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """For sequences that fork in the middle of a page."""
        distinct = len({*targets} - {*sources}) == len(targets) == len(sources)
        if not (self.pages and distinct and all(0 <= page < self.pages for page in (*sources, *targets))):
            raise RequestError(f"each source needs a target of its own that is no source, all below {self.pages}")
        with self._lock, self.platform.active():
            self.cache.copy(*torch.tensor([sources, targets], dtype=torch.int64, device=self.platform.device))

    def batch(
        self,
        query_lens: Sequence[int],
        context_lens: Sequence[int] | None = None,
        page_table: Sequence[Sequence[int]] | None = None,
        positions: Sequence[Sequence[int]] | None = None,
    ) -> Batch:
        """Make one for each step, and pass it to every layer. A context counts this step's tokens too.

        `positions` is [3, rows], for three-axis rope only. Otherwise a token's position is its index.
        """
        queries = list(query_lens)
        contexts = queries if context_lens is None else list(context_lens)
        if (
            not queries
            or len(queries) != len(contexts)
            or not all(0 < q <= c for q, c in zip(queries, contexts, strict=True))
        ):
            raise RequestError("each sequence needs at least one query, and a context at least as long as its queries")
        decodes = len(list(takewhile(lambda pair: pair[0] == 1 < pair[1], zip(queries, contexts, strict=True))))
        kinds = [RowKind.FRESH if q == c else RowKind.CONTINUED for q, c in zip(queries, contexts, strict=True)]
        kinds[:decodes] = [RowKind.DECODE] * decodes
        axes = None if positions is None else np.asarray(positions, np.int64)
        if (None if axes is None else axes.shape) != (
            (3, sum(queries)) if self._rope and self._rope.sections else None
        ):
            raise RequestError("give `positions`, as [3, rows], if and only if the rope has sections")
        used = np.array(contexts) - 1 if axes is None else axes
        if self._rope and not 0 <= used.min() <= used.max() < self._rope.max_positions:
            raise RequestError(f"positions must be from 0 to {self._rope.max_positions - 1}")
        table = self._checked_table(page_table, contexts)
        batch = Batch.from_host(kinds, queries, contexts, table, self.page_size, self.platform.device, axes)
        self._made_for[batch] = self._batch_limits
        return batch

    def __call__(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, **weights: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Attention's output as [rows, heads, channels], or else the new q, k and v. The inputs stay as they are.

        `weights` are `sinks` for attention, and `q_gain` and `k_gain` for the head norm.
        """
        ops = self._chain.ops
        if self._made_for.get(batch) != self._batch_limits:
            raise RequestError("this batch was made for ops with another cache, rope or device")
        key_rows = int(batch.host_context_lens.sum()) if isinstance(ops[-1], Attention) else batch.rows
        if key_rows != batch.rows and len(ops) > 1:
            raise RequestError("with more keys than queries, cache-less attention must be bound by itself")
        shapes = [
            (rows, *shape) for rows, shape in zip((batch.rows, key_rows, key_rows), ops[0].row_shapes(), strict=True)
        ]
        expected = dict(zip("qkv", shapes, strict=True))
        own = {name + "_gain" * (name in "qk"): weight for name, weight in self._weights.items()}
        if weights.keys() != own.keys():
            raise RequestError(f"these ops take the weights {sorted(own)}, not {sorted(weights)}")
        expected |= {name: weight.shape for name, weight in own.items()}
        for name, tensor in ({"q": q, "k": k, "v": v} | weights).items():
            if (tensor.shape, tensor.dtype, tensor.device) != (expected[name], ops[0].dtype, batch.slots.device):
                raise RequestError(
                    f"{name} must be {ops[0].dtype} of shape {expected[name]} on {batch.slots.device}, "
                    f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
                )
        overwrites = any(op.in_place for op in ops)
        with self._lock, torch.no_grad(), self.platform.active():
            for name, weight in own.items():
                weight.fill(weights[name].detach().contiguous())
            inputs = (
                x.clone(memory_format=torch.contiguous_format) if overwrites else x.contiguous() for x in (q, k, v)
            )
            outputs = self._chain.run(batch, *inputs)
        return outputs[0].view(q.shape) if len(outputs) == 1 else tuple(outputs)

    def _checked_table(self, page_table: Sequence[Sequence[int]] | None, contexts: list[int]) -> np.ndarray:
        counts = [-(-context // self.page_size) for context in contexts]
        table = np.zeros((len(contexts), max(counts)), np.int32)
        if self.pages:
            if page_table is None or len(page_table) != len(contexts):
                raise RequestError("the cache needs a page_table with one row for each sequence")
            for row, pages, count in zip(table, page_table, counts, strict=True):
                if len(pages) < count or not all(0 <= page < self.pages for page in pages[:count]):
                    raise RequestError(f"a sequence needs {count} pages from 0 to {self.pages - 1}, and has {pages}")
                row[:count] = pages[:count]
        return table
