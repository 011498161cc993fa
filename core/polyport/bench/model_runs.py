"""Measuring one model, which is loaded once."""

import os
import secrets
import sys
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import psutil

from polyport.bench.serving import StreamingClients, started_server
from polyport.bench.shapes import resolve_shape
from polyport.bench.workloads import OPS, START, Workload, measure
from polyport.cli.flags import as_arguments, load_llm
from polyport.sampling_params import SamplingParams
from polyport.serving.options import KEY_VARIABLES

if TYPE_CHECKING:
    from polyport.llm import LLM

Measured = dict[str, Any]


def measure_model(
    model: str,
    engine: dict[str, Any],
    names: Container[str],
    workloads: Mapping[str, Workload],
    repeats: int,
    serving: bool,
) -> Iterator[tuple[dict[str, str], Measured]]:
    """Each result, with the device's description."""
    with resolve_shape(model, engine) as (source, options):
        with load_llm(source, options) as llm:
            device, sizes = llm.platform.describe(), (llm.vocabulary_size, llm.max_model_len)
            yield from ((device, result) for result in _in_process(llm, names, workloads, repeats))
        if serving:
            arguments = [source, *as_arguments(options)]
            yield from ((device, result) for result in _served(arguments, sizes, workloads, repeats))


def _in_process(
    llm: "LLM", names: Container[str], workloads: Mapping[str, Workload], repeats: int
) -> Iterator[Measured]:
    if START in names:
        llm.generate({"prompt_token_ids": [0] * 16}, SamplingParams(max_tokens=1), use_tqdm=False)
        seconds = round(_process_age(), 2)
        yield {"workload": START, "value": seconds, "unit": "s", "runs": [seconds]}
    for name, workload in workloads.items():
        yield {"workload": name} | measure(llm, workload, repeats)
    if OPS in names:
        from polyport.bench.kernels import time_kernels

        yield from time_kernels(llm.binding)


def _process_age() -> float:
    """Linux counts a process's start from the boot, whose time of day it gives only in whole seconds."""
    now = psutil.boot_time() + time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else time.time()
    return now - psutil.Process().create_time()


def _served(
    arguments: list[str], sizes: tuple[int, int], workloads: Mapping[str, Workload], repeats: int
) -> Iterator[Measured]:
    key = secrets.token_hex()
    with started_server(*arguments, env=os.environ | {KEY_VARIABLES[0]: key}) as (url, _):
        clients: Any = StreamingClients(url, key, *sizes)
        with closing(clients):
            for name, workload in workloads.items():
                yield {"workload": name, "through": "server"} | measure(clients, workload, repeats)
