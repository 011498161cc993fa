"""The table of features that do not combine: each row is refused as it says, and no other pair of options is."""

from functools import partial
from itertools import combinations
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from polyport import LLM, AsyncLLM, LoRARequest, PolyportError, SamplingParams
from polyport.checkpoint.files import ModelFiles
from polyport.cli import app
from polyport.engine.startup import ALONE, bind_model
from polyport.kv_cache import CacheFormat
from polyport.options import EngineOptions
from polyport.parallel import start
from polyport.parallel.preview import FirstRank
from polyport_models.llama import Llama
from polyport_platforms.cpu import CpuPlatform
from standins import ascend, nvidia, xpu
from support import workers
from support.platforms import HostPlatform
from support.tiny_vision import noise, vision_checkpoint, with_images

_SECTION = (Path(__file__).parents[2] / "docs/usage.md").read_text().split("## Features that do not combine")[1]
ROWS = [line.strip("| ").split(" | ") for line in _SECTION.split("\n## ")[0].splitlines() if line.startswith("| ")][2:]
MESSAGES = [row[-1].strip("`") for row in ROWS]
MTP, REGEX = {"method": "mtp"}, {"regex": "a"}
PIPELINE, ULYSSES = {"pipeline_parallel_size": 2}, {"ulysses_sequence_parallel_size": 2}
SCATTERED = {"tensor_parallel_size": 2, "enable_sequence_parallel": True}


