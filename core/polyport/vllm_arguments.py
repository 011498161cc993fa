"""Arguments of vLLM's `LLM` that we have no use for, so that a script written for it runs unchanged."""

from typing import Any

from polyport.errors import OptionError

WITHOUT_EFFECT = (
    "async_scheduling", "block_size", "compilation_config", "disable_custom_all_reduce", "disable_log_stats",
    "enable_chunked_prefill", "limit_mm_per_prompt", "max_logprobs", "max_seq_len_to_capture", "swap_space",
    "use_tqdm_on_load",
)  # fmt: skip
"""They tune that engine, and cannot change an answer."""
SWITCHED_OFF: dict[str, tuple[object, ...]] = {
    "cpu_offload_gb": (0,),
    "download_dir": (),
    "hf_overrides": ({},),
    "mm_processor_kwargs": ({},),
    "runner": ("auto", "generate"),
    "skip_tokenizer_init": (False,),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto",),
}
"""Features that we lack, each with the values beside None that do not ask for it."""


def in_our_terms(arguments: dict[str, Any]) -> dict[str, Any]:
    for name, off in SWITCHED_OFF.items():
        if arguments.get(name) not in (None, *off):
            raise OptionError(f"{name}={arguments[name]!r:.80} is not supported")
    own = {name: value for name, value in arguments.items() if name not in (*WITHOUT_EFFECT, *SWITCHED_OFF)}
    return own | {"generation_config": "none"} if own.get("generation_config") == "vllm" else own
