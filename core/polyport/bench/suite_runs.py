"""Measuring a suite, by running the very commands that its table shows."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import date
from tempfile import TemporaryDirectory

from polyport.bench.suites import Result, Row, Suite
from polyport.bench.workloads import START


def measure_rows(suite: Suite, rows: Sequence[Row], flags: Sequence[str], repeats: int) -> Iterator[tuple[Row, Result]]:
    """Rows with the same model and flags share a process. If it fails, the rest of its rows are left out."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.model, row.flags), []).append(row)
    for group in groups.values():
        workloads = [row for row in group if row.workload != START]
        if workloads:
            yield from _run(suite, workloads, flags, repeats)
        for row in (row for row in group if row.workload == START):
            if not (workloads or row.emptied):
                list(_run(suite, [row], flags, repeats))  # so that its kernels are cached
            yield from _run(suite, [row], flags, repeats)


def command_line(suite: Suite, row: Row, flags: Sequence[str] = ()) -> str:
    emptied = [f"{variable}=$(mktemp -d)" for variable in row.emptied]
    return " ".join([*emptied, "polyport", shlex.join(_arguments(suite, [row], flags))])


def _arguments(suite: Suite, rows: Sequence[Row], flags: Sequence[str]) -> list[str]:
    model, workloads = rows[0].model, [word for row in rows for word in ("--workload", row.workload)]
    return ["bench", suite.models.get(model, model), *workloads, *shlex.split(f"{suite.flags} {rows[0].flags}"), *flags]


def _run(suite: Suite, rows: Sequence[Row], flags: Sequence[str], repeats: int) -> Iterator[tuple[Row, Result]]:
    arguments = [*_arguments(suite, rows, flags), f"--repeats={repeats}", "--json-lines"]
    with ExitStack() as stack:
        environment = os.environ | {variable: stack.enter_context(TemporaryDirectory()) for variable in rows[0].emptied}
        command = [sys.executable, "-m", "polyport", *arguments]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
        stack.callback(process.terminate)
        assert process.stdout
        lines = (json.loads(line) for line in process.stdout if line.startswith(b'{"workload"'))  # libraries print too
        for row, found in zip(rows, lines, strict=False):
            figures = found["value"], found["unit"], found["runs"]
            yield row, Result(*figures, command_line(suite, row, flags), found["device"], date.today().isoformat())
        process.communicate()
