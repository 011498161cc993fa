"""Qwen3.5 on the CPU, here and in transformers, with random weights: `python benchmarks/against_transformers.py dense`.

The two take turns, so that a machine whose speed drifts treats them alike. Ours runs in bfloat16.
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
from transformers import AutoConfig, AutoModelForCausalLM

from polyport import LLM, SamplingParams

_SHARED = {
    "vocab_size": 248320, "head_dim": 256, "num_key_value_heads": 2, "max_position_embeddings": 4096,
    "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "dtype": "bfloat16",
}  # fmt: skip
CONFIGS: dict[str, dict[str, Any]] = {
    "dense": _SHARED | {  # 0.8B
        "model_type": "qwen3_5_text", "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584,
        "num_attention_heads": 8, "linear_num_value_heads": 16, "tie_word_embeddings": True,
    },
    "moe": _SHARED | {  # four layers of 35B-A3B, with a tenth of its vocabulary to keep the head in proportion
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 4, "hidden_size": 2048, "num_attention_heads": 16,
        "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "vocab_size": 24832,
    },
}  # fmt: skip
PROMPT, SHORT_PROMPT, ANSWER = 512, 8, 16

Generate = Callable[[list[int], int], object]


def ours(llm: LLM, prompt: list[int], count: int) -> object:
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)


def theirs(config: dict[str, Any], dtype: torch.dtype) -> Generate:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=dtype)
    model.to_empty(device="cpu").eval().tie_weights()
    noise = torch.randn(2**24 + 1)  # drawing billions of numbers would take minutes
    for tensor in (*model.parameters(), *model.buffers()):
        values = (noise * tensor.shape[-1] ** -0.5).to(tensor.dtype)
        for part in tensor.data.view(-1).split(len(values)):
            part.copy_(values[: len(part)])
    return lambda prompt, count: model.generate(
        torch.tensor([prompt]), min_new_tokens=count, max_new_tokens=count, do_sample=False
    )


def speeds(generate: Generate, vocabulary: int) -> tuple[float, float]:
    """Tokens a second, of a prompt and of decoding."""

    def seconds(length: int, count: int) -> float:
        prompt, start = random.choices(range(vocabulary), k=length), time.perf_counter()
        generate(prompt, count)
        return time.perf_counter() - start

    return PROMPT / seconds(PROMPT, 1), ANSWER / (seconds(SHORT_PROMPT, 1 + ANSWER) - seconds(SHORT_PROMPT, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=CONFIGS)
    parser.add_argument("--peer-dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--layers", type=int, help="in place of the shape's own, to fit in less memory")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    layers = options.layers or CONFIGS[options.shape]["num_hidden_layers"]
    # transformers cannot generate without a layer of attention.
    config = CONFIGS[options.shape] | {"num_hidden_layers": layers, "full_attention_interval": min(layers, 4)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = LLM(folder, load_format="dummy", device="cpu", max_num_seqs=1)
    sides = partial(ours, llm), theirs(config, getattr(torch, options.peer_dtype))
    for generate in sides:
        generate([1] * SHORT_PROMPT, 3)
    rounds = [[speeds(generate, config["vocab_size"]) for generate in sides] for _ in range(options.rounds)]
    for index, name in enumerate((f"{PROMPT}-token prompt", "decode")):
        pairs = [(own[index], other[index]) for own, other in rounds]
        own, other = map(statistics.median, zip(*pairs, strict=True))
        ratios = ", ".join(f"{first / second:.2f}" for first, second in pairs)
        print(f"{name}: {own:.1f} tokens/s, transformers in {options.peer_dtype} {other:.1f}. Ratios: {ratios}")


if __name__ == "__main__":
    main()
