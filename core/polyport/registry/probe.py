"""What the machine has proved about a kernel: that it works on the real spec, and how fast. Both are kept on disk."""

import hashlib
import inspect
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch

import polyport
from polyport.conformance.batches import SHARING, Extent, example_extents
from polyport.conformance.cases import meets_sharing
from polyport.conformance.isolation import Job, Trials
from polyport.conformance.timing import seconds_per_call
from polyport.conformance.trial import trial
from polyport.disk_cache import cache_folder
from polyport.errors import BindingError
from polyport.ops import Experts, Rope
from polyport.platform import Platform
from polyport.progress import progress_bar
from polyport.registry.cover import Choice, Probe
from polyport.registry.kernel import Candidate, line_up
from polyport.registry.rehearsal import rehearsals
from polyport.registry.rules import Phase

logger = logging.getLogger(__name__)

_PROBE_ROWS = 24
_LEAST_POSITIONS = 8192


class Prober(Trials):
    """Records are small and written whole, so processes that start together at worst both probe."""

    def __init__(self, platform: Platform, versions: dict[str, dict[str, str]]) -> None:
        super().__init__(platform)
        self.versions = versions
        self._machine = (polyport.__version__, torch.__version__, platform.name, platform.describe())
        self._failures: dict[Candidate, str | None] = {}
        self._expected: Callable[[Probe], object] | None = None
        self._at_once = 1

    def expect(self, search: Callable[[Probe], object]) -> None:
        """The search that is about to ask. If it needs a probe, all that it will need run at once."""
        self._expected = search

    def rehearse(self, choices: Iterable[tuple[Phase, Choice]]) -> None:
        """Only after probes ran at once: the compiler's cache is then cold, and the processes are there."""
        jobs = rehearsals(choices, self._platform) if self._at_once > 1 else []
        with progress_bar("Compiling", len(jobs), "step", bool(jobs)) as bar:
            for _, verdict in self.run_apart(jobs, self._at_once):
                if verdict.failure:  # most likely for lack of memory. Recording compiles the rest
                    break
                bar.update()

    def failure(self, candidate: Candidate) -> str | None:
        """Why the kernel failed its probe, or None if it passed."""
        if candidate not in self._failures:
            failure = self._failures[candidate] = self._recall_or_probe(candidate)
            if failure:
                logger.warning("Passing over %s: %s", candidate.name, failure)
        return self._failures[candidate]

    def seconds(self, candidate: Candidate, extents: Sequence[Extent]) -> float:
        """For a kernel that has passed its probe."""
        file = self._file(candidate, extents, self._platform.parallelism)
        seconds = _read(file).get("seconds")
        if not isinstance(seconds, float):
            with progress_bar(f"Timing {candidate.name}", 1, "kernel"):
                seconds = seconds_per_call(for_any_length(candidate), self._platform, extents)
            _write(file, seconds=seconds)
        return seconds

    def _recall_or_probe(self, candidate: Candidate) -> str | None:
        file = self._file(candidate)
        failure = _recall(file)
        if failure is False and self._expected:
            self._probe_expected(self._expected)
            return self._failures[candidate] if candidate in self._failures else self._recall_or_probe(candidate)
        if failure is False:
            with progress_bar(f"Compiling and probing {candidate.name}", 1, "kernel"):
                failure, lasting = self.run(_example(candidate))
            if not lasting:
                return f"in its probe {failure}"
            _write(file, failure=failure)
        return failure and f"in its probe {failure} (delete {file} to try again)"

    def _probe_expected(self, search: Callable[[Probe], object]) -> None:
        """Only a pass counts. A kernel that fails may have lacked memory or time, so it is probed again alone."""
        self._expected, unknown = None, dict[Candidate, Path]()

        @cache
        def presume(candidate: Candidate) -> str | None:
            if candidate in self._failures:
                return self._failures[candidate]
            if (failure := _recall(file := self._file(candidate))) is False:
                unknown[candidate] = file
            return failure or None

        with suppress(BindingError):  # the search itself will say so
            search(presume)
        if len(unknown) < 2 or (workers := self.affordable_workers()) < 2:
            return
        self._at_once, candidates = workers, list(unknown)
        with progress_bar("Compiling and probing", len(candidates), "kernel") as bar:
            for index, verdict in self.run_apart(list(map(_example, candidates)), workers):
                if not verdict.failure:
                    self._failures[candidates[index]] = None
                    _write(unknown[candidates[index]], failure=None)
                bar.update()
        if unknown.keys() - self._failures.keys():
            self.close()  # idle processes hold memory too

    def _file(self, candidate: Candidate, *circumstances: object) -> Path:
        edited = 0.0
        with suppress(OSError, TypeError):  # a kernel typed in at a prompt has no file
            source = Path(inspect.getfile(candidate.kernel))
            edited = max(each.stat().st_mtime for each in (source, *source.parent.glob("*.py")))
        identity = (self._machine, self.versions.get(candidate.backend), candidate, edited, circumstances)
        return cache_folder("probes") / hashlib.sha256(repr(identity).encode()).hexdigest()


def _example(candidate: Candidate) -> Job:
    kernel, (*earlier, last) = candidate.kernel, candidate.run
    rows = kernel.rows if any(op.per_sequence for op in candidate.run) else kernel.rows[:_PROBE_ROWS]
    earlier[:1] = (op.shrunk() if isinstance(op, Experts) else op for op in earlier[:1])  # in its inputs
    small = for_any_length(replace(candidate, ops=line_up(candidate.ops, [*earlier, last.shrunk()])))
    return Job(small, example_extents(kernel.kinds, rows), _prove)


def _prove(candidate: Candidate, platform: Platform, extents: Sequence[Extent]) -> str | None:
    failure = trial(candidate, platform, extents)
    return failure or (trial(candidate, platform, SHARING) if meets_sharing(candidate) else None)


def for_any_length(candidate: Candidate) -> Candidate:
    """A rope table must reach an example's longest sequence, however short the model's context."""
    ops = (
        replace(op, max_positions=max(op.max_positions, _LEAST_POSITIONS)) if isinstance(op, Rope) else op
        for op in candidate.ops
    )
    return replace(candidate, ops=tuple(ops))


def _recall(file: Path) -> str | Literal[False] | None:
    """The recorded failure, None for a pass, or False if there is no record."""
    failure = _read(file).get("failure", False)
    return failure if isinstance(failure, str | None) else False


def _read(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}


def _write(file: Path, **record: object) -> None:
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(record))
