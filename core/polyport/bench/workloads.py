"""End-to-end workloads: after a warm-up, on fresh random prompts, with end tokens ignored."""

from __future__ import annotations

import random
import statistics
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from polyport.errors import RequestError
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
    temperature: float = 0.0
    prefix: int = 0
    """Tokens that all prompts begin with, cached beforehand."""
    schema: dict[str, Any] | None = None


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
    "offline": Workload(256, (100, 1024), (100, 1024), temperature=0.6),
    "shared": Workload(128, (64, 64), (128, 128), prefix=4096),
    "decode-128": Workload(1, (1, 1), (128, 128)),
    "prefill-512": Workload(1, (512, 512), (1, 1), "prompt tokens/s"),
    "batch-16": Workload(16, (128, 128), (64, 64), "tokens/s"),
}
WORKLOADS |= {f"{name}-json": replace(WORKLOADS[name], schema=_SCHEMA) for name in ("single", "offline")}
_WARM_UP_TOKENS = 8


def measure(llm: LLM, workload: Workload, repeats: int) -> dict[str, Any]:
    """The median of the runs, and each of them."""
    lengths = random.Random(0)
    sizes = [(lengths.randint(*workload.prompt), lengths.randint(*workload.answer)) for _ in range(workload.requests)]
    _seconds(llm, workload, [(prompt, min(answer, _WARM_UP_TOKENS)) for prompt, answer in sizes])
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
    sampling: dict[str, Any] = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    sampling |= {"structured_outputs": {"json": workload.schema}} if workload.schema else {"ignore_eos": True}
    params = [SamplingParams(temperature=workload.temperature, max_tokens=answer, **sampling) for _, answer in sizes]
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    if [len(result.outputs[0].token_ids) for result in results] != [answer for _, answer in sizes]:
        raise RequestError(f"the workload does not fit in max_model_len, which is {llm.max_model_len}")
    return seconds
