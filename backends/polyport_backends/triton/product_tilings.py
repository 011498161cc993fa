"""How a product of a few rows is cut up. The rules come from sweeps on an H100, scaled by the chip's size."""

from dataclasses import dataclass, replace

from polyport.ops import Linear
from polyport.platform import Platform
from polyport_backends.triton.launch import power_of_two


@dataclass(frozen=True)
class Tiling:
    tile_rows: int
    """Of the weight."""
    tile_depth: int
    prefetch_lines: int
    """128-byte lines of each weight row to ask for ahead of the inputs."""
    warps: int
    stages: int
    slices: int = 1
    """Warps that each take their own share of a tile's depth, where it has too few rows to share out."""


def vector_tiling(linear: Linear) -> Tiling:
    depth = linear.in_features
    tile_depth = min(max(depth & -depth, 512), power_of_two(depth), 2048)
    stays_in_cache = tile_depth < depth and depth * linear.out_features <= 2**23
    return Tiling(4 if tile_depth >= 1024 else 8, tile_depth, 32 if stays_in_cache else 0, warps=4, stages=1)


def is_wide(linear: Linear, platform: Platform) -> bool:
    return linear.out_features >= 120 * platform.parallelism


def skinny_tiling(linear: Linear, rows: int, platform: Platform) -> Tiling:
    """`rows` is a power of two, from 16 up."""
    if is_wide(linear, platform):
        tiling = Tiling(64, 128, 0, 4, 4) if rows <= 32 else Tiling(128, 64, 4, 8, 5)
    elif linear.in_features < 2 * linear.out_features or (
        rows > 32 and linear.out_features >= 24 * platform.parallelism
    ):
        tiling = Tiling(64, 256, 8, 4, 3) if rows <= 32 else Tiling(64, 128, 0, 4, 4)
    elif rows <= 32:
        tiling = Tiling(16, 256, 0, 4, 6, slices=4) if rows == 16 else Tiling(16, 512, 16, 4, 3, slices=4)
    else:
        tiling = Tiling(16, 256, 16, 4, 4, slices=4)
    least = 16 * tiling.slices
    depth = min(tiling.tile_depth, power_of_two(linear.in_features, least))
    bytes_per_column = (tiling.tile_rows + rows) * linear.dtype.itemsize * tiling.stages
    while depth > least and depth * bytes_per_column > platform.local_memory * 0.75:
        depth //= 2
    return replace(tiling, tile_depth=depth)
