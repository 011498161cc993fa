"""How fast weights load, from the disk and from the page cache, beside one plain read of the same files.

python benchmarks/loading.py --device cuda --layers 16
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from polyport.checkpoint.files import ModelFiles
from polyport.checkpoint.filling import fill_weights
from polyport.engine.startup import bind_model
from polyport.options import EngineOptions
from polyport.platform import Platform
from polyport.registry.discovery import open_platform

_COMMON = {"dtype": "bfloat16", "vocab_size": 32000, "num_attention_heads": 32, "head_dim": 128}
_SHAPES = {
    "dense": {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
    "experts": {"model_type": "qwen3_moe", "hidden_size": 2048, "num_experts": 128, "moe_intermediate_size": 768},
}


def write_checkpoint(folder: Path, config: dict[str, object], platform: Platform) -> None:
    """Every tensor is cut from the same random values."""
    (folder / "config.json").write_text(json.dumps(config))
    model = bind_model(ModelFiles(str(folder)), platform, EngineOptions(backend="reference"), to_load=False).model
    values, tensors = torch.randn(2**16).bfloat16(), {}
    for weight in model.weights():
        for name, shape in weight.stored_shapes(weight.other_sources or weight.sources).items():
            count = torch.Size(shape).numel()
            tensors[name] = values.repeat(count // len(values) + 1)[:count].view(shape)
            if weight.quantization:
                tensors[name] = tensors[name].view(torch.uint8)[:, : shape[1]].contiguous().view(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = torch.ones([-(-size // 128) for size in shape])
    save_file(tensors, folder / "model.safetensors")


def plain_read(file: Path) -> Callable[[], None]:
    buffer = bytearray(2**24)

    def read() -> None:
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass

    return read


def loading(file: Path, platform: Platform, backend: str | None) -> Callable[[], None]:
    bound = bind_model(ModelFiles(str(file.parent)), platform, EngineOptions(backend=backend), to_load=True)

    def load() -> None:
        with torch.inference_mode(), platform.active():
            fill_weights(bound.model, bound.source, platform)
            platform.fence().synchronize()

    return load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--backend", help="`reference` leaves out probes, and the packing of weights")
    parser.add_argument("--shape", choices=_SHAPES, default="dense")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--fp8", action="store_true")
    arguments = parser.parse_args()
    config = _COMMON | _SHAPES[arguments.shape] | {"num_hidden_layers": arguments.layers}
    if arguments.fp8:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    platform, unstaged = open_platform(arguments.device), open_platform(arguments.device)
    ways = {"plain read": plain_read, "load": partial(loading, platform=platform, backend=arguments.backend)}
    if platform.is_accelerator:
        unstaged.copy_in = partial(Platform.copy_in, unstaged)
        ways["load without pinned memory"] = partial(loading, platform=unstaged, backend=arguments.backend)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config, platform)
        file = Path(folder, "model.safetensors")
        for name, prepare in ways.items():
            for place in ("disk", "page cache"):
                run = prepare(file)
                if place == "disk":
                    with file.open("rb") as opened:
                        os.fsync(opened.fileno())
                        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                start = time.perf_counter()
                run()
                seconds, size = time.perf_counter() - start, file.stat().st_size / 1e9
                print(f"{name}, from the {place}: {size:.1f} GB at {size / seconds:.2f} GB/s", flush=True)
                del run


if __name__ == "__main__":
    main()
