"""The kit must catch kernels that are wrong in the ways that real ones have been."""

from dataclasses import fields, replace

import pytest
import torch

from polyport.conformance.kit import run_kit
from polyport.ops import CacheWrite, Linear, Norm, PagedAttention, Rope, Sample
from polyport.plugin import Claim, Kernel
from support.platforms import HostPlatform
from support.toy_kernels import catalogue


def kernel(kind, spec=lambda op: {}, batch=lambda batch: {}, before=None, after=None):
    """The reference, with a changed spec, a changed batch, or something done around it."""

    class Tampered(Kernel):
        claims = (Claim(kind, *(each.name for each in fields(kind))),)

        def run(self, plan, steps, *tensors):
            [step] = steps
            tensors = (before and before(plan, step, tensors)) or tensors
            outputs = replace(step.op, **spec(step.op)).reference(replace(plan, **batch(plan)), step, *tensors)
            return (after and after(plan, step, tensors, outputs)) or outputs

    return Tampered


def reads_whole_pages(batch, step, tensors, outputs):
    return (
        outputs[0]
        + 0 * step.cache.values[batch.page_table[0, (batch.host_context_lens[0] - 1) // step.op.page_size]].sum(),
    )


def ignores_strides(batch, step, tensors):
    return tuple(x.as_strided(x.shape, x.contiguous().stride()) for x in tensors)


def writes_past_the_end(batch, step, tensors, outputs):
    tensors[0].as_strided((tensors[0].numel() + 1,), (1,))[-1] = 1


def scribbles_on_its_input(batch, step, tensors, outputs):
    tensors[0].copy_(outputs[0])


def forgets_the_last_row(batch, step, tensors, outputs):
    outputs[0][max(batch.rows - 1, 1) :] = 0


def pages_in_order(batch):
    return {
        "page_table": batch.page_table[:, :1]
        .add(torch.arange(batch.page_table.shape[1]))
        .minimum(batch.page_table.max())
    }


def top_left(batch):
    return {"host_context_lens": batch.host_context_lens.clip(max=batch.host_query_lens)}


WRONG = {
    "drops the softcap": kernel(PagedAttention, lambda op: {"softcap": None}),
    "drops the sinks": kernel(PagedAttention, lambda op: {"sinks": False}),
    "assumes the usual scale": kernel(PagedAttention, lambda op: {"scale": op.head_dim**-0.5}),
    "has a window one too wide": kernel(
        PagedAttention, lambda op: {"window": op.window and (op.window[0] + 1, op.window[1])}
    ),
    "takes square-root ALiBi as linear": kernel(PagedAttention, lambda op: {"sqrt_alibi": False}),
    "is always causal": kernel(PagedAttention, lambda op: {"causal": True}),
    "aligns its mask top-left": kernel(PagedAttention, batch=top_left),
    "assumes that pages lie in order": kernel(PagedAttention, batch=pages_in_order),
    "multiplies unused slots by zero": kernel(PagedAttention, after=reads_whole_pages),
    "ignores strides": kernel(PagedAttention, before=ignores_strides),
    "writes slot -1 to slot 0": kernel(CacheWrite, batch=lambda batch: {"slots": batch.slots.clamp(min=0)}),
    "rotates the whole head": kernel(Rope, lambda op: {"rotary_dim": op.sections and op.rotary_dim}),
    "pairs halves whatever it is told": kernel(Rope, lambda op: {"interleaved": False}),
    "reads one axis of three": kernel(Rope, lambda op: {"sections": None}),
    "keeps positions in bfloat16": kernel(Rope, batch=lambda batch: {"positions": batch.positions.bfloat16().long()}),
    "has its own epsilon": kernel(Norm, lambda op: {"eps": 1e-6}),
    "writes past the end": kernel(Norm, after=writes_past_the_end),
    "scribbles on its input": kernel(Norm, after=scribbles_on_its_input),
    "forgets the last row": kernel(Linear, after=forgets_the_last_row),
    "ignores top_p": kernel(Sample, before=lambda _, step, x: (x[0], x[1].index_fill(1, torch.tensor(2), 1), x[2])),
}


def failures(kernel):
    report = run_kit("suspect", HostPlatform(), catalogue(suspect=kernel), [torch.bfloat16])
    assert report["passed"] + len(report["failed"]) > 0
    return [each["failure"] for each in report["failed"]]


@pytest.mark.parametrize("fault", WRONG)
def test_it_catches_a_kernel_that(fault):
    assert any("raised" not in failure for failure in failures(WRONG[fault]))


@pytest.mark.parametrize("kind", [PagedAttention, CacheWrite, Rope, Norm, Linear, Sample])
def test_it_passes_the_same_kernels_without_their_faults(kind):
    assert failures(kernel(kind)) == []
