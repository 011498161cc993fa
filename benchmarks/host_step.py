"""The host's work for one decode step, as the batch, the queue and the context grow: `python benchmarks/host_step.py`.

The model's kernels are left out, so what is timed is scheduling, building inputs and collecting tokens.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from polyport import LLM, SamplingParams
from polyport_platforms.cpu.team import Team

CONFIG = {
    "model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 1, "vocab_size": 64, "max_position_embeddings": 16384,
}  # fmt: skip


def microseconds_per_step(folder: str, batch: int, waiting: int, context: int) -> float:
    with LLM(folder, load_format="dummy", device="cpu", max_num_seqs=batch, max_num_batched_tokens=2**16) as llm:
        prompts = [llm.prompts.read({"prompt_token_ids": [1] * length}) for length in [context] * batch + [8] * waiting]
        times, step = [], llm.engine.step

        def timed_step() -> None:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)

        with mock.patch.object(Team, "_execute", lambda *_: None), mock.patch.object(llm.engine, "step", timed_step):
            next(llm.results(prompts, SamplingParams(max_tokens=300, ignore_eos=True), use_tqdm=False))
    return statistics.median(times) * 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for sizes in ((1, 0, 1000), (32, 1000, 1000), (32, 10_000, 1000), (32, 1000, 10_000), (320, 1000, 1000)):
            print("batch {}, waiting {}, context {}:".format(*sizes), f"{microseconds_per_step(folder, *sizes):.0f} us")


if __name__ == "__main__":
    main()
