"""`polyport bench`: one model's workloads, a suite of them, or the tables and chart of earlier results."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from polyport.bench.shapes import SHAPES
from polyport.bench.workloads import NAMES, Variations, chosen_workloads
from polyport.cli.flags import Flags, JsonFlag, as_arguments, with_flags
from polyport.cli.terminal import as_json, printable
from polyport.errors import EngineError, OptionError


def _cell(help: str, metavar: str) -> Any:
    return typer.Option(help=f"{help} May be repeated.", metavar=metavar, rich_help_panel="Varying a workload")


def _suite(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Suites")


@with_flags
def bench(
    engine: Flags,
    model: Annotated[
        str | None, typer.Argument(help=f"A hub name, a folder, or a shape with random weights: {', '.join(SHAPES)}.")
    ] = None,
    workload: Annotated[
        list[str] | None, typer.Option(help=f"May be repeated. One of {', '.join(NAMES)}.", show_default="single")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each workload. The median is reported.")] = 3,
    serving: Annotated[bool, typer.Option("--serving", help="Run each again through the server, streamed.")] = False,
    requests: Annotated[list[int] | None, _cell("Requests at once.", "N")] = None,
    prompt_tokens: Annotated[list[str] | None, _cell("Each prompt's own tokens.", "N|LEAST-MOST")] = None,
    answer_tokens: Annotated[list[str] | None, _cell("With 1, a time is reported.", "N|LEAST-MOST")] = None,
    cached_tokens: Annotated[list[int] | None, _cell("A cached prefix that all prompts share.", "N")] = None,
    params: Annotated[list[str] | None, _cell('Sampling parameters, such as {"logprobs": 5}.', "JSON")] = None,
    suite: Annotated[str | None, _suite("Measure the performance page's rows: h100 or cpu.")] = None,
    rows: Annotated[list[str] | None, _suite("Only the rows that match, such as '8B/*'. May be repeated.")] = None,
    results: Annotated[list[Path] | None, _suite("A file to add the suite's results to, or files to show.")] = None,
    peer: Annotated[list[str] | None, _suite("ROW=FIGURE: the peer, measured in this run. May be repeated.")] = None,
    page: Annotated[Path | None, _suite("Rewrite the marked tables in this Markdown file.")] = None,
    chart: Annotated[Path | None, _suite("Draw the results in this SVG file.")] = None,
    json: JsonFlag = False,
    json_lines: Annotated[bool, typer.Option("--json-lines", hidden=True)] = False,
) -> None:
    """Measure latency and throughput on random prompts, or each kernel by itself."""
    varied = Variations(requests, prompt_tokens, answer_tokens, cached_tokens, params)
    if (model is None) != bool(suite or results):
        raise OptionError("give either a model, or --suite or --results")
    if model is not None:
        _refuse("a suite, not a model", rows=rows, peer=peer, page=page, chart=chart)
        _bench_model(model, engine, workload or ["single"], varied, repeats, serving, json, json_lines)
        return
    _refuse("a model, not a suite", workload=workload, serving=serving, **varied._asdict())
    if not suite:
        _refuse("measuring: add --suite", rows=rows, **engine)
    if (suite or peer) and len(results or ()) > 1:
        raise OptionError("--suite and --peer write to one file: give --results only once")
    _bench_suites(suite, rows or ["*"], [*as_arguments(engine)], repeats, results or [], peer or [], page, chart, json)


def _refuse(purpose: str, **flags: object) -> None:
    if given := [name for name, value in flags.items() if value]:
        raise OptionError(f"--{given[0].replace('_', '-')} is for {purpose}")


def _bench_model(
    model: str,
    engine: Flags,
    names: list[str],
    varied: Variations,
    repeats: int,
    serving: bool,
    json: bool,
    lines: bool,
) -> None:
    from polyport.bench.model_runs import measure_model

    results, workloads = [], chosen_workloads(names, varied)
    for device, result in measure_model(model, engine, names, workloads, repeats, serving):
        results.append(result)
        if lines:
            print(as_json(result | {"device": device}), flush=True)
        elif not json:
            detail = [result[key] for key in ("unit", "ops", "kernel", "through") if key in result]
            width = max([14, *map(len, workloads)])
            print(f"{printable(result['workload']):{width}} {result['value']:10,.1f}", *detail, flush=True)
    if json:
        print(as_json({"model": model, "options": engine, "device": device, "results": results}, indent=2))


def _bench_suites(
    name: str | None,
    patterns: Sequence[str],
    flags: Sequence[str],
    repeats: int,
    files: Sequence[Path],
    peer_flags: Sequence[str],
    page: Path | None,
    chart: Path | None,
    json: bool,
) -> None:
    from polyport.bench.chart import draw_chart
    from polyport.bench.standings import table, with_tables
    from polyport.bench.suite_runs import measure_rows
    from polyport.bench.suites import encode_results, read_peers, read_results, suite_named

    def save() -> None:
        for file in files:
            file.write_text(encode_results(results), "utf-8")

    results, failed = read_results(file for file in files if not name or file.exists()), []
    if name:
        rows = suite_named(name).matching(patterns)
        failed = [row.name for row in rows]
        peers = read_peers(peer_flags, failed)
        save()  # a file that cannot be written shows before the work
        for row, result in measure_rows(suite_named(name), rows, flags, repeats):
            result.peer, results.setdefault(name, {})[row.name] = peers.get(row.name), result
            failed.remove(row.name)
            print(f"{row.name:24} {result.value:10,.1f} {result.unit}", file=sys.stderr)
            save()
    elif peer_flags:
        measured = {row: result for own in results.values() for row, result in own.items()}
        for row_name, figure in read_peers(peer_flags, measured).items():
            measured[row_name].peer = figure
        save()
    print(encode_results(results) if json else printable("\n".join(table(each, results) for each in results)), end="")
    if page:
        page.write_text(with_tables(page.read_text("utf-8"), results), "utf-8")
    if chart:
        draw_chart(results, chart)
    if failed:
        raise EngineError(f"these rows could not be measured: {', '.join(failed)}")
