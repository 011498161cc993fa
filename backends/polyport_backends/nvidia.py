"""What the adapters of NVIDIA's libraries share."""

from collections.abc import Iterator

from polyport.platform import Platform


def capability(platform: Platform) -> tuple[int, int]:
    """Any platform with the feature `nvidia` has one."""
    return platform.capability  # type: ignore[attr-defined]


def unless_chip_in(platform: Platform, majors: range) -> Iterator[str]:
    major, minor = capability(platform)
    if major not in majors:
        yield f"runs on sm{majors[0]}x to sm{majors[-1]}x, not on sm{major}{minor}"
