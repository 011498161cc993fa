"""The arguments of `LLM`. Each is also a command-line flag."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from polyport.errors import OptionError
from polyport.fields import BOOLEAN, SEED, TEXT, Check, check_fields, integer, number, one_of, option
from polyport.speculation import Speculation
from polyport.vllm_arguments import in_our_terms

DTYPE_NAMES = {
    **{name: name for name in ("bfloat16", "float16", "float32")},
    **{"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"},  # noqa: PIE800
}
_DEVICE = Check(lambda value: isinstance(value, str) or hasattr(value, "spare_memory"), "a name or a Platform")
_MAPPING = Check(lambda value: isinstance(value, Mapping), "a dict")
_RANKS = integer(1, 1024)
_SHIFT_THRESHOLD = 512


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    device: Any = option("auto", _DEVICE, "auto, or a platform such as cuda or cpu, with an optional :index.")
    backend: str | None = option(
        None, TEXT, "A backend's name, fastest, or pins such as attention=sdpa,norm=reference."
    )
    dtype: str = option("auto", one_of("auto", *DTYPE_NAMES), "auto (the checkpoint's), bfloat16, float16 or float32.")
    load_format: str = option("auto", one_of("auto", "safetensors", "dummy"), "dummy makes seeded random weights.")
    quantization: str | None = option(None, one_of("fp8", "int8"), "Keep the weights in 8 bits: fp8, or int8 on a CPU.")
    kv_cache_dtype: str = option("auto", one_of("auto", "fp8", "fp8_e4m3"), "fp8 keeps keys and values in 8 bits.")
    revision: str | None = option(None, TEXT, "A branch, tag or commit on the hub.")
    tokenizer: str | None = option(None, TEXT, "A hub name or folder, if not the model's.")
    trust_remote_code: bool = option(False, BOOLEAN, "Accepted, but a checkpoint's code never runs.")
    generation_config: str = option("auto", one_of("auto", "none"), "none ignores the model's sampling defaults.")
    max_model_len: int | None = option(None, integer(2), "The most tokens in a prompt and its answer together.")
    max_num_seqs: int = option(256, integer(1, 65536), "The most sequences that run at once.")
    max_num_batched_tokens: int | None = option(None, integer(1, 2**20), "The most tokens in one step.")
    kv_cache_memory_bytes: int | None = option(None, integer(1), "The size of the KV cache.")
    gpu_memory_utilization: float | None = option(
        None, number(0, 1, above_low=True), "The share of the device's memory to use: 0.9, or 0.5 on a CPU."
    )
    enable_prefix_caching: bool = option(True, BOOLEAN, "Reuse the cache of prompts that begin alike.")
    enforce_eager: bool = option(False, BOOLEAN, "Never record and replay steps.")
    seed: int | None = option(None, SEED, "Seeds dummy weights, and requests without a seed of their own.")
    speculative_config: dict[str, Any] | None = option(
        None, _MAPPING, 'Verify drafts, as JSON: {"method": "ngram" or "mtp", "num_speculative_tokens": 3}.'
    )
    enable_lora: bool = option(False, BOOLEAN, "Let requests name LoRA adapters.")
    max_loras: int = option(8, integer(1, 1024), "The most adapters on the device, and so in one step.")
    max_lora_rank: int = option(64, integer(1, 1024), "The highest rank of an adapter. Each slot has room for it.")
    max_cpu_loras: int | None = option(None, integer(1), "The most adapters kept in host memory: 4 for each slot.")
    lora_extra_vocab_size: int = option(1024, integer(0), "The most tokens that an adapter may add.")
    tensor_parallel_size: int = option(1, _RANKS, "Split each layer's weights and heads among so many devices.")
    enable_sequence_parallel: bool = option(False, BOOLEAN, "Reduce-scatter and all-gather in place of all-reduce.")
    ulysses_sequence_parallel_size: int = option(1, _RANKS, "Split a step's tokens among so many tensor groups.")
    enable_shift_parallel: bool = option(False, BOOLEAN, "Run small steps as tensor parallel over all of those.")
    shift_parallel_threshold: int | None = option(None, integer(0), "The most tokens in such a small step: 512.")
    pipeline_parallel_size: int = option(1, _RANKS, "Split the layers into so many stages.")
    pipeline_layer_partition: str | None = option(None, TEXT, "The layers of each stage, such as 17,15.")
    data_parallel_size: int = option(1, _RANKS, "Run so many replicas.")
    mm_encoder_tp_mode: str = option("weights", one_of("weights", "data"), "data splits a vision tower by images.")
    distributed_executor_backend: str | None = option(
        None, one_of("mp", "ray", "torchrun", "external_launcher"), "Who starts the ranks: mp (we do), ray or torchrun."
    )
    distributed_timeout_seconds: float = option(300.0, number(0, 1e6, above_low=True), "A longer step counts as hung.")

    def __post_init__(self) -> None:
        check_fields(self, OptionError)
        _ = self.speculation
        if self.enable_shift_parallel and self.ulysses_sequence_parallel_size == 1:
            raise OptionError("enable_shift_parallel needs a ulysses_sequence_parallel_size above 1")
        if self.enable_sequence_parallel and self.ulysses_sequence_parallel_size > 1:
            raise OptionError(
                "enable_sequence_parallel is for tensor parallelism alone: Ulysses already splits the rows"
            )
        if self.pipeline_layer_partition is not None and self.pipeline_parallel_size == 1:
            raise OptionError("pipeline_layer_partition needs a pipeline_parallel_size above 1")

    @property
    def ranks(self) -> int:
        shards = self.tensor_parallel_size * self.ulysses_sequence_parallel_size
        return shards * self.pipeline_parallel_size * self.data_parallel_size

    @property
    def is_parallel(self) -> bool:
        """Naming an executor backend takes the parallel path even with one rank."""
        return self.ranks > 1 or self.distributed_executor_backend is not None

    @property
    def is_under_torchrun(self) -> bool:
        return self.distributed_executor_backend in ("torchrun", "external_launcher")

    @property
    def shift_threshold(self) -> int:
        """Steps with more rows than this share them out, if the layout does so at all."""
        if not self.enable_shift_parallel:
            return 0
        return _SHIFT_THRESHOLD if self.shift_parallel_threshold is None else self.shift_parallel_threshold

    @property
    def uses_draft_heads(self) -> bool:
        return self.speculation is not None and self.speculation.method == "mtp"

    @property
    def speculation(self) -> Speculation | None:
        return None if self.speculative_config is None else Speculation.read(self.speculative_config)

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> "EngineOptions":
        """Takes what Python callers pass: paths, torch dtypes and torch devices too."""
        known, arguments = [each.name for each in fields(cls)], in_our_terms(arguments)
        if unknown := sorted(arguments.keys() - set(known)):
            raise OptionError(f"unknown argument {', '.join(unknown)}: the arguments are {', '.join(known)}")
        unset = {name for name in ("max_loras", "max_lora_rank") if arguments.get(name) is None}
        return cls(**{name: _as_text(value) for name, value in arguments.items() if name not in unset})


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _as_text(value: Any) -> Any:
    if type(value).__module__ == "torch":
        return dtype_name(value)
    return str(value) if hasattr(value, "__fspath__") else value
