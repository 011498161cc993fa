"""Results beside their peers and goals, and the Markdown tables that show them."""

import re
from typing import NamedTuple

from polyport.bench.suites import Result, Results, Row, Suite, suites
from polyport.errors import OptionError

_TIMES = ("ms", "s")
_COLUMNS = {
    "Row": "---", "Unit": "---", "Ours": "--:", "Peer": "--:", "Ratio": "--:", "Limit": "--:", "Goal": "--:",
    "Result": "---", "Command": "---",
}  # fmt: skip


class Standing(NamedTuple):
    """Ratios are how many times as good as the peer, whether the unit is a rate or a time."""

    row: Row
    result: Result
    peer: float
    ratio: float
    goal: float
    goal_ratio: float
    is_met: bool | None
    """None if that takes a peer from the same run, and there is none."""


def standings(suite: Suite, results: dict[str, Result]) -> list[Standing]:
    return [_standing(suite, row, results[row.name]) for row in suite.rows if row.name in results]


def _standing(suite: Suite, row: Row, result: Result) -> Standing:
    peer, sign = result.peer or row.peer, -1 if result.unit in _TIMES else 1
    goal = row.goal or round(peer * (row.goal_ratio or 1) ** sign, 6)
    is_met = None if suite.needs_own_peer and not result.peer else sign * result.value >= sign * goal
    return Standing(row, result, peer, (result.value / peer) ** sign, goal, (goal / peer) ** sign, is_met)


def table(name: str, results: Results) -> str:
    """Every row of the suite, measured or not."""
    suite = suites()[name]
    found = {each.row: each for each in standings(suite, results.get(name, {}))}
    lines = [[suite.peer if title == "Peer" else title for title in _COLUMNS], list(_COLUMNS.values())]
    for row in suite.rows:
        unmeasured = [*[""] * 6, "not measured", f"`polyport bench --suite {name} --rows {row.name}`"]
        lines.append([row.name, *(_cells(found[row]) if row in found else unmeasured)])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _cells(standing: Standing) -> list[str]:
    row, result = standing.row, standing.result
    shortfall = abs(result.value / standing.goal - 1)
    verdicts = {True: "met", False: f"**missed** by {shortfall:.1%}", None: "no peer from this run"}
    peer = _figure(standing.peer) + (f" ({row.peer_note})" if row.peer_note else "")
    limit = _figure(row.limit) if row.limit else ""
    goal = f"{_figure(standing.goal)} ({standing.goal_ratio:.2f}x)"
    ours = _figure(result.value), peer, f"{standing.ratio:.2f}x"
    return [result.unit, *ours, limit, goal, verdicts[standing.is_met], f"`{result.command}`"]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def with_tables(page: str, results: Results) -> str:
    """Each suite's table goes between `<!-- suite NAME -->` and `<!-- end -->`."""
    for name in suites():
        marked = re.search(rf"<!-- suite {re.escape(name)} -->\n(.*?)<!-- end -->", page, re.DOTALL)
        if marked:
            page = page[: marked.start(1)] + table(name, results) + page[marked.end(1) :]
        elif name in results:
            raise OptionError(
                f"the page has no lines `<!-- suite {name} -->` and `<!-- end -->` to put a table between"
            )
    return page
