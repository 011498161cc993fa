"""The binding table, for people and for programs."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from polyport.batch import RowKind
from polyport.ops import CacheOp, MatrixOp, Op
from polyport.registry.binding import Binding
from polyport.registry.cover import describe_kinds, describe_rows


def report(binding: Binding) -> dict[str, Any]:
    """One entry for each run of ops and the kernel that serves it."""
    rows: dict[tuple[Any, ...], dict[RowKind, set[range]]] = {}
    passed_over: dict[tuple[Any, ...], dict[str, dict[str, None]]] = {}
    for phase, choice in sorted(binding.choices(), key=lambda entry: entry[1].span.start):
        candidate = choice.candidate
        if all(op.free for op in candidate.run):
            continue
        names = tuple(op.name for op in candidate.run)
        key = (candidate.run[0].role, names, candidate.backend, candidate.kernel, stored_as(candidate.run))
        rows.setdefault(key, {}).setdefault(phase.kinds, set()).add(phase.rows)
        for name, reasons in choice.refusals.items():
            if name != candidate.name:
                passed_over.setdefault(key, {}).setdefault(name, {}).update(dict.fromkeys(reasons))
    entries = [
        {
            "role": key[0],
            "ops": list(key[1]),
            "stored_as": key[4],
            "backend": key[2],
            "kernel": key[3].__name__,
            "when": _describe_phases(bands, binding.kinds),
            "passed_over": {name: list(reasons) for name, reasons in passed_over.get(key, {}).items()},
        }
        for key, bands in rows.items()
    ]
    return {
        "platform": binding.platform.name,
        "device": binding.platform.describe(),
        "cache": asdict(binding.cache_format),
        "bindings": entries,
        "unavailable": binding.catalogue.unavailable,
        "not_needed": binding.catalogue.unneeded,
    }


def stored_as(ops: Sequence[Op]) -> str | None:
    """Of the weights or the cache, if they are kept in 8 bits."""
    for op in ops:
        if isinstance(op, MatrixOp) and (own := op.quantization):
            return ("fp8" if own.dtype.is_floating_point else "int8") + f" in blocks of {own.block}" * bool(own.block)
        if isinstance(op, CacheOp) and op.cache_dtype:
            return "fp8 cache"
    return None


def _describe_phases(bands: dict[RowKind, set[range]], among: RowKind) -> list[dict[str, str]]:
    kinds_by_rows: dict[range, RowKind] = {}
    for kind, own in bands.items():
        merged: list[range] = []
        for band in sorted(own, key=lambda band: band.start):
            start = merged.pop().start if merged and merged[-1].stop == band.start else band.start
            merged.append(range(start, band.stop))
        for rows in merged:
            kinds_by_rows[rows] = kinds_by_rows.get(rows, kind) | kind
    return [{"kinds": describe_kinds(own, among), "rows": describe_rows(rows)} for rows, own in kinds_by_rows.items()]


def explain(binding: Binding) -> str:
    data = report(binding)
    lines = [
        f"Platform {data['platform']}: {', '.join(data['device'].values())}",
        f"Cache: {data['cache']['layout']}, {data['cache']['page_size']} tokens a page",
        "",
    ]
    titles = [
        f"{entry['role']}: {' + '.join(entry['ops'])}" + f" [{entry['stored_as']}]" * bool(entry["stored_as"])
        for entry in data["bindings"]
    ]
    width = max(map(len, titles))
    for title, entry in zip(titles, data["bindings"], strict=True):
        when = "; ".join(f"{phase['kinds']} steps, {phase['rows']}" for phase in entry["when"])
        lines.append(f"{title:{width}}  {entry['backend']}.{entry['kernel']}  ({when})")
        lines += [f"    not {name}: {'; '.join(reasons)}" for name, reasons in entry["passed_over"].items()]
    lines += ["", *(f"Backend {name} is unavailable: {why}" for name, why in data["unavailable"].items())]
    if data["not_needed"]:
        lines.append(f"Not tried, since preferred backends run everything: {', '.join(data['not_needed'])}")
    return "\n".join(lines).rstrip()
