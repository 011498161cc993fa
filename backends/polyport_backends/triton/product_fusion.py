"""What our products share: the norm before them, and the bias, activation and residual after them."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, asdict, dataclass

import triton
import triton.language as tl
from torch import Tensor

from polyport.ops import Add, GatedActivation, Linear, Norm, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Claim, Ops, Steps
from polyport_backends.triton.eight_bits import block_objections, matrix_of, scale_block
from polyport_backends.triton.launch import TritonKernel, ceil_div, may_overwrite, prefetch
from polyport_backends.triton.product_tilings import Tiling
from polyport_backends.triton.rowwise import activate

_DEFAULT = tl.constexpr("")
LINEAR = Claim(Linear, "bias", "scale", "float32_output", "quantization")
NORM = Claim(Norm, "offset", optional=True)
EPILOGUE = (Claim(GatedActivation, "activation", optional=True), Claim(Add, optional=True))


@dataclass(frozen=True)
class Product(Tiling):
    """What one compiled kernel computes."""

    _: KW_ONLY
    depth: int
    width: int
    """Of the output: half of the weight's rows, if it is gated. Gate and up rows then alternate within a tile."""
    scale: float
    activation: str | None
    block: int | None
    """The columns that share a scale, if a row has several."""

    @property
    def programs(self) -> int:
        return ceil_div(self.width * (2 if self.activation else 1), self.tile_rows)


@triton.jit
def weight_rows(P: tl.constexpr, index: tl.tensor = None) -> tl.tensor:
    """Past the end, the last row repeats, so that loads need no mask."""
    index = tl.program_id(0) * P.tile_rows + (tl.arange(0, P.tile_rows) if index is None else index)
    if P.activation is not None:
        rows = tl.minimum(index // 2, P.width - 1) + index % 2 * P.width
    else:
        rows = tl.minimum(index, P.width - 1)
    return rows


@triton.jit
def prefetch_rows(starts: tl.tensor, first: tl.constexpr, P: tl.constexpr, EARLY: tl.constexpr) -> None:
    if P.prefetch_lines:
        line = 1024 // starts.dtype.element_ty.primitive_bitwidth
        prefetch(starts + tl.minimum(first + tl.arange(0, P.prefetch_lines) * line, P.depth - 1)[None, :], EARLY)


@triton.jit
def load_columns(pointers: tl.tensor, columns: tl.tensor, P: tl.constexpr, EVICT: tl.constexpr = _DEFAULT) -> tl.tensor:
    if P.depth % P.tile_depth:
        values = tl.load(pointers + columns, columns < P.depth, 0.0, eviction_policy=EVICT)
    else:
        values = tl.load(pointers + columns, eviction_policy=EVICT)
    return values


@triton.jit
def load_constants(SCALES: tl.tensor, BIAS: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """What multiplies each weight row's sum, and what is then added."""
    gain, shift = tl.full((1, P.tile_rows), P.scale, tl.float32), tl.full((1, P.tile_rows), 0, tl.float32)
    if SCALES is not None and P.block is None:
        gain *= tl.load(SCALES + weight_rows(P))[None, :]
    if BIAS is not None:
        shift = tl.load(BIAS + weight_rows(P)).to(tl.float32)[None, :] * P.scale
    return gain, shift


@triton.jit
def output_places(count: tl.tensor, ROWS: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """Of this program's outputs, and which of them exist."""
    width: tl.constexpr = P.tile_rows if P.activation is None else P.tile_rows // 2
    rows, columns = tl.arange(0, ROWS)[:, None], (tl.program_id(0) * width + tl.arange(0, width))[None, :]
    return rows * P.width + columns, (rows < count) & (columns < P.width)


@triton.jit
def finish(y: tl.tensor, residual: tl.tensor, Y: tl.tensor, places: tl.tuple, P: tl.constexpr) -> None:
    """`y` is [input rows, tile_rows]."""
    if P.activation is not None:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], P.tile_rows // 2, 2)))
        y = activate(gate, P) * up
    tl.store(Y + places[0], y if residual is None else y + residual.to(tl.float32), places[1])


class FusedProduct(TritonKernel):
    """It claims one linear layer, and its last two claims are `EPILOGUE`."""

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        self._at = self.claims.index(LINEAR)
        self.linear: Linear = ops[self._at]

    @classmethod
    def objections(cls, ops: Ops, platform: Platform) -> Iterator[str]:
        linear = ops[cls.claims.index(LINEAR)]
        yield from block_objections(linear)
        if linear.float32_output and any(ops[-2:]):
            yield "fuses nothing after a float32 output"

    def fused(self, tiling: Tiling) -> Product:
        linear, gate = self.linear, self.ops[-2]
        width, activation = (gate.width, gate.activation) if gate else (linear.out_features, None)
        return Product(
            **asdict(tiling), depth=linear.in_features, width=width, scale=linear.scale, activation=activation,
            block=scale_block(linear),
        )  # fmt: skip

    def operands(
        self, steps: Steps, tensors: Tensors, width: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor]:
        """The weight, its scales, the bias, the residual and the output."""
        linear, x = steps[self._at], tensors[-1]
        residual = tensors[0] if self.ops[-1] else None
        y = residual if may_overwrite(residual, x) else x.new_empty((x.shape[0], width), dtype=linear.op.output_dtype)
        return *matrix_of(linear, self.platform), linear.tensor("bias"), residual, y
