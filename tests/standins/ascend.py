"""Stand-ins for torch_npu, from its operator schemas, Huawei's op-plugin documents and the calls in vllm-ascend.

Each takes only the arguments that it models. Where the documents leave a result undefined, it is NaN or an error.
"""

import math
from functools import partial, wraps
from itertools import pairwise
from types import SimpleNamespace

import torch

from polyport_platforms.npu import NpuPlatform
from standins.common import FLOATS, HALVES, attend_varlen, check_tensor, require, rms_norm, rotate
from standins.delta_rule import Recurrence, check_gates, check_inputs
from support.emulation import Graph, capturing, device_api, emulate, vendor_call

DEVICE = "npu"
INDICES = (torch.int32, torch.int64)
UNLIMITED = 2147483647
ND, FRACTAL_NZ = 2, 29
CHIPS = {
    "A2": (223, "Ascend910B3"),
    "A3": (253, "Ascend910_9382"),
    "A5": (260, "Ascend950"),
    "310P": (202, "Ascend310P3"),
}
NEWER = ("A2", "A3", "A5")


def on(*chips):
    """Marks an operator, with the chips that have it."""

    def mark(method):
        method.chips = chips or tuple(CHIPS)
        return method

    return mark


def format_of(tensor):
    return getattr(tensor.untyped_storage(), "acl_format", ND)


def host_list(name, values, running=False):
    require(type(values) is list and all(type(n) is int and n >= 0 for n in values), f"{name} must be a list of ints")
    require(not running or values == sorted(values), f"{name} must hold running totals")
    return values


def check_triangle(mask, dtypes, hidden=1, tiled=False):
    check_tensor("the mask", mask, dtypes, (1, 128, 2048, 16) if tiled else (2048, 2048), contiguous=True)
    require(format_of(mask) == (FRACTAL_NZ if tiled else ND), "the mask has the wrong memory format")
    for index in (0, 700, 2047):
        row = mask[0, :, index].flatten() if tiled else mask[index]
        fits = not row[: index + 1].any() and bool((row[index + 1 :] == hidden).all())
        require(fits, f"the mask must be {hidden} above the diagonal and 0 elsewhere")


def check_pages(table, lengths, pool):
    check_tensor("block_table", table, torch.int32, (len(lengths), None), contiguous=True)
    require(max(lengths) <= table.shape[1] * pool.shape[1], "block_table is too narrow")


