"""Suites, their tables and their chart. The figures here are invented, and stay in temporary files."""

import json
from pathlib import Path

import pytest

from polyport import LLM
from polyport.bench.chart import fingerprint
from polyport.bench.shapes import SHAPES
from polyport.bench.standings import with_tables
from polyport.bench.suites import Row, Suite, read_results, suites
from polyport.bench.workloads import NAMES

ROOT = Path(__file__).parents[2]


def saved(file, suite, rows):
    common = {"runs": [], "command": "a command", "device": {}, "date": "2027-01-01"}
    records = {name: {"value": value, "unit": unit} | common for name, (value, unit) in rows.items()}
    file.write_text(json.dumps({suite: records}))
    return f"--results={file}"


def cells(table):
    return {row[0]: row[1:] for row in (line.strip("| ").split(" | ") for line in table.splitlines())}


def test_the_page_and_the_chart_show_the_committed_results():
    """If not: polyport bench --results benchmarks/results.json --page docs/performance.md --chart docs/speed.svg"""
    results = read_results((ROOT / "benchmarks").glob("results.json"))
    page, chart = (ROOT / "docs/performance.md").read_text(), ROOT / "docs/speed.svg"
    assert with_tables(page, results) == page
    assert fingerprint(results) in chart.read_text() if results else not chart.exists()


def test_every_row_can_be_run_and_judged():
    for suite in suites().values():
        assert len({row.name for row in suite.rows}) == len(suite.rows)
        for row in suite.rows:
            assert row.workload in NAMES and row.model in SHAPES | suite.models
            assert bool(row.goal) != bool(row.goal_ratio)


def test_rates_and_times_are_judged_each_in_its_direction(polyport, tmp_path):
    first = saved(tmp_path / "a", "h100", {"8B/single": (1, "tokens/s"), "8B/first-128": (5, "ms")})
    later = saved(tmp_path / "b", "h100", {"8B/single": (200, "tokens/s"), "8B/start": (12.5, "s")})
    (page := tmp_path / "page.md").write_text("before\n<!-- suite h100 -->\nstale\n<!-- end -->\nafter")
    table = polyport("bench", first, later, "--page", page, "--chart", tmp_path / "chart.svg")
    rows = cells(table)
    assert rows["8B/single"] == ["tokens/s", "200", "160", "1.25x", "203", "195 (1.22x)", "met", "`a command`"]
    assert rows["8B/first-128"][3::3] == ["2.00x", "met"]
    assert rows["8B/start"][3::3] == ["1.60x", "**missed** by 25.0%"]
    assert "not measured" in rows["1B/single"]
    assert page.read_text() == f"before\n<!-- suite h100 -->\n{table}<!-- end -->\nafter"
    chart = (tmp_path / "chart.svg").read_text()
    assert "1.60x, missed" in chart
    assert fingerprint(read_results([tmp_path / "a", tmp_path / "b"])) in chart


def test_a_cpu_row_is_judged_only_against_a_peer_from_its_own_run(polyport, tmp_path):
    results = saved(tmp_path / "a", "cpu", {"135M/decode-128": (210, "tokens/s")})
    assert cells(polyport("bench", results))["135M/decode-128"][6] == "no peer from this run"
    polyport("bench", results, "--peer", "135M/decode-128=100")
    assert cells(polyport("bench", results))["135M/decode-128"][2:7] == ["100", "2.10x", "327", "210 (2.10x)", "met"]


def test_a_suite_keeps_what_it_measured_when_a_row_fails(polyport, checkpoints, tmp_path, monkeypatch):
    rows = [Row("tiny", name, peer=1, goal=1) for name in ("first-128", "first-8k", "single")]
    suite = Suite("", "", rows, "--device cpu --backend reference", {"tiny": str(checkpoints.folder())})
    monkeypatch.setitem(suites(), "toy", suite)
    results = saved(file := tmp_path / "a", "toy", {"tiny/single": (7, "tokens/s")})
    flags = "--suite", "toy", "--rows", "*/first-*", "--repeats", 2, "--peer", "tiny/first-128=3"
    assert polyport("bench", results, *flags, fails=True, quietly=False).endswith("measured: tiny/first-8k")
    found = read_results([file])["toy"]
    assert (found["tiny/single"].value, found["tiny/first-128"].peer, len(found["tiny/first-128"].runs)) == (7, 3, 2)


def test_any_cell_can_be_timed(polyport, checkpoints, monkeypatch):
    calls, generate = [], LLM.generate
    monkeypatch.setattr(LLM, "generate", lambda self, *given, **rest: calls.append(given) or generate(self, *given))
    sizes = "--requests", 3, "--prompt-tokens", "5-9", "--answer-tokens", 1, "--answer-tokens", 4
    flags = "--params", '{"top_k": 7, "logprobs": 2}', "--repeats", 1, "--device", "cpu", "--json"
    report = json.loads(polyport("bench", checkpoints.folder(), *sizes, *flags))
    assert [result["unit"] for result in report["results"]] == ["ms", "output tokens/s"]
    prompts, params = calls[-1]
    assert all(5 <= len(prompt["prompt_token_ids"]) <= 9 for prompt in prompts)
    assert [(each.max_tokens, each.top_k, each.logprobs, each.temperature) for each in params] == [(4, 7, 2, 1)] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "either a model"),
        ("8B --suite h100", "either a model"),
        ("8B --chart a.svg", "--chart is for a suite"),
        ("8B --requests 0", "--requests cannot be 0"),
        ("8B --prompt-tokens 9-5", "--prompt-tokens cannot be"),
        ('8B --params {"n":2}', "cannot set n"),
        ('8B --params {"topk":2}', "topk"),
        ("--suite h200", "h100, cpu"),
        ("--suite cpu --rows 8B/*", "135M/decode-128"),
        ("--suite cpu --requests 3", "--requests is for a model"),
        ("--suite cpu --peer 135M/decode-128=fast", "ROW=FIGURE"),
        ("--results absent.json", "cannot read results"),
    ],
)
def test_refusals(polyport, flags, message):
    assert message in polyport("bench", *flags.split(), fails=True)
