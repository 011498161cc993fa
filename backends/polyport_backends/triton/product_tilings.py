"""How each kind of product is cut up. The rules come from sweeps on an H100, scaled by the chip's size."""

from dataclasses import dataclass, replace

import torch

from polyport.ops import Linear
from polyport.platform import Platform
from polyport_backends.triton.eight_bits import scale_block
from polyport_backends.triton.launch import ceil_div, power_of_two


@dataclass(frozen=True)
class Tiling:
    tile_rows: int
    """Of the weight."""
    tile_depth: int
    prefetch_lines: int = 0
    """128-byte lines of each weight row to ask for ahead of the inputs."""
    warps: int = 4
    stages: int = 1
    slices: int = 1
    """Warps that each take their own share of a tile's depth, where it has too few rows to share out."""
    holds_back: bool = False
    """The next kernel starts only once the inputs are ready, and so may read them at once."""
    height: int = 0
    """Rows of inputs, where a tile does not have them all."""
    overlaps: bool = False
    """The next tile's loads run during a tile's stores."""
    is_copied: bool = False
    """The copy engine fetches the first tile, which then takes fewer registers."""


def vector_tiling(linear: Linear, platform: Platform) -> Tiling:
    depth = linear.in_features
    tile_depth = min(max(depth & -depth, 512), power_of_two(depth), 4096 if linear.quantization else 2048)
    stays_in_cache = tile_depth < depth and depth * linear.out_features <= 2**23
    if depth <= 4096 and linear.out_features <= min(8 * platform.parallelism, depth) and not linear.quantization:
        return Tiling(4, power_of_two(depth))  # few programs, so all of the weight can come before the inputs
    # Many small programs would keep the next kernel from starting early.
    is_crowded = depth <= min(tile_depth, 2048) and linear.out_features >= 20 * platform.parallelism
    return Tiling(8 if is_crowded or tile_depth < 1024 else 4, tile_depth, 32 if stays_in_cache else 0)


def few_rows_tiling(linear: Linear, platform: Platform) -> Tiling:
    """Where the chip's registers can hold the whole weight, one tile has all of its depth."""
    depth, tiles = power_of_two(linear.in_features, 128), linear.out_features / (16 * platform.parallelism)
    if linear.dtype == torch.float32:
        return Tiling(8, 128)
    if tiles < 0.9:
        return Tiling(8, min(depth, 4096), warps=min(depth // 32, 8))
    is_copied = "tile_copies" in platform.features and linear.in_features % 8 == 0
    return Tiling(16, depth) if depth <= 1024 else Tiling(16, 2048, warps=8, is_copied=is_copied)


def skinny_tiling(linear: Linear, rows: int, platform: Platform) -> Tiling:
    """`rows` is a power of two."""
    is_wide = linear.out_features >= 120 * platform.parallelism
    is_deep = linear.in_features >= 2 * linear.out_features
    if linear.quantization and rows <= 16:
        tiling = Tiling(32, 512, 8, 4, 3, slices=4) if is_wide else Tiling(16, 512, 16, 4, 5, slices=4)
    elif rows <= 16:
        narrows = linear.in_features >= linear.out_features
        tiling = Tiling(16, 1024, 16, 4, 3, slices=4) if narrows else Tiling(32, 512, 16, 4, 3, slices=4)
    elif is_wide:
        tiling = Tiling(64, 128, 0, 4, 4) if rows <= 32 else Tiling(128, 64, 4, 8, 5)
    elif rows <= 32:
        tiling = Tiling(16, 512, 16, 4, 3, slices=4) if is_deep else Tiling(64, 256, 8, 4, 3)
    elif is_deep and linear.out_features < 24 * platform.parallelism:
        tiling = Tiling(16, 256, 16, 4, 4, slices=4)
    else:
        tiling = Tiling(64, 128, 0, 4, 4)
    least = 16 * tiling.slices
    depth = min(tiling.tile_depth, power_of_two(linear.in_features, least))
    depth = min(depth, (scale_block(linear) or depth) * tiling.slices)
    bytes_per_column = (tiling.tile_rows + rows) * linear.dtype.itemsize * tiling.stages
    while depth > least and depth * bytes_per_column > platform.local_memory * 0.75:
        depth //= 2
    return replace(tiling, tile_depth=depth)


def square_tiling(linear: Linear, rows: int, itemsize: int, gated: bool, platform: Platform) -> Tiling:
    """The tiles that the processors get through soonest. `itemsize` is that of the inputs as they are multiplied."""
    if itemsize == 4:
        return Tiling(32, 32, stages=2, height=32)

    def time(shape: tuple[int, int]) -> float:
        tiles = ceil_div(rows, shape[0]) * ceil_div(linear.out_features, shape[1])
        return ceil_div(tiles, platform.parallelism) * max(sum(shape), shape[0] * shape[1] / 80)

    shapes = [(64, 32), (64, 64), (64, 128), (128, 128)]
    if rows > 128 and not scale_block(linear) and platform.local_memory > 200 * 1024:
        shapes.append((128, 256))
    height, tile_rows = min(shapes, key=time)
    span, overlaps = height + tile_rows, tile_rows == 256 and linear.output_dtype != torch.float32
    depth = min(2 ** (platform.local_memory // (4 * span * itemsize)).bit_length() // 2, 256)
    depth = max(min(depth, power_of_two(linear.in_features), scale_block(linear) or depth), 32)
    room = platform.local_memory - overlaps * height * tile_rows * (1 if gated else 2)
    stages = min(room // (span * depth * itemsize), 6)
    return Tiling(tile_rows, depth, 0, 8 if height > 64 else 4, stages, height=height, overlaps=overlaps)
