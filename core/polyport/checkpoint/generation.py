"""The end tokens and sampling defaults that a model ships with."""

from dataclasses import dataclass, replace
from typing import Any

from polyport.checkpoint.files import ModelFiles, reporting
from polyport.errors import CheckpointError
from polyport.fields import is_integer
from polyport.sampling_params import SamplingParams

_FILE = "generation_config.json"
_PLAIN: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
# Settings that change what transformers generates and that we lack, each with the value that switches it off.
_UNSUPPORTED = {
    "num_beams": 1,
    "typical_p": 1,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "top_h"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}


@dataclass(frozen=True)
class GenerationDefaults:
    end_ids: frozenset[int]
    settings: dict[str, Any]
    """Only those that the model gives."""

    def complete(self, params: SamplingParams) -> SamplingParams:
        """A checked copy, with the model's value wherever the user gave none."""
        missing = {name: value for name, value in (_PLAIN | self.settings).items() if getattr(params, name) is None}
        if "max_tokens" in missing:
            missing["max_tokens"] = max(missing["max_tokens"], params.min_tokens)
        return replace(params, **missing)


def read_generation_defaults(files: ModelFiles, config: Any, tokenizer: Any, sampling: bool) -> GenerationDefaults:
    """Without `sampling`, only the end tokens are taken from the file."""
    data = files.read_json(_FILE) if files.has(_FILE) else {}
    listed = data.get("eos_token_id", getattr(config.get_text_config(), "eos_token_id", None))
    end_ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer and tokenizer.eos_token_id]
    if not all(each is None or is_integer(each) for each in end_ids):
        raise CheckpointError(f"eos_token_id of {files.name} must be token ids, not {listed!r}")
    settings = _read_settings(data) if sampling else {}
    return GenerationDefaults(frozenset(each for each in end_ids if each is not None), settings)


def _read_settings(data: dict[str, Any]) -> dict[str, Any]:
    for name, off in _UNSUPPORTED.items():
        if data.get(name) and data[name] != off:
            raise CheckpointError(
                f"{_FILE} has {name}={data[name]!r:.80}, which is not supported. "
                "Pass generation_config='none' to run without that file's sampling settings"
            )
    named = {name: data.get(name) for name in _PLAIN} | {"max_tokens": data.get("max_new_tokens")}
    settings = {name: value for name, value in named.items() if value is not None}
    if data.get("do_sample") is not None:
        settings["temperature"] = settings.get("temperature", 1.0) if data["do_sample"] else 0.0
    with reporting(f"{_FILE} is not valid"):
        SamplingParams(**settings)
    return settings
