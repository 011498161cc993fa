"""What LoRA adds to a decode step, with random adapters of rank 16 on all linear layers of a Llama.

python benchmarks/lora.py 8B --requests 1 32
python benchmarks/lora.py HuggingFaceTB/SmolLM2-135M-Instruct --requests 8 --peft
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from polyport import LLM, LoRARequest, SamplingParams
from polyport.bench.shapes import resolve_shape

RANK, PROMPT, SHORT, LONG = 16, 128, 8, 72


def write_adapters(model: str, root: Path, count: int) -> list[LoRARequest]:
    with torch.device("meta"):
        modules = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).model.named_modules(
            prefix="model"
        )
    linears = {name: each for name, each in modules if isinstance(each, torch.nn.Linear)}
    tensors = {
        f"base_model.model.{name}.lora_{half}.weight": torch.randn(shape, dtype=torch.bfloat16) * 0.01
        for name, each in linears.items()
        for half, shape in (("A", (RANK, each.in_features)), ("B", (each.out_features, RANK)))
    }
    config = {"peft_type": "LORA", "r": RANK, "target_modules": sorted({name.split(".")[-1] for name in linears})}
    for index in range(count):
        (folder := root / str(index)).mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": RANK + index}))
    return [LoRARequest(f"adapter{index}", index + 1, str(root / str(index))) for index in range(count)]


def fresh_prompts(count: int) -> list[list[int]]:
    return [random.choices(range(1000), k=PROMPT) for _ in range(count)]


def ours(llm: LLM, adapters: list[Any], tokens: int) -> None:
    prompts = [{"prompt_token_ids": each} for each in fresh_prompts(len(adapters))]
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), adapters, use_tqdm=False)


def peft_runner(model: str, adapters: list[LoRARequest]) -> Callable[[int], object]:
    from peft import PeftModel

    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    peer = PeftModel.from_pretrained(base, adapters[0].lora_path, adapters[0].lora_name).eval()
    for each in adapters[1:]:
        peer.load_adapter(each.lora_path, each.lora_name)
    options = {"adapter_names": [each.lora_name for each in adapters], "do_sample": False}
    return lambda tokens: peer.generate(
        torch.tensor(fresh_prompts(len(adapters))), min_new_tokens=tokens, max_new_tokens=tokens, **options
    )


def report(title: str, run: Callable[[int], object], repeats: int) -> None:
    """A step's time is the difference between a long answer and a short one."""

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        run(tokens)
        return time.perf_counter() - start

    run(SHORT)
    pairs = [(seconds(SHORT), seconds(LONG)) for _ in range(repeats)]
    step = statistics.median(long - short for short, long in pairs) / (LONG - SHORT)
    whole = statistics.median(long for _, long in pairs)
    print(f"{title:42} {1000 * step:8.3f} ms a step, {1000 * whole:8.1f} ms for {PROMPT} in and {LONG} out", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peft", action="store_true", help="Also time PEFT's mixed batch, on the CPU.")
    asked = parser.parse_args()
    most = max(asked.requests)
    with resolve_shape(asked.model, {"max_num_seqs": most}) as (model, options), tempfile.TemporaryDirectory() as root:
        adapters = write_adapters(model, Path(root), most)
        with LLM(model, **options) as llm:
            for count in asked.requests:
                report(f"{count} requests, LoRA off", partial(ours, llm, [None] * count), asked.repeats)
        with LLM(model, **options, enable_lora=True, max_loras=most) as llm:
            for count in asked.requests:
                for title, own in (("no adapter", [None] * count), ("an adapter each", adapters[:count])):
                    report(f"{count} requests, {title}", partial(ours, llm, own), asked.repeats)
        if asked.peft:
            report(f"{most} requests, an adapter each, in PEFT", peft_runner(model, adapters), 1)


if __name__ == "__main__":
    main()
