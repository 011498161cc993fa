"""What a request may ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from polyport.errors import RequestError
from polyport.fields import BOOLEAN, SEED, TEXT, Check, check_fields, integer, number, option

MAX_STOP_STRINGS = 256
_TOKEN_ID, _BIAS = integer(0), number(-100, 100)


def _are_stop_strings(value: Any) -> bool:
    strings = [value] if isinstance(value, str) else value
    return (
        isinstance(strings, list | tuple)
        and len(strings) <= MAX_STOP_STRINGS
        and all(isinstance(string, str) and string for string in strings)
    )


_STOP = Check(_are_stop_strings, f"a string or a list of at most {MAX_STOP_STRINGS} strings, none of them empty")
_TOKEN_IDS = Check(
    lambda ids: isinstance(ids, list | tuple) and all(map(_TOKEN_ID.accepts, ids)), "a list of token ids"
)
_BIASES = Check(
    lambda biases: (
        isinstance(biases, Mapping) and all(_TOKEN_ID.accepts(k) and _BIAS.accepts(v) for k, v in biases.items())
    ),
    "a dict from token ids to numbers from -100 to 100",
)
_SCHEMA = Check(lambda schema: isinstance(schema, str | Mapping), "a JSON schema, as a dict or a string")
_CHOICES = Check(
    lambda texts: isinstance(texts, list | tuple) and bool(texts) and all(map(TEXT.accepts, texts)),
    "a list of at least one string",
)


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What an answer must match: exactly one of these."""

    json: str | Mapping[str, Any] | None = option(None, _SCHEMA)
    json_object: bool | None = option(None, BOOLEAN)
    regex: str | None = option(None, TEXT)
    choice: Sequence[str] | None = option(None, _CHOICES)
    grammar: str | None = option(None, TEXT)
    """In Lark or GBNF."""

    def __post_init__(self) -> None:
        check_fields(self, RequestError)
        if sum(getattr(self, kind) not in (None, False) for kind in _KINDS) != 1:
            raise RequestError(f"structured_outputs needs exactly one of {', '.join(_KINDS)}")


_KINDS = [each.name for each in fields(StructuredOutputsParams)]
_STRUCTURE = Check(
    lambda asked: isinstance(asked, StructuredOutputsParams) or (isinstance(asked, Mapping) and {*asked} <= {*_KINDS}),
    f"a StructuredOutputsParams, or a dict with one of {', '.join(_KINDS)}",
)


@dataclass(kw_only=True)
class SamplingParams:
    """Temperature, the filters and the repetition penalty default to the model's `generation_config.json`."""

    n: int = option(1, integer(1, 16384), "Answers per prompt.")
    temperature: float | None = option(None, number(0, 1e6), "0 always takes the likeliest token.")
    top_p: float | None = option(None, number(0, 1, above_low=True), "Keep the likeliest tokens up to this mass.")
    top_k: int | None = option(None, integer(-1), "Keep this many tokens. 0 or -1 keeps all.")
    min_p: float | None = option(None, number(0, 1), "Drop tokens below this share of the likeliest one.")
    seed: int | None = option(None, SEED, "Makes the request's random draws repeatable.")
    max_tokens: int | None = option(None, integer(1), "The longest answer. By default it runs to its end token.")
    min_tokens: int = option(0, integer(0), "Do not stop before this many tokens.")
    stop: str | Sequence[str] | None = option(None, _STOP, "Stop before this text. May be repeated.")
    stop_token_ids: Sequence[int] | None = option(None, _TOKEN_IDS, "Stop at this token. May be repeated.")
    ignore_eos: bool = option(False, BOOLEAN, "Carry on past the model's end tokens.")
    presence_penalty: float = option(0.0, number(-2, 2), "Subtracted from tokens already in the answer.")
    frequency_penalty: float = option(0.0, number(-2, 2), "Subtracted once for each time a token is in the answer.")
    repetition_penalty: float | None = option(
        None, number(1e-6, 1e6), "Above 1, discourages tokens of the prompt and the answer."
    )
    logit_bias: Mapping[int, float] | None = option(None, _BIASES, 'Added to logits, as JSON: {"42": -100}.')
    skip_special_tokens: bool = option(True, BOOLEAN, "Leave special tokens out of the text.")
    logprobs: int | None = option(None, integer(0), "Report each token's log-probability, and this many rivals'.")
    prompt_logprobs: int | None = option(None, integer(0), "The same for the prompt's tokens.")
    structured_outputs: Any = option(
        None, _STRUCTURE, "What the answer must match, as JSON with one of json, json_object, regex, choice, grammar."
    )

    def __post_init__(self) -> None:
        check_fields(self, RequestError)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})")
        if isinstance(self.structured_outputs, Mapping):
            self.structured_outputs = StructuredOutputsParams(**self.structured_outputs)
        if self.structured_outputs and (self.min_tokens or self.ignore_eos):
            raise RequestError("structured_outputs decides where an answer ends: drop min_tokens and ignore_eos")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


@dataclass(frozen=True)
class LoRARequest:
    """Names a PEFT folder, or an adapter on the hub. Only its files tell one adapter from another."""

    lora_name: str
    lora_int_id: int
    lora_path: str
