"""Progress bars. They go to stderr, and only if it is a terminal."""

from functools import cache, partial

from tqdm import tqdm

_hidden_bar = cache(partial(tqdm, disable=True))
"""Even making a hidden one would show in a short request's time."""


def progress_bar(title: str, total: int | None, unit: str, enabled: bool = True) -> tqdm:
    if not enabled:
        return _hidden_bar()
    return tqdm(desc=title, total=total, unit=unit, unit_scale=unit == "B", leave=False, disable=None)
