"""The host's work for one decode step, as the batch, the queue and the context grow: `python benchmarks/host_step.py`.

The model's kernels are left out, so what is timed is scheduling, building inputs and collecting tokens.
With two ranks, each step's message really reaches a second process. The model's collectives are left out too.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from polyport import LLM, SamplingParams
from polyport.parallel import world
from polyport.parallel.launcher import on_loopback
from polyport_platforms.cpu.team import Team

CONFIG = {
    "model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2, "vocab_size": 64, "max_position_embeddings": 16384,
}  # fmt: skip


def microseconds_per_step(folder: str, batch: int, waiting: int, context: int, **layout: object) -> float:
    limits = {"max_num_seqs": batch, "max_num_batched_tokens": 2**16}
    with LLM(folder, load_format="dummy", device="cpu", **limits, **layout) as llm:
        prompts = [llm.prompts.read({"prompt_token_ids": [1] * length}) for length in [context] * batch + [8] * waiting]
        times, step = [], llm.engine.step

        def timed_step() -> None:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)

        with mock.patch.object(Team, "_execute", lambda *_: None), mock.patch.object(llm.engine, "step", timed_step):
            next(llm.results(prompts, SamplingParams(max_tokens=300, ignore_eos=True), use_tqdm=False))
    return statistics.median(times) * 1e6


def as_one_of_two_ranks(folder: str, *sizes: str) -> None:
    make = world.StepGroups

    def silence(shards: Any, *others: Any) -> world.StepGroups:
        shards.all_reduce = shards.broadcast = lambda x: x
        shards.all_gather = lambda x: x.new_empty((2 * len(x), *x.shape[1:]))
        return make(shards, *others)

    with mock.patch.object(world, "StepGroups", silence), on_loopback():
        layout = {"tensor_parallel_size": 2, "distributed_executor_backend": "torchrun"}
        print(f"with two ranks: {microseconds_per_step(folder, *map(int, sizes), **layout):.0f} us")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for sizes in ((1, 0, 1000), (32, 1000, 1000), (32, 10_000, 1000), (32, 1000, 10_000), (320, 1000, 1000)):
            print("batch {}, waiting {}, context {}:".format(*sizes), f"{microseconds_per_step(folder, *sizes):.0f} us")
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
            subprocess.run([*torchrun, __file__, folder, *map(str, sizes)], check=True)


if __name__ == "__main__":
    as_one_of_two_ranks(*sys.argv[1:]) if sys.argv[1:] else main()
