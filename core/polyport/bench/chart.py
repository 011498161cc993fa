"""The chart of results: a bar for each row's ratio to the peer, and a mark at its goal."""

from hashlib import sha256
from pathlib import Path
from typing import Any

from polyport.bench.standings import Standing, standings, table
from polyport.bench.suites import Results, Suite, suites
from polyport.errors import OptionError

_INK = "#6e7781"
"""Readable on both white and black, since the background is the page's own."""
_LOOKS: dict[bool | None, dict[str, Any]] = {
    True: {"color": "#6cb6ff", "label": "goal met"},
    False: {"facecolor": "none", "edgecolor": "#db6d28", "hatch": "/////", "label": "goal missed"},
    None: {"facecolor": "none", "edgecolor": _INK, "label": "peer from another run"},
}
_STYLE: Any = {
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    "font.size": 10,
    "svg.hashsalt": "polyport",  # the same results give the same file
    "ytick.left": False,
}
_ROW_INCHES = 0.24
_MARGIN_ROWS = 4


def fingerprint(results: Results) -> str:
    """Written into the chart, so that a stale one can be told without drawing it again."""
    return sha256("".join(table(name, results) for name in suites()).encode()).hexdigest()


def draw_chart(results: Results, file: Path) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError as error:
        raise OptionError("--chart needs matplotlib: install the extra `chart`") from error
    panels = [(suite, standings(suite, results[name])) for name, suite in suites().items() if results.get(name)]
    if not panels:
        raise OptionError("there are no results to draw")
    with rc_context(_STYLE):
        counts = [len(rows) for _, rows in panels]
        height = _ROW_INCHES * (sum(counts) + _MARGIN_ROWS * len(panels))
        figure = Figure((9, height), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=counts)
        for axes, (suite, rows) in zip(grid[:, 0], panels, strict=True):
            _draw_panel(axes, suite, rows)
        keys = {
            label: key for axes in figure.axes for key, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=len(keys), frameon=False)
        figure.savefig(
            file, format="svg", transparent=True, metadata={"Date": None, "Identifier": fingerprint(results)}
        )


def _draw_panel(axes: Any, suite: Suite, rows: list[Standing]) -> None:
    for place, each in enumerate(rows):
        axes.barh(place, each.ratio, 0.7, **_LOOKS[each.is_met])
        notes = [each.row.peer_note and f"against {each.row.peer_note}", "missed" if each.is_met is False else ""]
        text = ", ".join(filter(None, [f"{each.ratio:.2f}x", *notes]))
        axes.annotate(text, (max(each.ratio, each.goal_ratio), place), (6, 0), textcoords="offset points", va="center")
    axes.scatter([each.goal_ratio for each in rows], range(len(rows)), 170, _INK, "|", lw=2, label="goal", zorder=3)
    axes.axvline(1, color=_INK, linestyle=":", linewidth=1)
    axes.set_yticks(range(len(rows)), [each.row.name for each in rows])
    axes.set(xlim=(0, 1.3 * max(max(each.ratio, each.goal_ratio) for each in rows)), ylim=(len(rows) - 0.4, -0.6))
    axes.set_title(f"{suite.title}: times as fast as {suite.peer}", loc="left", fontweight="bold")
