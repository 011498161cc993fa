"""`polyport bench`."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated, Any

import typer

import polyport
from polyport.bench.shapes import SHAPES, resolve_shape
from polyport.bench.workloads import WORKLOADS, measure
from polyport.cli.flags import Flags, JsonFlag, as_arguments, with_flags
from polyport.cli.terminal import as_json
from polyport.errors import OptionError
from polyport.serving.options import KEY_VARIABLES

_NAMES = [*WORKLOADS, "start", "ops"]


@with_flags
def bench(
    model: Annotated[
        str, typer.Argument(help=f"A hub name, a folder, or a shape with random weights: {', '.join(SHAPES)}.")
    ],
    engine: Flags,
    workload: Annotated[
        list[str] | None, typer.Option(help=f"May be repeated. One of {', '.join(_NAMES)}.", show_default="single")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each workload. The median is reported.")] = 3,
    serving: Annotated[bool, typer.Option("--serving", help="Run each again through the server, streamed.")] = False,
    json: JsonFlag = False,
) -> None:
    """Measure latency and throughput on random prompts, or each kernel by itself."""
    names = workload or ["single"]
    if unknown := [name for name in names if name not in _NAMES]:
        raise OptionError(f"unknown workload {unknown[0]!r}: choose from {', '.join(_NAMES)}")
    results = []

    def note(result: dict[str, Any]) -> None:
        results.append(result)
        if not json:
            detail = [result[key] for key in ("unit", "ops", "kernel", "through") if key in result]
            print(f"{result['workload']:14} {result['value']:10,.1f}", *detail, flush=True)

    with resolve_shape(model, engine) as (source, options):
        with polyport.LLM(source, **options) as llm:
            for result in _measure_all(llm, names, repeats):
                note(result)
            device, sizes = llm.platform.describe(), (llm.vocabulary_size, llm.max_model_len)
        if serving:
            for result in _measure_served([source, *as_arguments(options)], sizes, names, repeats):
                note(result)
    if json:
        print(as_json({"model": model, "options": engine, "device": device, "results": results}, indent=2))


def _measure_served(
    arguments: list[str], sizes: tuple[int, int], names: list[str], repeats: int
) -> Iterator[dict[str, Any]]:
    from polyport.bench.serving import StreamingClients, started_server

    key = secrets.token_hex()
    with started_server(*arguments, env=os.environ | {KEY_VARIABLES[0]: key}) as (url, _):
        clients: Any = StreamingClients(url, key, *sizes)
        with closing(clients):
            for name in (name for name in names if name in WORKLOADS):
                yield {"workload": name, "through": "server"} | measure(clients, WORKLOADS[name], repeats)


def _measure_all(llm: "polyport.LLM", names: list[str], repeats: int) -> Iterator[dict[str, Any]]:
    import psutil

    from polyport.bench.kernels import time_kernels

    if "start" in names:
        llm.generate({"prompt_token_ids": [0] * 16}, polyport.SamplingParams(max_tokens=1), use_tqdm=False)
        yield {"workload": "start", "value": round(time.time() - psutil.Process().create_time(), 2), "unit": "s"}
    for name in names:
        if name in WORKLOADS:
            yield {"workload": name} | measure(llm, WORKLOADS[name], repeats)
    if "ops" in names:
        yield from time_kernels(llm.binding)
