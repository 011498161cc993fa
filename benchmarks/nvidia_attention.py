"""Attention on an NVIDIA GPU: each backend, and beside each adapter its vendor's own call on the same tensors.

    python benchmarks/nvidia_attention.py [BACKEND ...]

Decode steps are replayed from a graph and prompts are launched from Python, as in the engine. A figure is one layer's
call. Planning happens once for all layers, and the host's time for it is given apart.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.conformance.batches import Extent
from polyport.conformance.trial import Scene, make_scene, worst_row_error
from polyport.ops import Attention, PagedAttention, Step
from polyport.platform import Platform
from polyport.recording import Recording
from polyport.registry.discovery import find_backends, open_platform
from polyport.registry.kernel import Candidate, Kernel, candidates, line_up

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, DTYPE = 32, 8, 128, 16, torch.bfloat16
SPEC: dict[str, Any] = {"heads": HEADS, "kv_heads": KV_HEADS, "head_dim": HEAD_DIM, "scale": HEAD_DIM**-0.5}
OPS = PagedAttention(dtype=DTYPE, layout="HND", page_size=PAGE_SIZE, **SPEC), Attention(dtype=DTYPE, **SPEC)
SIZES = [
    *((count, Extent(RowKind.DECODE, 1, keys)) for count, keys in ((1, 1024), (1, 32768), (64, 4096), (256, 1024))),
    *((count, Extent(RowKind.FRESH, rows, rows)) for count, rows in ((1, 2048), (16, 512), (4, 4096), (1, 16384))),
    (128, Extent(RowKind.CONTINUED, 64, 4160)),
    (1, Extent(RowKind.CONTINUED, 2048, 8192)),
    (1, Extent(RowKind.CONTINUED, 8192, 16384)),
]
CALLS, ROUNDS, ENOUGH_SECONDS = 8, 14, 0.7
Call = Callable[[], Tensor]


def own_fa3(scene: Scene, extent: Extent) -> Call:
    from flash_attn_interface import flash_attn_varlen_func, flash_attn_with_kvcache

    batch, cache, starts = scene.batch, scene.steps[0].cache, scene.batch.query_starts
    if extent.kind is RowKind.FRESH:
        return partial(flash_attn_varlen_func, *scene.inputs, starts, starts, extent.rows, extent.rows, causal=True)
    return partial(
        flash_attn_with_kvcache, scene.inputs[0], cache.keys, cache.values, cache_seqlens=batch.context_lens,
        page_table=batch.page_table, cu_seqlens_q=starts, max_seqlen_q=extent.rows, causal=True,
    )  # fmt: skip


def own_fa4(scene: Scene, extent: Extent) -> Call:
    from flash_attn.cute import flash_attn_varlen_func

    batch, cache = scene.batch, scene.steps[0].cache
    return lambda: flash_attn_varlen_func(
        scene.inputs[0], cache.keys, cache.values, cu_seqlens_q=batch.query_starts, max_seqlen_q=extent.rows,
        seqused_k=batch.context_lens, page_table=batch.page_table, causal=True,
    )[0]  # fmt: skip


def own_flashinfer(scene: Scene, extent: Extent) -> Call:
    import flashinfer

    batch, cache, q, starts = scene.batch, scene.steps[0].cache, scene.inputs[0], scene.batch.query_starts
    workspace, out = q.new_zeros(2**28, dtype=torch.uint8), q.new_empty(q.shape)
    heads = HEADS, KV_HEADS, HEAD_DIM
    if extent.kind is RowKind.FRESH:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace)
        wrapper.plan(starts, starts, *heads, causal=True, q_data_type=DTYPE)
        return partial(wrapper.run, *scene.inputs, out=out)
    count = extent.context // PAGE_SIZE
    pages = (
        torch.arange(batch.sequences + 1, dtype=torch.int32, device=q.device) * count,
        batch.page_table[:, :count].flatten(),
        torch.full_like(batch.context_lens, PAGE_SIZE),
    )
    if extent.kind is RowKind.DECODE:
        buffers = [torch.empty_like(each) for each in pages]
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", True, True, *buffers)
        wrapper.plan(*pages, *heads, PAGE_SIZE, q_data_type=DTYPE)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(starts, *pages, *heads, PAGE_SIZE, causal=True, q_data_type=DTYPE)
    return partial(wrapper.run, q, (cache.keys, cache.values), out=out)


def own_cudnn(scene: Scene, extent: Extent) -> Call:
    from flashinfer.cudnn import cudnn_batch_prefill_with_kv_cache

    q, lengths = scene.inputs[0], scene.batch.context_lens.view(-1, 1, 1, 1)
    strides = *(x.stride(0) for x in scene.inputs), HEADS * HEAD_DIM
    offsets = {f"batch_offsets_{x}": scene.batch.query_starts * n for x, n in zip("qkvo", strides, strict=True)}
    workspace = q.new_empty(2**27, dtype=torch.uint8)
    return lambda: cudnn_batch_prefill_with_kv_cache(
        *scene.inputs, SPEC["scale"], workspace, max_token_per_sequence=extent.rows, max_sequence_kv=extent.rows,
        actual_seq_lens_q=lengths, actual_seq_lens_kv=lengths, causal=True, return_lse=False, **offsets,
    )[0]  # fmt: skip


OWN_CALLS = {"fa3": own_fa3, "fa4": own_fa4, "flashinfer": own_flashinfer, "flashinfer_cudnn": own_cudnn}


def first_candidate(backend: str, kernels: tuple[type[Kernel], ...], kind: RowKind) -> Candidate | None:
    ops = OPS if kind is RowKind.FRESH else OPS[:1]
    offers = (each for op in ops for kernel in kernels for each in candidates(backend, kernel, [op]))
    return next((each for each in offers if kind in each.kernel.kinds), None)


def repeated(function: Callable[[Batch], Tensor], platform: Platform, batch: Batch, replayed: bool) -> Call:
    def calls(batch: Batch) -> Tensor:
        for _ in range(CALLS):
            out = function(batch)
        return out

    calls(batch)
    return partial(Recording(platform.recorder(), calls, batch).replay if replayed else calls, batch)


def microseconds(runs: list[Call]) -> list[float]:
    """Medians. The runs take turns in going first, since the clock falls as the chip warms."""
    times: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + ENOUGH_SECONDS * len(runs)
    for turn in range(ROUNDS):
        if turn and turn % 2 == 0 and time.perf_counter() > deadline:
            break
        for run, own in list(zip(runs, times, strict=True))[:: -1 if turn % 2 else 1]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            run()
            start.record()
            run()
            end.record()
            end.synchronize()
            own.append(1000 * start.elapsed_time(end) / CALLS)
    return [statistics.median(own) for own in times]


def planning_microseconds(kernel: Kernel, batch: Batch) -> float:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        kernel.plan(batch)
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def measure(candidate: Candidate, platform: Platform, count: int, extent: Extent) -> str:
    scene, kernel = make_scene(candidate, platform, [extent] * count), candidate.kernel(candidate.ops, platform)
    steps: tuple[Step, ...] = line_up(candidate.ops, scene.steps)
    replayed = extent.kind is RowKind.DECODE and bool(kernel.recorded_by)
    planning = planning_microseconds(kernel, scene.batch)
    plan = kernel.replan(scene.batch, None) if replayed and kernel.replans else kernel.plan(scene.batch)
    functions = [lambda _: kernel.run(plan, steps, *scene.inputs)[0]]
    if candidate.backend in OWN_CALLS:
        own = OWN_CALLS[candidate.backend](scene, extent)
        assert worst_row_error(functions[0](scene.batch), own().flatten(1)) < OPS[0].tolerance
        functions.append(lambda _: own())
    ours, *theirs = microseconds([repeated(each, platform, scene.batch, replayed) for each in functions])
    if extent.kind is RowKind.DECODE:
        rate = f"{2 * count * extent.context * KV_HEADS * HEAD_DIM * DTYPE.itemsize / ours / 1e6:.2f} TB/s"
    else:
        pairs = count * extent.rows * (extent.context - extent.rows / 2)
        rate = f"{4 * pairs * HEADS * HEAD_DIM / ours / 1e6:.0f} TFLOP/s"
    beside = "".join(f"  own call {each:8.1f} us ({ours / each - 1:+.1%})" for each in theirs)
    return f"{ours:9.1f} us  {rate:>12}  plan {planning:5.0f} us{beside}"


@torch.inference_mode()
def main(backends: list[str]) -> None:
    platform = open_platform("cuda")
    catalogue = find_backends(platform)
    print(*platform.describe().values(), catalogue.versions, sep=", ")
    for count, extent in SIZES:
        print(f"{str(extent.kind.name).lower()}: {count} x {extent.rows} rows, context {extent.context}")
        for backend in backends:
            candidate = first_candidate(backend, catalogue.kernels.get(backend, ()), extent.kind)
            if candidate and not candidate.objections(platform):
                print(f"  {backend:17}{measure(candidate, platform, count, extent)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["triton", "sdpa", *OWN_CALLS])
