"""What 8 bits cost in quality, as perplexity and mean KL divergence from bfloat16: `python benchmarks/quality.py`.

The text is Python's own manual, `pydoc_data.topics`, so the figures vary a little with Python's version. As in
`llama-perplexity`, it is cut into chunks of 512 tokens, and only the second half of each is scored.

To add llama.cpp's Q8_0, against its own bfloat16, name one model, its two GGUF files and the program:

    python benchmarks/quality.py MODEL --gguf bf16.gguf q8_0.gguf --llama-perplexity build/bin/llama-perplexity
"""

import argparse
import math
import re
import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from polyport import LLM, SamplingParams
from polyport.ops import Linear

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
SETTINGS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "int8 weights": {"quantization": "int8"},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 weights and inputs": {"quantization": "fp8", "backend": "linear=reference"},
    "FP8 cache": {"kv_cache_dtype": "fp8"},
    "FP8 weights and cache": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}
TEXT = "\n".join(topics.values())
CHUNK, FIRST_SCORED = 512, 256

Figures = dict[str, tuple[float, float, float]]
"""For each setting: the perplexity, that of its own bfloat16, and the divergence."""


def on_rounded_inputs(op: Linear, batch: Any, step: Any, x: Tensor, plain: Any = Linear.reference) -> Any:
    """Stands in for a GPU with FP8 arithmetic, which rounds each row of inputs in a step of 17 rows or more."""
    scheme = op.quantization
    return plain(op, batch, step, scheme.decode(*scheme.encode(x), x.dtype) if scheme else x)


def log_probabilities(llm: LLM, tokens: list[int]) -> Tensor:
    """Of the whole vocabulary, after each scored token. As a request's results they would be millions of objects."""
    logits: list[Tensor] = []
    head = llm.engine._runner._model.head
    with head.register_forward_hook(lambda _head, _inputs, output: logits.append(output.to("cpu", copy=True))):
        llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return torch.cat(logits)[FIRST_SCORED : CHUNK - 1].log_softmax(1)


def ours(model: str, chunks: list[list[int]], device: str) -> Figures:
    surprise, divergence, scored = Counter[str](), Counter[str](), len(chunks) * (CHUNK - 1 - FIRST_SCORED)
    common: dict[str, Any] = {"dtype": "bfloat16", "max_model_len": 2 * CHUNK, "max_num_seqs": 1, "enforce_eager": True}
    with ExitStack() as stack:
        llms = {name: stack.enter_context(LLM(model, device=device, **common, **own)) for name, own in SETTINGS.items()}
        stack.enter_context(mock.patch.object(Linear, "reference", on_rounded_inputs))
        for tokens in chunks:
            tables = {name: log_probabilities(llm, tokens) for name, llm in llms.items()}
            base, actual = tables["bfloat16"], torch.tensor(tokens[FIRST_SCORED + 1 :])[:, None]
            for name, table in tables.items():
                surprise.update({name: -table.gather(1, actual).sum().item() / scored})
                divergence.update({name: (base.exp() * (base - table)).sum().item() / scored})
    return {name: (math.exp(surprise[name]), math.exp(surprise["bfloat16"]), divergence[name]) for name in SETTINGS}


def llama_cpp(program: str, base: str, quantized: str, chunks: list[list[int]]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        text, logits = Path(folder, "text"), Path(folder, "logits")
        text.write_text(TEXT, encoding="utf-8")
        common = [program, "-c", str(CHUNK), "-b", str(CHUNK), "--no-escape", "--kl-divergence-base", str(logits)]
        first = [*common, "-m", base, "-f", str(text), "--chunks", str(len(chunks))]
        subprocess.run(first, check=True, capture_output=True)
        if np.fromfile(logits, np.int32, len(chunks) * CHUNK, offset=20).reshape(-1, CHUNK).tolist() != chunks:
            raise SystemExit("llama.cpp cuts the text into other tokens")
        second = [*common, "-m", quantized, "--kl-divergence"]
        report = subprocess.check_output(second, stderr=subprocess.STDOUT, encoding="utf-8")
    means = {name: float(value) for name, value in re.findall(r"Mean +(\S+) *: +([\d.]+)", report)}
    return {"llama.cpp Q8_0": (means["PPL(Q)"], means["PPL(base)"], means["KLD"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--chunks", type=int, default=12)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--gguf", nargs=2, metavar=("BF16", "Q8_0"))
    parser.add_argument("--llama-perplexity", default="llama-perplexity")
    options = parser.parse_args()
    if options.gguf and len(options.models) != 1:
        parser.error("--gguf needs exactly one model")
    for model in options.models:
        tokens = AutoTokenizer.from_pretrained(model)(TEXT, verbose=False).input_ids
        chunks = [tokens[start : start + CHUNK] for start in range(0, len(tokens) - CHUNK, CHUNK)][: options.chunks]
        figures = ours(model, chunks, options.device)
        if options.gguf:
            figures |= llama_cpp(options.llama_perplexity, options.gguf[0], options.gguf[1], chunks)
        print(f"\n| {model} | Perplexity | Change | KL divergence |\n| --- | --: | --: | --: |")
        for name, (perplexity, base, divergence) in figures.items():
            print(f"| {name} | {perplexity:.3f} | {perplexity / base - 1:+.2%} | {divergence:.5f} |")


if __name__ == "__main__":
    main()
