"""End-to-end workloads: after a warm-up, on fresh random prompts, with end tokens ignored."""

from __future__ import annotations

import json
import random
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from polyport.errors import OptionError, RequestError
from polyport.sampling_params import SamplingParams

if TYPE_CHECKING:
    from polyport.llm import LLM

Unit = Literal["output tokens/s", "prompt tokens/s", "tokens/s", "ms"]


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt: tuple[int, int]
    """The fewest and the most tokens. Lengths are uniform between them."""
    answer: tuple[int, int]
    unit: Unit = "output tokens/s"
    prefix: int = 0
    """Tokens that all prompts begin with, cached beforehand."""
    params: dict[str, Any] = field(default_factory=dict)
    """Sampling parameters, where they are not plain and greedy."""


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_PERSON = _object(
    age={"type": "integer", "minimum": 0, "maximum": 120},
    role={"enum": ["owner", "member", "guest"]},
    active={"type": "boolean"},
)
_SCHEMA = _object(
    people={"type": "array", "items": _PERSON, "minItems": 10, "maxItems": 10},
    notes={"type": "array", "items": {"type": "string"}, "minItems": 1000},
)
"""Too long for an answer to finish. The free text comes last, since random weights seldom close a string."""

WORKLOADS = {
    "single": Workload(1, (128, 128), (256, 256)),
    "eight": Workload(8, (128, 128), (256, 256)),
    "first-128": Workload(1, (128, 128), (1, 1), "ms"),
    "first-8k": Workload(1, (8192, 8192), (1, 1), "ms"),
    "offline": Workload(256, (100, 1024), (100, 1024), params={"temperature": 0.6}),
    "shared": Workload(128, (64, 64), (128, 128), prefix=4096),
    "decode-128": Workload(1, (1, 1), (128, 128)),
    "prefill-512": Workload(1, (512, 512), (1, 1), "prompt tokens/s"),
    "batch-16": Workload(16, (128, 128), (64, 64), "tokens/s"),
}
WORKLOADS |= {
    f"{name}-json": replace(WORKLOADS[name], params=WORKLOADS[name].params | {"structured_outputs": {"json": _SCHEMA}})
    for name in ("single", "offline")
}
START, OPS = "start", "ops"
NAMES = [*WORKLOADS, START, OPS]
_WARM_UP_TOKENS = 8
_WARM_UP_SECONDS = 0.1
"""Python takes some tens of calls to reach its speed, which shows in a workload of two milliseconds."""
_NO_FILTERS: dict[str, Any] = {"top_k": 0, "top_p": 1, "min_p": 0}
_CHANGE_LENGTHS = ("n", "max_tokens", "stop", "stop_token_ids", "ignore_eos")


class Variations(NamedTuple):
    """Each lists the values to try in place of a workload's own."""

    requests: Sequence[int] | None = None
    prompt_tokens: Sequence[str] | None = None
    answer_tokens: Sequence[str] | None = None
    cached_tokens: Sequence[int] | None = None
    params: Sequence[str] | None = None


def chosen_workloads(names: Sequence[str], variations: Variations) -> dict[str, Workload]:
    """By title: each named one, in every combination of the variations."""
    if unknown := [name for name in names if name not in NAMES]:
        raise OptionError(f"unknown workload {unknown[0]!r}: choose from {', '.join(NAMES)}")
    if any(variations) and not WORKLOADS.keys() & names:
        raise OptionError(f"the workloads {START} and {OPS} cannot be varied")
    axes = [[(flag, value) for value in values] for flag, values in variations._asdict().items() if values]
    chosen = {}
    for name, *changes in product([name for name in names if name in WORKLOADS], *axes):
        title, workload = name, WORKLOADS[name]
        for flag, value in changes:
            title, workload = f"{title} {flag}={value}", _vary(workload, flag, value)
        chosen[title] = workload
    return chosen


def _vary(workload: Workload, flag: str, value: Any) -> Workload:
    if flag == "params":
        return replace(workload, params=workload.params | _read_params(value))
    found = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", str(value))
    least, most = map(int, found.groups(found[1])) if found else (-1, -1)
    if not (flag != "cached_tokens") <= least <= most:
        raise OptionError(f"--{flag.replace('_', '-')} cannot be {value!r}")
    if flag == "answer_tokens":
        unit = "ms" if most == 1 else workload.unit if workload.answer[1] > 1 else "output tokens/s"
        return replace(workload, answer=(least, most), unit=unit)
    changes: Any = {"requests": {flag: most}, "prompt_tokens": {"prompt": (least, most)}}.get(flag, {"prefix": most})
    return replace(workload, **changes)


def _read_params(text: str) -> dict[str, Any]:
    try:
        SamplingParams(**(params := json.loads(text)))
    except (ValueError, TypeError, RecursionError) as error:
        raise OptionError(f"--params must be a JSON object of sampling parameters: {error}") from error
    if fixed := [name for name in _CHANGE_LENGTHS if name in params]:
        raise OptionError(f"--params cannot set {fixed[0]}: the workload decides how many tokens are made")
    return params


def measure(llm: LLM, workload: Workload, repeats: int) -> dict[str, Any]:
    """The median of the runs, and each of them."""
    lengths = random.Random(0)
    sizes = [(lengths.randint(*workload.prompt), lengths.randint(*workload.answer)) for _ in range(workload.requests)]
    brief, warmed = [(prompt, min(answer, _WARM_UP_TOKENS)) for prompt, answer in sizes], 0.0
    while warmed < _WARM_UP_SECONDS:
        warmed += _seconds(llm, workload, brief)
    times = [_seconds(llm, workload, sizes) for _ in range(repeats)]
    prompts, answers = map(sum, zip(*sizes, strict=True))
    tokens = {"output tokens/s": answers, "prompt tokens/s": prompts, "tokens/s": prompts + answers}
    runs = [round(1000 * each if workload.unit == "ms" else tokens[workload.unit] / each, 2) for each in times]
    return {"value": statistics.median(runs), "unit": workload.unit, "runs": runs}


def _seconds(llm: LLM, workload: Workload, sizes: list[tuple[int, int]]) -> float:
    def tokens(count: int) -> list[int]:
        return random.choices(range(llm.vocabulary_size), k=count)

    prefix = tokens(workload.prefix)
    if prefix:
        llm.generate({"prompt_token_ids": prefix}, SamplingParams(max_tokens=1), use_tqdm=False)
    prompts = [{"prompt_token_ids": prefix + tokens(prompt)} for prompt, _ in sizes]
    own = workload.params
    plain: dict[str, Any] = _NO_FILTERS | {"repetition_penalty": 1, "ignore_eos": "structured_outputs" not in own}
    plain["temperature"] = 1 if own.keys() & _NO_FILTERS else 0  # a greedy request would skip its filters
    params = [SamplingParams(max_tokens=answer, **plain | own) for _, answer in sizes]
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    if failed := [result.outputs[0] for result in results if result.outputs[0].finish_reason == "error"]:
        raise RequestError(f"an answer failed: {failed[0].stop_reason}")
    if [len(result.outputs[0].token_ids) for result in results] != [answer for _, answer in sizes]:
        raise RequestError(f"the workload does not fit in max_model_len, which is {llm.max_model_len}")
    return seconds
