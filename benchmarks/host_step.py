"""The host's work for one decode step, as the batch, the queue and the context grow: `python benchmarks/host_step.py`.

The model's kernels and collectives are left out, so what is timed is scheduling, building inputs, collecting tokens
and, with a second rank, telling it about the step.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from polyport import LLM, SamplingParams
from polyport.group import Group
from polyport_platforms.cpu.team import Team

CONFIG = {
    "model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2, "vocab_size": 64, "max_position_embeddings": 16384,
}  # fmt: skip


def microseconds_per_step(folder: str, batch: int, waiting: int, context: int, ranks: int) -> float:
    limits = {"max_num_seqs": batch, "max_num_batched_tokens": 2**16, "tensor_parallel_size": ranks}
    with LLM(folder, load_format="dummy", device="cpu", **limits) as llm:
        prompts = [llm.prompts.read({"prompt_token_ids": [1] * length}) for length in [context] * batch + [8] * waiting]
        times, step = [], llm.engine.step

        def timed_step() -> None:
            times.append(-time.perf_counter())
            step()
            times[-1] += time.perf_counter()

        def untimed(collective: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any) -> Any:
                times[-1] += time.perf_counter()
                result = collective(*arguments)
                times[-1] -= time.perf_counter()
                return result

            return call

        collectives = {name: untimed(getattr(Group, name)) for name in ("all_reduce", "all_gather", "broadcast")}
        with (
            mock.patch.object(Team, "_execute", lambda *_: None),
            mock.patch.object(llm.engine, "step", timed_step),
            mock.patch.multiple(Group, **collectives),
        ):
            next(llm.results(prompts, SamplingParams(max_tokens=300, ignore_eos=True), use_tqdm=False))
    return statistics.median(times) * 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for sizes in ((1, 0, 1000), (32, 1000, 1000), (32, 10_000, 1000), (32, 1000, 10_000), (320, 1000, 1000)):
            alone, shared = (microseconds_per_step(folder, *sizes, ranks) for ranks in (1, 2))
            print("batch {}, waiting {}, context {}:".format(*sizes), f"{alone:.0f} us, with two ranks {shared:.0f}")


if __name__ == "__main__":
    main()
