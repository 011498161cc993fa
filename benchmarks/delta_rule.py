"""Our delta rule beside flash-linear-attention's (`pip install fla-core`), on Qwen3.5-9B's heads. It needs a GPU.

Both sides start from the same raw q, k, v and gates, and are replayed as graphs, so neither pays for Python.
"""

from collections.abc import Callable

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from torch import Tensor
from triton.testing import do_bench_cudagraph

from polyport.batch import RowKind
from polyport.conformance.batches import Extent
from polyport.conformance.trial import make_scene, worst_row_error
from polyport.ops import DeltaRule
from polyport.registry.discovery import open_platform
from polyport.registry.kernel import Candidate, line_up
from polyport_backends.triton.delta_chunks import DeltaChunks
from polyport_backends.triton.delta_steps import DeltaSteps

OP = DeltaRule(dtype=torch.bfloat16, key_heads=16, value_heads=32, key_dim=128, value_dim=128)
SIZES = ((1, 8192), (1, 32768), (1, 1024), (16, 512), (1, 1), (32, 1), (256, 1))


def both_sides(sequences: int, rows: int) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    platform, decodes = open_platform("cuda"), rows == 1
    candidate = Candidate("triton", DeltaSteps if decodes else DeltaChunks, (OP,))
    extent = Extent(RowKind.DECODE if decodes else RowKind.CONTINUED, rows, rows + 64)
    scene = make_scene(candidate, platform, [extent] * sequences)
    kernel, [step], slots = candidate.kernel(candidate.ops, platform), scene.steps, scene.batch.states
    plan, steps = kernel.plan(scene.batch), line_up(candidate.ops, scene.steps)

    # The peer gets its gates ready made and its inputs contiguous, and leaves no snapshots.
    inputs = (*OP.split(scene.inputs[1]), *OP.gates(step, scene.inputs[0]))
    q, k, v, g, beta = (each.unflatten(0, (sequences, rows)).contiguous() for each in inputs)
    options = {"g": g, "beta": beta.to(OP.dtype), "initial_state": step.state.data[slots.sources.long()]}
    peer = fused_recurrent_gated_delta_rule if decodes else chunk_gated_delta_rule
    return (
        lambda: kernel.run(plan, steps, *scene.inputs)[0],
        lambda: peer(q, k, v, **options, output_final_state=True, use_qk_l2norm_in_kernel=True)[0],
    )


@torch.no_grad()
def main() -> None:
    for sequences, rows in SIZES:
        ours, theirs = both_sides(sequences, rows)
        error = worst_row_error(ours(), theirs().view(sequences * rows, -1))
        times = [1000 * do_bench_cudagraph(side, rep=10, return_mode="median") for side in (ours, theirs)]
        print(f"{sequences} x {rows}: ours {times[0]:.1f} us, fla {times[1]:.1f} us, apart by {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
