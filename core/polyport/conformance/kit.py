"""The conformance kit: all the cases that a backend accepts, and what they say that it supports."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

import torch

import polyport
from polyport.batch import RowKind
from polyport.conformance.cases import Case, accepted_cases
from polyport.conformance.isolation import Job, Trials
from polyport.ops import OPS, Attention, AttentionOp, Op
from polyport.options import dtype_name
from polyport.platform import Platform
from polyport.progress import progress_bar
from polyport.registry.discovery import Catalogue
from polyport.registry.reference import reference_kernel
from polyport.registry.report import stored_as
from polyport.registry.rules import REFERENCE

_NOT_FEATURES = ("role", "layout", "page_size", "state_layout", "state_dtype", "strided", "quantization", "cache_dtype")


def cases_of(backend: str, platform: Platform, catalogue: Catalogue, dtypes: Sequence[torch.dtype] = ()) -> list[Case]:
    catalogue.require(backend)
    kernels = tuple(map(reference_kernel, OPS)) if backend == REFERENCE else catalogue.kernels[backend]
    return [case for dtype in dtypes or platform.dtypes for case in accepted_cases(backend, kernels, platform, dtype)]


def _options(op: Op) -> list[str]:
    declared = (each for each in fields(op) if each.default is not MISSING and each.name not in _NOT_FEATURES)
    changed = {each.name: value for each in declared if (value := getattr(op, each.name)) != each.default}
    names = [f"{name}=False" if value is False else name for name, value in changed.items()]
    return [*names, *filter(None, [stored_as([op])])]


def features(case: Case) -> Iterator[str]:
    """What the case exercises, such as `attention`, `attention: decode`, `attention: window` and `bfloat16`."""
    for op in (op for op in case.candidate.run if not op.free):
        details = _options(op)
        if isinstance(op, AttentionOp):
            kinds = [str(kind.name).lower() for kind in case.candidate.kernel.kinds & ~RowKind.VERIFY]
            details += ["cache-less"] if isinstance(op, Attention) else kinds
            details.append(f"head size {op.head_dim}")
        yield from (dtype_name(op.dtype), op.name, *(f"{op.name}: {detail}" for detail in details))


def supported(cases: Iterable[Case]) -> set[str]:
    return {feature for case in cases for feature in features(case)}


def describe(case: Case) -> str:
    def spec(op: Op) -> str:
        heads = [f"{op.heads}/{op.kv_heads}x{op.head_dim}"] if isinstance(op, AttentionOp) else []
        return f"{op.name}({', '.join(heads + _options(op))})".removesuffix("()")

    run, rows = case.candidate.run, sum(extent.rows for extent in case.extents)
    return f"{case.candidate.name} {dtype_name(run[0].dtype)} {'+'.join(map(spec, run))} on {rows} rows"


def run_kit(
    backend: str, platform: Platform, catalogue: Catalogue, dtypes: Sequence[torch.dtype] = ()
) -> dict[str, Any]:
    """A report that stands by itself, for someone without the chip to read."""
    cases, failed = cases_of(backend, platform, catalogue, dtypes), {}
    with Trials(platform) as trials, progress_bar(backend, len(cases), "case") as bar:
        for index, case in enumerate(cases):
            if failure := trials.run(Job(*case)).failure:
                failed[index] = {"case": describe(case), "spec": repr(case.candidate.run), "failure": failure}
            bar.update()
    return {
        "backend": backend,
        "platform": platform.name,
        "device": platform.describe(),
        "versions": {"polyport": polyport.__version__, "torch": torch.__version__}
        | catalogue.versions.get(backend, {}),
        "passed": len(cases) - len(failed),
        "failed": list(failed.values()),
        "features": sorted(supported(case for index, case in enumerate(cases) if index not in failed)),
    }


def support_table(columns: Mapping[str, Mapping[str, str]]) -> str:
    """Markdown, from each backend's mark for each feature that it supports."""

    def order(feature: str) -> tuple[bool, str, int]:
        stem = feature.rstrip("0123456789")
        return "float" in feature and ":" not in feature, stem, int(feature[len(stem) :] or 0)

    rows = [["Feature", *columns], ["---", *[":-:"] * len(columns)]]
    for feature in sorted({feature for marks in columns.values() for feature in marks}, key=order):
        rows.append([feature, *(marks.get(feature, "-") for marks in columns.values())])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
