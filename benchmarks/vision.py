"""Time to the first token of an answer about a fresh image: Polyport's `LLM.chat` against transformers.

    python benchmarks/vision.py
    python benchmarks/vision.py --shape FOLDER

`--shape` needs no network: the folder holds a model's small files, and both sides get random weights.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor

from polyport import LLM, SamplingParams
from polyport.vision.patch_tower import PatchTower

QUESTION = {"type": "text", "text": "Describe this image."}
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)
Parts = dict[str, float]


def fresh_image(size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    return Image.fromarray(random.integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)).resize(size)


def timed(function: Callable[[], Any], wait: Callable[[], None] = lambda: None) -> tuple[Any, float]:
    start = time.perf_counter()
    result = function()
    wait()
    return result, 1000 * (time.perf_counter() - start)


def messages(image: Image.Image) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, QUESTION]}]


def ours(llm: LLM, image: Image.Image) -> Parts:
    return {"total": timed(lambda: llm.chat(messages(image), ONE_TOKEN, use_tqdm=False))[1]}


def our_parts(llm: LLM, image: Image.Image) -> Parts:
    """With waits in between, which a plain run does not have."""
    prompt, reading = timed(lambda: llm.prompts.read_chat(messages(image)))
    parts, encode = {"prompt and pixels": reading}, PatchTower.encode

    def timed_encode(*arguments: Any) -> Any:
        outputs, parts["tower"] = timed(partial(encode, *arguments), lambda: llm.platform.fence().synchronize())
        return outputs

    PatchTower.encode = timed_encode
    try:
        _, running = timed(lambda: list(llm.results([prompt], ONE_TOKEN, use_tqdm=False)))
    finally:
        PatchTower.encode = encode
    return parts | {"decoder": running - parts["tower"], "the same image again": ours(llm, image)["total"]}


def theirs(model: Any, processor: Any, image: Image.Image) -> Parts:
    def read() -> Any:
        text = processor.apply_chat_template(messages(image), add_generation_prompt=True)
        return processor(text=text, images=[image], return_tensors="pt")

    inputs, reading = timed(read)
    _, running = timed(lambda: model.generate(**inputs.to(model.device), max_new_tokens=1, do_sample=False).tolist())
    return {"total": reading + running, "processor": reading, "generate": running}


def report(name: str, run: Callable[[Image.Image], Parts], size: tuple[int, int], warm_ups: int, runs: int) -> Parts:
    random, times = np.random.default_rng(), defaultdict(list)
    for _ in range(warm_ups + runs):
        for part, milliseconds in run(fresh_image(size, random)).items():
            times[part].append(milliseconds)
    medians = {part: statistics.median(each[warm_ups:]) for part, each in times.items()}
    print(f"{name}:", ", ".join(f"{part} {milliseconds:.1f} ms" for part, milliseconds in medians.items()), flush=True)
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--shape", metavar="FOLDER")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--sizes", nargs="+", default=["1280x960"], metavar="WIDTHxHEIGHT")
    parser.add_argument("--peer-dtypes", nargs="*", default=["bfloat16", "float32"], help="The fastest peer counts.")
    parser.add_argument("--peer-processors", nargs="+", default=["auto"], choices=["auto", "pil", "torchvision"])
    parser.add_argument("--warm-ups", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-breakdown", action="store_true")
    asked = parser.parse_args()
    name = asked.shape or asked.model
    weights = "dummy" if asked.shape else "auto"
    llm = LLM(name, device=asked.device, dtype="bfloat16", load_format=weights, max_num_seqs=1)
    processors = {kind: AutoProcessor.from_pretrained(name) for kind in asked.peer_processors}
    for kind in processors.keys() - {"auto"}:
        processors[kind].image_processor = AutoImageProcessor.from_pretrained(name, backend=kind)
    peers = {}
    for dtype in asked.peer_dtypes:
        options = {"dtype": getattr(torch, dtype), "attn_implementation": "sdpa"}
        if asked.shape:
            with llm.platform.device:
                model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(name), **options)
        else:
            model = AutoModelForImageTextToText.from_pretrained(name, **options)
        peers[dtype] = model.to(llm.platform.device).eval()
    print(
        llm.platform.describe()["chip"],
        "against",
        *(type(each.image_processor).__name__ for each in processors.values()),
    )
    for size in asked.sizes:
        measure = partial(report, size=tuple(map(int, size.split("x"))), warm_ups=asked.warm_ups, runs=asked.runs)
        own = measure(f"{size} polyport", partial(ours, llm))["total"]
        if not asked.no_breakdown:
            measure(f"{size} polyport's parts", partial(our_parts, llm), warm_ups=0)
        others = [
            measure(f"{size} transformers {dtype} {kind}", partial(theirs, model, processor))["total"]
            for dtype, model in peers.items()
            for kind, processor in processors.items()
        ]
        if others:
            print(f"{size}: {min(others) / own:.2f}x sooner")


if __name__ == "__main__":
    main()