def scatter(key, value, pools, slots, slot_types):
    """`pools` are indexed [page, token, ...]. Skipping slot -1 is undocumented, but vllm-ascend's graphs rely on it."""
    check_tensor("the slots", slots, slot_types, (len(key),), contiguous=True)
    kept = slots != -1
    used, (pages, page_size) = slots[kept].long(), pools[0].shape[:2]
    require(len(used.unique()) == len(used), "slots must be unique")
    require(bool(((used >= 0) & (used < pages * page_size)).all()), "a slot is out of range")
    for rows, pool in zip((key, value), pools, strict=True):
        check_tensor("key and value", rows, pool.dtype, (len(slots), None, None), contiguous=True)
        pool[used // page_size, used % page_size] = rows[kept].reshape(-1, *pool.shape[2:])


def delta_rows(query, key, value, g, beta, scale, dtype, states, state_types, most_heads, most_channels):
    shape = check_inputs(query, key, value, dtype)
    require(shape[0] <= most_heads and max(shape[1:]) <= most_channels, "too many heads or channels")
    check_gates(value, torch.float32, g=g)
    check_gates(value, dtype, beta=beta)
    check_tensor("the state", states, state_types, (None, *shape), contiguous=True)
    require(isinstance(scale, float), "scale cannot be empty")
    return Recurrence(query, key, value, g, beta, scale)


def starts_from(lengths):
    check_tensor("actual_seq_lengths", lengths, torch.int32, (None,), contiguous=True)
    return [0, *lengths.cumsum(0).tolist()]


def recurrent_delta_rule(query, key, value, g, beta, scale, dtype, state, lengths, slots):
    """That a length may be 0 is undocumented, but vllm-ascend's sources of the operator skip such a sequence."""
    rows = delta_rows(query, key, value, g, beta, scale, dtype, state, dtype, 256, 512)
    check_tensor("ssm_state_indices", slots, torch.int32, (len(query),), contiguous=True)
    require(slots.min() >= 0 and lengths.max() <= 8, "no slot may be negative, and no sequence longer than 8")
    require(len(state) >= len(query), "the state needs as many slots as there are rows")
    return rows.in_place(state, starts_from(lengths), slots.tolist())


@vendor_call
def npu_recurrent_gated_delta_rule_310(
    query, key, value, beta, state, actual_seq_lengths, ssm_state_indices, g, gk, num_accepted_tokens, scale_value=1.0
):
    """vllm-ascend's own operator."""
    require(gk is None and num_accepted_tokens is None, "only their absence is modelled")
    return recurrent_delta_rule(
        query, key, value, g, beta, scale_value, torch.float16, state, actual_seq_lengths, ssm_state_indices
    )


class Operators:
    """What `torch_npu` holds."""

    def __init__(self, chip, runtime, overflows):
        self.chip, self.runtime, self.overflows = chip, runtime, overflows
        self.floats = (torch.float16, torch.float32) if chip == "310P" else FLOATS

    # Attention on A2, A3 and A5

    @on(*NEWER)
    def npu_fused_infer_attention_score(
        self, query, key, value, *, atten_mask=None, actual_seq_lengths=None, actual_seq_lengths_kv=None,
        block_table=None, num_heads=1, scale=1.0, input_layout="BSH", num_key_value_heads=0, sparse_mode=0,
        block_size=0,
    ):  # fmt: skip
        return self._fused(
            query, key, value, atten_mask, actual_seq_lengths, actual_seq_lengths_kv, block_table, num_heads,
            num_key_value_heads, scale, input_layout, sparse_mode, block_size, None,
        )  # fmt: skip

    @on(*NEWER)
    def npu_fused_infer_attention_score_v2(
        self, query, key, value, *, atten_mask=None, actual_seq_qlen=None, actual_seq_kvlen=None, block_table=None,
        learnable_sink=None, num_query_heads=1, num_key_value_heads=0, softmax_scale=1.0, input_layout="BSH",
        sparse_mode=0, block_size=0,
    ):  # fmt: skip
        return self._fused(
            query, key, value, atten_mask, actual_seq_qlen, actual_seq_kvlen, block_table, num_query_heads,
            num_key_value_heads, softmax_scale, input_layout, sparse_mode, block_size, learnable_sink,
        )  # fmt: skip

    def _fused(self, q, k, v, mask, ends, lengths, table, heads, kv_heads, scale, layout, mode, page_size, sinks):
        require(layout == "TND" and mode in (0, 3), "only TND, with no mask or a causal one, is modelled")
        kv_heads = kv_heads or heads
        check_tensor("query", q, HALVES, (None, heads, None), contiguous=True)
        require(q.shape[2] in (64, 128, 256), "error 561002: unsupported head size")
        require(heads % kv_heads == 0 and heads // kv_heads <= 64 and heads <= 256, "unsupported head counts")
        require(page_size in (128, 256, 384, 512), "block_size must be a multiple of 128 up to 512")
        for pool in (k, v):
            check_tensor("the cache", pool, q.dtype, (None, page_size, kv_heads * q.shape[2]), contiguous=True)
        require(host_list("query lengths", ends, running=True)[-1] == len(q), "the last total must be the row count")
        require(len(host_list("key lengths", lengths)) == len(ends) <= 4096, "error 561002: wrong number of lengths")
        check_pages(table, lengths, k)
        if mode:
            check_triangle(mask, (torch.bool, torch.int8, torch.uint8))
        else:
            require(mask is None, "sparse_mode 0 takes no mask under TND")
        if sinks is not None:
            check_tensor("learnable_sink", sinks, torch.bfloat16, (heads,))
            require(q.shape[2] <= 128, "sinks need a head size of at most 128")
        k, v = (pool.unflatten(2, (kv_heads, -1)) for pool in (k, v))
        out = attend_varlen(q, k, v, [0, *ends], lengths, table, True, scale=scale, causal=mode == 3, sinks=sinks)
        return out, torch.zeros(1)

    @on(*NEWER)
    def npu_fusion_attention(
        self, query, key, value, head_num, input_layout, *, atten_mask=None, scale=1.0, pre_tockens=UNLIMITED,
        next_tockens=UNLIMITED, actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0,
    ):  # fmt: skip
        require(input_layout == "TND", "only TND is modelled")
        check_tensor("query", query, FLOATS, (None, head_num, None), contiguous=True)
        require(query.shape[2] <= 768 and head_num <= 256 and head_num % key.shape[1] == 0, "unsupported heads")
        ends, key_ends = (host_list("lengths", each, running=True) for each in (actual_seq_qlen, actual_seq_kvlen))
        require(len(ends) == len(key_ends) <= 1024 and ends[-1] == len(query), "wrong query lengths")
        for x in (key, value):
            check_tensor("key and value", x, query.dtype, (key_ends[-1], None, query.shape[2]), contiguous=True)
        lengths = [stop - start for start, stop in pairwise([0, *key_ends])]
        require(all(lengths), "a sequence has no keys")
        window = (-1, -1)  # without a mask, the mode and the band are ignored
        if atten_mask is not None:
            check_triangle(atten_mask, (torch.bool, torch.uint8))
            window = {3: (-1, 0), 4: (pre_tockens, next_tockens)}[sparse_mode]
        out = attend_varlen(query, key, value, [0, *ends], lengths, scale=scale, window=window)
        return out, torch.empty(0), torch.empty(0), torch.empty(0), 0, 0, 0

    @on(*NEWER)
    def npu_scatter_pa_kv_cache(self, key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
        require(cache_mode in ("Norm", None), "the default cache_mode needs a tiled cache")
        for pool in (key_cache, value_cache):
            check_tensor("the cache", pool, FLOATS, (None, None, *key.shape[1:]), contiguous=True)
        scatter(key, value, (key_cache, value_cache), slot_mapping, INDICES)

    # The ATB library, as the 310P uses it

    def _tiled(self, *pools):
        for pool in pools:
            check_tensor("the cache", pool, torch.float16, (None, None, None, 16), contiguous=True)
            require(format_of(pool) == FRACTAL_NZ and pool.shape[2] in (64, 128), "the cache must be FRACTAL_NZ")
        return [pool.permute(0, 2, 1, 3) for pool in pools]

    def _check_query(self, query, out, heads):
        check_tensor("query", query, torch.float16, (None, heads, None), contiguous=True)
        check_tensor("out", out, torch.float16, tuple(query.shape), contiguous=True)
        require(query.shape[2] % 16 == 0 and query.shape[2] <= 256, "unsupported head size")

    def _starts(self, seq_len, rows):
        check_tensor("seq_len", seq_len, torch.int32, (None,), device=False)
        require(not capturing() and seq_len.sum() == rows, "seq_len must add up to the rows, outside any graph")
        return [0, *seq_len.cumsum(0).tolist()]

    def _paged(self, query, pools, kv_heads, heads, scale, table, context_lens, starts, out):
        self._check_query(query, out, heads)
        k, v = (pool.reshape(*pool.shape[:2], kv_heads, query.shape[2]) for pool in self._tiled(*pools))
        require(k.shape[1] * query.shape[2] <= 16384, "block_size * head_size is too large")
        check_tensor("context_lens", context_lens, torch.int32, (len(starts) - 1,))
        check_pages(table, context_lens.tolist(), k)
        out.copy_(attend_varlen(query, k, v, starts, context_lens.tolist(), table, True, scale=scale, causal=True))

    def _whole(self, query, key, value, seq_len, scale, heads, kv_heads, out, causal):
        self._check_query(query, out, heads)
        for x in (key, value):
            check_tensor("key and value", x, torch.float16, (len(query), kv_heads, query.shape[2]), contiguous=True)
        starts = self._starts(seq_len, len(query))
        out.copy_(attend_varlen(query, key, value, starts, seq_len.tolist(), scale=scale, causal=causal))

    @on("310P")
    def _npu_reshape_and_cache(self, key, value, key_cache, value_cache, slot_indices):
        scatter(key, value, self._tiled(key_cache, value_cache), slot_indices, torch.int32)

    @on("310P")
    def _npu_paged_attention(
        self, query, key_cache, value_cache, num_kv_heads, num_heads, scale_value, block_table, context_lens, out
    ):
        pools, starts = (key_cache, value_cache), range(len(query) + 1)
        self._paged(query, pools, num_kv_heads, num_heads, scale_value, block_table, context_lens, starts, out)

    @on("310P")
    def _npu_paged_attention_splitfuse_v2(
        self, query, key_cache, value_cache, block_table, context_lens, mask, seq_len, num_kv_heads, num_heads,
        scale_value, *, mask_type=5, out,
    ):  # fmt: skip
        require(mask_type == 5, "the fixed mask needs mask_type 5")
        check_triangle(mask, torch.float16, hidden=-10000)
        pools, starts = (key_cache, value_cache), self._starts(seq_len, len(query))
        require(bool(((seq_len > 0) & (seq_len <= context_lens)).all()), "padding is not known to be borne")
        self._paged(query, pools, num_kv_heads, num_heads, scale_value, block_table, context_lens, starts, out)

    @on("310P")
    def _npu_flash_attention_unpad(self, query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out):
        self._whole(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out, causal=False)

    @on("310P")
    def _npu_flash_attention_v3(
        self, query, key, value, mask, seq_len, scale_value, num_heads, num_kv_heads, *, mask_type=3, out
    ):
        require(mask_type == 3, "the fixed mask needs mask_type 3")
        check_triangle(mask, torch.float16, hidden=-math.inf, tiled=True)
        self._whole(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out, causal=True)

    @on("310P")
    def _npu_rotary_embedding(self, positions, query, key, head_size, cos_sin_cache, is_neox_style):
        check_tensor("positions", positions, INDICES, (len(query),), contiguous=True)
        check_tensor("cos_sin_cache", cos_sin_cache, torch.float16, (None, head_size), contiguous=True)
        for x in (query, key):
            check_tensor("query and key", x, torch.float16, (len(positions), None), contiguous=True)
            heads = x.unflatten(1, (-1, head_size))
            heads.copy_(rotate(heads, *cos_sin_cache[positions].chunk(2, 1), not is_neox_style))

    # The gated delta rule

    @on("A2", "A3")
    def npu_recurrent_gated_delta_rule(
        self, query, key, value, state, *, beta=None, scale=None, actual_seq_lengths=None, ssm_state_indices=None,
        g=None,
    ):  # fmt: skip
        return recurrent_delta_rule(
            query, key, value, g, beta, scale, torch.bfloat16, state, actual_seq_lengths, ssm_state_indices
        )

    @on(*NEWER)
    def npu_chunk_gated_delta_rule(
        self, query, key, value, *, beta=None, initial_state=None, actual_seq_lengths=None, scale=None, g=None
    ):
        state_types = (torch.bfloat16, *[torch.float32] * (self.chip == "A5"))
        rows = delta_rows(query, key, value, g, beta, scale, torch.bfloat16, initial_state, state_types, 64, 128)
        require(max(query.abs().max(), key.abs().max()) <= 1, "query and key must be normalised")
        if self.overflows and g.min() < -1:
            return rows.out, torch.full_like(initial_state, math.nan)
        return rows.chunked(initial_state, starts_from(actual_seq_lengths))

    # Memory formats

    def _in_format(self, tensor, acl_format):
        """Unless internal formats are allowed, the request is ignored."""
        tensor.untyped_storage().acl_format = acl_format if self.runtime.config.allow_internal_format else ND
        return tensor

    @on()
    def empty_with_format(self, size, *, dtype=None, device=None, acl_format=2):
        require(isinstance(device, torch.device), "device must be an NPU")
        return self._in_format(torch.full(size, math.nan, dtype=dtype), acl_format)

    @on()
    def npu_format_cast(self, tensor, /, acl_format):
        check_tensor("self", tensor, self.floats, contiguous=True)
        return self._in_format(tensor.clone(), acl_format)

    # Rope, norms and the activation

    @on("A2", "A3")
    def npu_mrope(
        self, positions, query, key, cos_sin_cache, head_size, *, mrope_section=None, rotary_mode="half",
        cache_mode="default",
    ):  # fmt: skip
        check_tensor("cos_sin_cache", cos_sin_cache, FLOATS, (None, None))
        for x in (query, key):
            check_tensor("query and key", x, cos_sin_cache.dtype, (positions.shape[-1], None))
        width, step = cos_sin_cache.shape[1], 64 // query.itemsize
        require(width <= head_size and width % step == head_size % step == 0, f"sizes must be multiples of {step}")
        rows = cos_sin_cache[positions].unflatten(-1, (2, -1))
        if mrope_section in (None, [0, 0, 0]):
            check_tensor("positions", positions, INDICES, (None,))
            require(cache_mode == "default", "plain rope has only the default cache_mode")
        else:
            check_tensor("positions", positions, INDICES, (3, None))
            require(mrope_section in ([16, 24, 24], [24, 20, 20], [8, 12, 12]), "unsupported mrope_section")
            require(2 * sum(mrope_section) == width, "mrope_section must cover the table")
            time, height, _ = mrope_section
            columns = {
                "default": (slice(time, time + height), slice(time + height, None)),
                "interleave": (slice(1, 3 * height, 3), slice(2, 3 * height, 3)),
            }[cache_mode]
            for axis, own in enumerate(columns, 1):
                rows[0, ..., own] = rows[axis, ..., own]
            rows = rows[0]
        interleaved = {"half": False, "interleaved": True}[rotary_mode]
        return tuple(
            rotate(x.unflatten(1, (-1, head_size)), *rows.unbind(1), interleaved).flatten(1) for x in (query, key)
        )

    @on()
    def npu_apply_rotary_pos_emb(self, query, key, cos, sin, layout="BSND", rotary_mode="half"):
        require(layout == "BSND" and rotary_mode in ("half", "interleave"), "unknown layout or rotary_mode")
        batch, rows, _, width = query.shape
        fits = width <= 1024 if self.chip == "A5" else width in (64, 128) and rotary_mode == "half"
        require(fits, f"the {self.chip} cannot rotate {width} channels in the mode {rotary_mode}")
        for table in (cos, sin):
            check_tensor("cos and sin", table, self.floats, (batch, rows, 1, width), contiguous=True)
        for x in (query, key):
            check_tensor("query and key", x, cos.dtype, (batch, rows, None, width), contiguous=True)
            if rotary_mode == "half":
                turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
            else:
                turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
            x.copy_(x.double() * cos + turned.double() * sin)
        return query, key

    def _normalised(self, x, gamma, epsilon, offset=0):
        check_tensor("the input", x, self.floats)
        check_tensor("gamma", gamma, x.dtype, x.shape[-1:])
        require(x.numel() and (self.chip != "310P" or gamma.nbytes >= 32), "the input is too small")
        return rms_norm(x, gamma.double() + offset, epsilon), torch.full((*x.shape[:-1], 1), math.nan)

    @on()
    def npu_rms_norm(self, x, /, gamma, epsilon=1e-06):
        return self._normalised(x, gamma, epsilon)

    @on("A2", "A3")
    def npu_gemma_rms_norm(self, x, /, gamma, epsilon=1e-06):
        require(x.is_contiguous(), "the input must be contiguous")
        return self._normalised(x, gamma, epsilon, offset=1)

    @on()
    def npu_add_rms_norm(self, x1, x2, gamma, epsilon=1e-06):
        self._normalised(x1, gamma, epsilon)
        check_tensor("x2", x2, x1.dtype, tuple(x1.shape))
        return rms_norm(x1 + x2, gamma, epsilon), torch.full((*x1.shape[:-1], 1), math.nan), x1 + x2

    @on()
    def npu_swiglu(self, x, /, dim=-1):
        check_tensor("the input", x, self.floats, contiguous=True)
        require(x.numel() and x.shape[dim] % (32 if self.chip == "310P" else 2) == 0, "unsupported size")
        gate, up = x.double().chunk(2, dim)
        return (gate * gate.sigmoid() * up).to(x.dtype)


class Runtime:
    """The graphs of `torch.npu`. A replay stalls until every event that it waits for has been recorded."""

    def __init__(self):
        self.config = SimpleNamespace(allow_internal_format=False)
        self.updated_lengths = []
        """The key lengths of each update."""
        self.log = {}
        """(operator, *keywords) -> the (args, kwargs) of the latest such call."""
        self.graph = self.stalled = self.updating = self.group_start = None
        self.main_stream = object()
        runtime = self

        class NPUGraph(Graph):
            def capture_begin(self, pool=None, capture_error_mode="global"):
                super().capture_begin(pool, capture_error_mode)
                runtime.graph, self.awaited, self.in_flight = self, [], False

            def replay(self):
                require(runtime.stalled is None, "deadlock: a graph still waits for an event")
                runtime.stalled = self
                self.resume()

            def resume(self):
                if all(event.is_set for event in self.awaited):
                    super().replay()
                    runtime.stalled, self.in_flight = None, True
                    runtime.unfinished.append(self)
                    for event in self.awaited:
                        event.is_set = not event.resets

        class ExternalEvent:
            is_set = resets = False

            def wait(self, stream):
                self.graph = runtime.graph
                self.graph.awaited.append(self)

            def reset(self, stream):
                self.resets = True

            def record(self, stream):
                require(stream is not runtime.main_stream, "deadlock: the graph's own stream is stalled")
                self.is_set = True
                if runtime.stalled is self.graph:
                    self.graph.resume()

        class Event:
            covered = ()

            def record(self):
                require(runtime.stalled is None, "deadlock: a graph still waits for an event")
                runtime.unfinished = [graph for graph in dict.fromkeys(runtime.unfinished) if graph.in_flight]
                self.covered = list(runtime.unfinished)

            def query(self):
                return False

            def synchronize(self):
                for graph in self.covered:
                    graph.in_flight = False

        self.unfinished = []
        self.classes = {"NPUGraph": NPUGraph, "ExternalEvent": ExternalEvent, "Event": Event}

    def graph_task_group_begin(self, stream):
        require(capturing() and self.group_start is None, "a task group needs a capture, and cannot nest")
        self.group_start = len(self.graph.calls)

    def graph_task_group_end(self, stream):
        start, self.group_start = self.group_start, None
        require(len(self.graph.calls) == start + 1, "a task group holds exactly one operator")
        return self.graph, start

    def graph_task_update_begin(self, stream, handle):
        require(stream is not self.main_stream, "deadlock: the graph's own stream is stalled")
        require(not handle[0].in_flight, "the update may overtake the previous replay")
        self.updating = handle

    def graph_task_update_end(self, stream):
        require(self.updating is None, "the update issued no operator")

    def out_overload(self, operator):
        """Writes into given memory. Within an update it does not run, but replaces the captured call."""

        def out(*, workspace, out, **arguments):
            check_tensor("workspace", workspace, torch.uint8)
            check_tensor("the output", out[0], arguments["query"].dtype, tuple(arguments["query"].shape))
            check_tensor("softmax_lse", out[1], FLOATS)
            out[0].copy_(operator(**arguments)[0])

        out.__name__ = f"{operator.__name__}.out"
        launch = vendor_call(out)

        def launch_or_update(**arguments):
            if self.updating is None:
                return launch(**arguments)
            (graph, index), self.updating = self.updating, None
            require(graph.calls[index][0] is out, "an update must issue the operator that was captured")
            graph.calls[index] = (out, (), arguments, [])
            self.updated_lengths.append(arguments.get("actual_seq_lengths_kv") or arguments["actual_seq_kvlen"])
            return None

        return launch_or_update


def _members(chip, runtime, has_atb, overflows):
    operators = Operators(chip, runtime, overflows)

    def logged(name, function):
        def call(*args, **kwargs):
            runtime.log[name, *kwargs] = args, kwargs
            return function(*args, **kwargs)

        return call

    def guarded(method):
        @wraps(method)
        def call(*args, **kwargs):
            if method.__name__.startswith("_") and not has_atb:  # the names exist all the same
                raise OSError(None, "libatb.so was not found: is NNAL installed?")
            require(chip in method.chips, f"the {chip} has no {method.__name__}")
            return method(*args, **kwargs)

        return call

    def get_max_workspace(**arguments):
        return torch.zeros(64, dtype=torch.uint8)

    methods = {name: guarded(getattr(operators, name)) for name in OPERATOR_NAMES}
    members = {name: logged(name, vendor_call(method)) for name, method in methods.items()}
    for name in ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"):
        members[name].out = logged(f"{name}.out", runtime.out_overload(methods[name]))
        members[f"_{name}_get_max_workspace"] = logged(f"_{name}_get_max_workspace", vendor_call(get_max_workspace))
    return members


OPERATOR_NAMES = [name for name, member in vars(Operators).items() if hasattr(member, "chips")]


def emulate_chip(chip, runtime=None, has_atb=True, overflows=False, has_vllm_ascend=True, **overrides):
    """With `overflows`, the chunked delta rule is only as documented. `overrides` replace parts of `torch.npu`."""
    runtime = runtime or Runtime()
    version, name = CHIPS[chip]
    members = {
        **runtime.classes,
        **{name: getattr(runtime, name) for name in dir(Runtime) if name.startswith("graph_task_")},
        "config": runtime.config,
        "current_stream": lambda: runtime.main_stream,
        "get_soc_version": lambda: version,
        "set_compile_mode": lambda *, jit_compile: None,
        "utils": SimpleNamespace(get_cann_version={"CANN": "9.1.0", "DRIVER": "25.5.0"}.get),
    }
    api = device_api({"name": name}, "NPUGraph", **members | overrides)
    modules = {
        "torch_npu": _members(chip, runtime, has_atb, overflows),
        "torch_npu._C": {"_weak_ref_tensor": lambda x: x},
    }
    custom = SimpleNamespace()

    def enable_custom_op():
        custom.npu_recurrent_gated_delta_rule_310 = npu_recurrent_gated_delta_rule_310
        return True

    modules |= {"vllm_ascend.utils": {"enable_custom_op": enable_custom_op}} if has_vllm_ascend else {"vllm_ascend": {}}
    return emulate(NpuPlatform, api, modules, [(torch.ops, "_C_ascend", custom)])


SETUPS = {chip: partial(emulate_chip, chip) for chip in CHIPS}
