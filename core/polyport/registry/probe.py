"""Proof that a kernel works here: a trial on the real spec, with the verdict kept on disk."""

import hashlib
import inspect
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock

import polyport
from polyport.conformance.batches import example_extents
from polyport.conformance.trial import trial
from polyport.disk_cache import cache_folder
from polyport.ops import Rope
from polyport.platform import Platform
from polyport.progress import progress_bar
from polyport.registry.kernel import Candidate, line_up

logger = logging.getLogger(__name__)

_PROBE_ROWS = 24
# One death may be an unrelated kill, so the kernel gets a second chance.
_DEATHS_ALLOWED = 2


class Prober:
    def __init__(self, platform: Platform, versions: dict[str, dict[str, str]]) -> None:
        self._platform, self._versions = platform, versions
        self._machine = (polyport.__version__, torch.__version__, platform.name, platform.describe())
        self._verdicts: dict[Candidate, str | None] = {}

    def failure(self, candidate: Candidate) -> str | None:
        """Why the kernel failed its probe, or None if it passed."""
        if candidate not in self._verdicts:
            with _locked(self._file(candidate)) as file:
                self._verdicts[candidate] = self._recall_or_probe(candidate, file)
            if self._verdicts[candidate]:
                logger.warning("Passing over %s: %s", candidate.name, self._verdicts[candidate])
        return self._verdicts[candidate]

    def _file(self, candidate: Candidate) -> Path:
        sources = Path(inspect.getfile(candidate.kernel)).parent.glob("*.py")
        edited = max((source.stat().st_mtime for source in sources), default=0)
        identity = (self._machine, self._versions.get(candidate.backend), candidate, edited)
        return cache_folder("probes") / hashlib.sha256(repr(identity).encode()).hexdigest()

    def _recall_or_probe(self, candidate: Candidate, file: Path) -> str | None:
        deaths = 0
        with suppress(OSError, ValueError):
            match json.loads(file.read_bytes()):
                case {"failure": str() | None as failure}:
                    return failure
                case {"unfinished": int(deaths)} if deaths >= _DEATHS_ALLOWED:
                    return f"its probe killed the process {deaths} times (delete {file} to try again)"
        _write(file, {"unfinished": deaths + 1})
        record = {}
        try:
            with progress_bar(f"Compiling and probing {candidate.name}", 1, "kernel"):
                record = {"failure": self._probe(candidate)}
        except Exception as error:
            # Not remembered: the cause may pass, as a lack of memory does.
            return f"its probe raised {type(error).__name__}: {error}"
        finally:
            _write(file, record)
        return record["failure"]

    def _probe(self, candidate: Candidate) -> str | None:
        kernel, (*earlier, last) = candidate.kernel, candidate.run
        rows = kernel.rows if any(op.per_sequence for op in candidate.run) else kernel.rows[:_PROBE_ROWS]
        # A rope table must reach the probe's longest sequence, however short the model's context.
        run = [
            replace(op, max_positions=max(op.max_positions, 8192)) if isinstance(op, Rope) else op
            for op in earlier + [last.shrunk()]
        ]
        small = replace(candidate, ops=line_up(candidate.ops, run))
        mismatch = trial(small, self._platform, example_extents(kernel.kinds, rows))
        return mismatch and f"it failed its probe: {mismatch}"


@contextmanager
def _locked(file: Path) -> Iterator[Path]:
    """With the lock held, an unfinished record can only be a dead process's."""
    with ExitStack() as stack:
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))
        yield file


def _write(file: Path, record: object) -> None:
    with suppress(OSError):
        file.write_text(json.dumps(record))
