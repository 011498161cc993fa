"""Progress bars. They go to stderr, and only if it is a terminal."""

from tqdm import tqdm


def progress_bar(title: str, total: int | None, unit: str, enabled: bool = True) -> tqdm:
    return tqdm(
        desc=title, total=total, unit=unit, unit_scale=unit == "B", leave=False, disable=None if enabled else True
    )