class User:
    """Each method tries something that must be refused."""

    def __init__(self, checkpoints, folder, patch):
        self._checkpoints, self._folder, self._patch = checkpoints, folder, patch

    def start(self, family="llama", kind=LLM, config=(), **options):
        folder = self._checkpoints.edited(self._folder / family, family, **dict(config))
        kind(folder, **{"device": "cpu"} | options).close()

    def start_on(self, emulation, **options):
        self._checkpoints.folder("llama-128")
        with emulation():
            self.start("llama-128", **{"device": "auto", "dtype": "float16"} | options)

    def start_unnamed(self, **options):
        build = Llama.__init__
        with self._patch.context() as patch:
            patch.setattr(Llama, "__init__", lambda model, *given: build(model, *given) or delattr(model, "embed"))
            patch.setattr(Llama, "embed", None, raising=False)
            self.start(**options)

    def start_with_other_pages(self):
        self._patch.setattr(CpuPlatform, "cache_format", CacheFormat("HND", 32))  # but not in the worker
        self._patch.setattr(start, "LocalLauncher", workers.ReusingLauncher)
        try:
            self.start(**PIPELINE)
        finally:
            workers.end_all()

    def command(self, name, *flags):
        CliRunner().invoke(app, [name, str(self._checkpoints.folder()), *flags], catch_exceptions=False)

    def ask(self, prompt="a", adapter=None, **params):
        with LLM(self._checkpoints.folder(), device=HostPlatform()) as llm:
            llm.generate(prompt, SamplingParams(**params), adapter)

    def ask_without_tokenizer(self, **params):
        folder = self._checkpoints.edited(self._folder)
        for file in folder.glob("tokenizer*"):
            file.unlink()
        with LLM(folder, device=HostPlatform()) as llm:
            llm.generate({"prompt_token_ids": [1]}, SamplingParams(**params))

    def adapt(self, part):
        base = vision_checkpoint(self._checkpoints, "qwen3.5-moe").folder
        name = next(name for name in load_file(base / "model.safetensors") if part in name).removesuffix(".weight")
        matrices = {f"base_model.model.{name}.lora_{side}.weight": torch.ones(8, 8) for side in "AB"}
        save_file(matrices, self._folder / "adapter_model.safetensors")
        (self._folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
        with LLM(base, device=HostPlatform(), enable_lora=True) as llm:
            llm.generate("a", lora_request=LoRARequest("a", 1, self._folder))


def attempts(user):
    """By the words of the error."""
    start, start_on, ask = (partial(partial, each) for each in (user.start, user.start_on, user.ask))
    return {
        "no MTP head": [
            start(speculative_config=MTP),
            start("qwen3.5", config={"mtp_num_hidden_layers": 0}, speculative_config=MTP),
        ],
        "unknown key": [start(speculative_config=MTP | {f"prompt_lookup_{end}": 2}) for end in ("min", "max")],
        "Ulysses already splits the rows": [start(**SCATTERED, **ULYSSES)],
        "needs a ulysses_sequence_parallel_size": [start(enable_shift_parallel=True, tensor_parallel_size=2)],
        "needs a pipeline_parallel_size": [start(pipeline_layer_partition="1,1")],
        "choose from": [start(tensor_parallel_size=3), start("llama-biased", **ULYSSES)],
        "layers make at most": [start(pipeline_parallel_size=3), start("swiftkv", **PIPELINE)],
        "different page sizes": [user.start_with_other_pages],
        "takes only tensor parallelism": [partial(user.start_unnamed, **x) for x in (PIPELINE, ULYSSES, SCATTERED)],
        "ranks need as many devices": [start_on(xpu.emulate_xpu, data_parallel_size=2)],
        "give the device's name": [
            start(device=HostPlatform(), **PIPELINE),
            start(device=HostPlatform(), kind=AsyncLLM),
        ],
        "device has no": [
            *(start_on(ascend.SETUPS["310P"], dtype=dtype) for dtype in ("bfloat16", "float32")),
            start_on(partial(nvidia.nvidia, (7, 5)), dtype="bfloat16"),
        ],
        "has no FP8 type": [start_on(ascend.SETUPS[chip], kv_cache_dtype="fp8") for chip in ("A2", "A3", "310P")],
        "already in FP8": [start(config={"quantization_config": {"quant_method": "fp8"}}, quantization="int8")],
        "cannot be obeyed": [
            start_on(xpu.emulate_xpu, backend="attention=xpu", dtype="float32"),
            start_on(ascend.SETUPS["A5"], backend="attention=ascend", kv_cache_dtype="fp8"),
        ],
        "contradicts": [partial(user.command, "serve", "--lora-dir=.", "--no-enable-lora")],
        "use generate": [partial(user.command, "chat", flag) for flag in ("--n=2", "--logprobs=1")],
        "started with enable_lora": [ask(adapter=LoRARequest("a", 1, "a"))],
        "no layer here that takes LoRA": [partial(user.adapt, part) for part in (".experts.", "attn.qkv.weight")],
        "takes only text": [ask(with_images("a", [noise(9, 9)]))],
        "decides where an answer ends": [
            ask(structured_outputs=REGEX, min_tokens=1),
            ask(structured_outputs=REGEX, ignore_eos=True),
        ],
        "need a tokenizer": [
            partial(user.ask_without_tokenizer, structured_outputs=REGEX),
            partial(user.ask_without_tokenizer, stop="a"),
        ],
    }


@pytest.fixture
def user(checkpoints, tmp_path, monkeypatch):
    return User(checkpoints, tmp_path, monkeypatch)


def test_every_attempt_has_its_row(user):
    assert list(attempts(user)) == MESSAGES


@pytest.mark.parametrize("message", MESSAGES)
def test_a_row_is_refused_as_it_says(user, message):
    for attempt in attempts(user)[message]:
        with pytest.raises(PolyportError, match=message):
            attempt()


FEATURES = {
    "ngram": {"speculative_config": {"method": "ngram"}},
    "mtp": {"speculative_config": MTP},
    "lora": {"enable_lora": True},
    "fp8 weights": {"quantization": "fp8"},
    "int8 weights": {"quantization": "int8"},
    "fp8 cache": {"kv_cache_dtype": "fp8"},
    "tensor": {"tensor_parallel_size": 2, "mm_encoder_tp_mode": "data"},
    "scattered": SCATTERED,
    "shift": {**ULYSSES, "enable_shift_parallel": True},
    "pipeline": PIPELINE,
    "replicas": {"data_parallel_size": 2},
}


def test_no_other_pair_of_options_is_refused(checkpoints):
    """As far as `polyport explain` goes. Scenarios run them: see test_features_together.py."""
    files, refused = ModelFiles(str(vision_checkpoint(checkpoints, "qwen3.5-moe").folder)), []
    for first, second in combinations(FEATURES, 2):
        try:
            options = EngineOptions(backend="reference", **FEATURES[first] | FEATURES[second])
            bind_model(files, HostPlatform(), options, False, FirstRank(options) if options.is_parallel else ALONE)
        except PolyportError:
            refused.append((first, second))
    assert refused == [("scattered", "shift")]
