"""The rows of the performance page, and the files that hold their results."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import msgspec

from polyport.errors import OptionError

Figure = Annotated[float, msgspec.Meta(gt=0)]


class Row(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: str
    workload: str
    peer: Figure
    limit: Figure | None = None
    """Arithmetic from the hardware's ceilings, not a measurement."""
    goal: Figure | None = None
    goal_ratio: Figure | None = None
    """In place of `goal`: so many times as good as the peer."""
    variant: str = ""
    peer_note: str = ""
    """What the peer ran, where that differs."""
    flags: str = ""
    emptied: tuple[str, ...] = ()
    """Variables that name cache folders. Each gets an empty one."""

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.model, self.workload, self.variant)))


class Suite(msgspec.Struct, forbid_unknown_fields=True):
    title: str
    peer: str
    rows: list[Row]
    flags: str = ""
    models: dict[str, str] = {}
    """The hub names of rows' models that are not shapes."""
    needs_own_peer: bool = False
    """Its machines differ too much for the peer's listed figures to decide whether a goal is met."""

    def matching(self, patterns: Sequence[str]) -> list[Row]:
        for pattern in patterns:
            if not any(fnmatchcase(row.name, pattern) for row in self.rows):
                raise OptionError(f"no row matches {pattern!r}: the rows are {', '.join(r.name for r in self.rows)}")
        return [row for row in self.rows if any(fnmatchcase(row.name, pattern) for pattern in patterns)]


class Result(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    value: Figure
    unit: str
    runs: list[float]
    command: str
    device: dict[str, str]
    date: str
    peer: Figure | None = None
    """Measured in the same run."""


Results = dict[str, dict[str, Result]]
"""By the names of the suite and of the row."""


@cache
def suites() -> dict[str, Suite]:
    return msgspec.toml.decode(files("polyport.bench").joinpath("suites.toml").read_bytes(), type=dict[str, Suite])


def suite_named(name: str) -> Suite:
    if name not in suites():
        raise OptionError(f"unknown suite {name!r}: choose from {', '.join(suites())}")
    return suites()[name]


def read_results(paths: Iterable[Path]) -> Results:
    """Where files have the same row, the last one's counts."""
    merged: Results = {}
    for path in paths:
        try:
            found = msgspec.json.decode(path.read_text("utf-8-sig"), type=Results)
        except (OSError, ValueError) as error:
            raise OptionError(f"cannot read results from {path}: {error}") from error
        for name, rows in found.items():
            if unknown := rows.keys() - {row.name for row in suite_named(name).rows}:
                raise OptionError(f"{path} has the row {min(unknown)!r}, which the suite {name} lacks")
            merged.setdefault(name, {}).update(rows)
    return merged


def encode_results(results: Results) -> str:
    return msgspec.json.format(msgspec.json.encode(results, order="deterministic")).decode() + "\n"


def read_peers(flags: Iterable[str], names: Iterable[str]) -> dict[str, float]:
    """From `ROW=FIGURE`, for rows of these names."""
    peers, known = {}, list(names)
    for flag in flags:
        name, _, figure = flag.partition("=")
        try:
            peers[name] = msgspec.json.decode(figure, type=Figure)
        except ValueError as error:
            raise OptionError(f"--peer takes ROW=FIGURE, with a figure above 0, not {flag!r}") from error
        if name not in known:
            raise OptionError(f"--peer names {name!r}, which is not among the measured rows: {', '.join(known)}")
    return peers
