"""Choosing a few of the conformance cases that between them still show each kernel every feature."""

from dataclasses import fields

from polyport.conformance.batches import SHARING

_SIZES = {"in_features", "out_features", "width", "inner", "experts", "vocabulary", "heads", "kv_heads", "page_size"}
_STORAGE = ("quantization", "cache_dtype", "state_dtype")


def cover(items, traits_of):
    """Greedily, and in their own order."""
    traits = [set(traits_of(item)) for item in items]
    missing, chosen = set().union(*traits), []
    while missing:
        chosen.append(max(range(len(items)), key=lambda index: len(traits[index] & missing)))
        missing -= traits[chosen[-1]]
    return [items[index] for index in sorted(chosen)]


def covering_cases(cases, featuring, storing):
    """Each kernel in every type, each feature in the `featuring` types, and each kind of storage in the `storing`."""
    fullest = {case.candidate: case.extents for case in cases}

    def traits(case):
        run, shares = case.candidate.run, case.extents == SHARING
        is_full = shares or case.extents == fullest[case.candidate]
        stored = [(name, getattr(op, name)) for op in run for name in _STORAGE if hasattr(op, name)]
        found = []
        if is_full and run[0].dtype in storing:
            found += [(shares, each) for each in stored]
        if is_full and not any(value for name, value in stored if name != "state_dtype"):
            found.append("plain")
        if run[0].dtype in featuring:
            found += _features(case, is_full, shares)
        return [(case.candidate.kernel, run[0].dtype, each) for each in found]

    return cover(cases, traits)


def _features(case, is_full, shares):
    """Each batch and each fusion. An option or a size counts only on a batch that is big enough to show its faults."""
    yield tuple(case.extents)
    yield tuple(op is None for op in case.candidate.ops)
    # Only attention itself differs where prefixes are shared.
    for op in case.candidate.run[-1 if shares else 0 :] if is_full else ():
        yield from ((shares, op.name, each.name, _kind_of(each.name, getattr(op, each.name))) for each in fields(op))
        if hasattr(op, "kv_heads"):
            yield shares, "group", op.heads // op.kv_heads


def _kind_of(name, value):
    if name in _SIZES:
        return value % 16 == 0, value > 256
    return bool(value) if isinstance(value, float) and value != 1 else value
