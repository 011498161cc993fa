"""A vision transformer over packed frames, which ends by merging each square of patches into one embedding."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from polyport.batch import Batch, RowKind
from polyport.layers.chain import Chain
from polyport.ops import Add, Linear, Step
from polyport.platform import Platform
from polyport.recording import Recording
from polyport.vision.attention import packed_batch
from polyport.vision.blocks import TowerBlocks
from polyport.vision.pictures import Picture
from polyport.vision.tower import Tower

_PASS_ROWS = 8192
_PASS_FRAMES = 31
_REPLAY_ROWS = (256, 512, *range(1024, _PASS_ROWS + 1, 1024))


class Patching(NamedTuple):
    size: int
    """The side of a patch, in pixels."""
    merge: int
    """The side of a square that becomes one embedding, in patches."""
    most_patches: int
    """In one frame."""
    repeats: int = 1
    """A tower that was made for video sees a still this many times."""


class _Piece(NamedTuple):
    """Some frames of one picture."""

    picture: Picture
    frames: np.ndarray
    grid: tuple[int, int]
    """A frame's rows and columns of patches."""
    output: Tensor

    @property
    def lengths(self) -> list[int]:
        return [self.grid[0] * self.grid[1]] * len(self.frames)


class _Replay(NamedTuple):
    recording: Recording
    batch: Batch


class PatchTower(Tower):
    """Frames go through in passes of bounded size. A frame's rows are ordered square by square."""

    def __init__(
        self,
        blocks: TowerBlocks,
        patching: Patching,
        *,
        project: Step,
        table: Step,
        layers: Sequence[Sequence[Step]],
        norm: Step,
        merge: Sequence[Step],
    ) -> None:
        """`table` is the embedding of positions, and `merge` takes a square's normalised rows side by side."""
        super().__init__()
        self.patching, self._dtype = patching, blocks.dtype
        self.embed, self.table = Chain(project, Step(blocks.op(Add, width=blocks.width))), Chain(table)
        self.layers = nn.ModuleList([*(Chain(*steps) for steps in layers), Chain(norm)])
        self.merge = Chain(*merge)
        self.width, self._input_widths = merge[-1].op.out_features, (blocks.width, project.op.in_features)
        products = [step.op for step in (project, *layers[0]) if isinstance(step.op, Linear)]
        row_bytes = 3 * max(op.in_features + op.out_features for op in products) * blocks.dtype.itemsize
        self.working_memory = (max(patching.most_patches, _PASS_ROWS) + _PASS_ROWS) * row_bytes  # one pass is recorded

    def position_vectors(self, table: Tensor, grid: tuple[int, int]) -> Tensor:
        """[rows, columns, width]: what is added to each patch of a frame."""
        raise NotImplementedError

    def start(self, platform: Platform, replay: bool) -> None:
        self.platform, self._pass_rows = platform, min(platform.max_batched_tokens, _PASS_ROWS)
        batch = packed_batch(platform, [self.table.ops[0].vocabulary])  # type: ignore[attr-defined]
        self._table = self.table(batch, batch.positions)
        self._replays: dict[int, _Replay] = {}
        if replay and platform.replay_sizes and platform.records_at_start:
            self._record()

    def encode(self, pictures: Sequence[Picture]) -> list[Tensor]:
        outputs = [self._table.new_empty((len(picture.places), self.width)) for picture in pictures]
        for pieces in self._passes(pictures, outputs):
            with self.platform.between_kernels():
                batch, inputs, recording = self._lay_out(pieces)
            merged = recording.replay(batch) if recording else self(batch, *inputs)
            with self.platform.between_kernels():
                counts = [len(piece.output) for piece in pieces]
                for piece, own in zip(pieces, merged[: sum(counts)].split(counts), strict=True):
                    piece.output.copy_(own)
        return outputs

    def forward(self, batch: Batch, position_vectors: Tensor, patches: Tensor) -> Tensor:
        x = self.embed(batch, position_vectors, patches)
        for layer in self.layers:
            x = layer(batch, x)
        return self.merge(batch, x.view(-1, self.patching.merge**2 * x.shape[1]))

    def _passes(self, pictures: Sequence[Picture], outputs: list[Tensor]) -> Iterator[list[_Piece]]:
        """A frame that is larger than a pass has one to itself."""
        pieces, rows, frames = list[_Piece](), 0, 0
        for picture, output in zip(pictures, outputs, strict=True):
            count, height, width, _ = picture.pixels.shape
            grid = height // self.patching.size, width // self.patching.size
            first, length, own = 0, grid[0] * grid[1], output.view(count, -1, self.width)
            while first < count:
                taken = min(count - first, (self._pass_rows - rows) // length, _PASS_FRAMES - frames)
                if taken < 1 and pieces:
                    yield pieces
                    pieces, rows, frames = [], 0, 0
                    continue
                span = slice(first, first + (taken := max(taken, 1)))
                pieces.append(_Piece(picture, picture.pixels[span], grid, own[span].flatten(0, 1)))
                first, rows, frames = span.stop, rows + taken * length, frames + taken
        if pieces:
            yield pieces

    def _lay_out(self, pieces: list[_Piece]) -> tuple[Batch, list[Tensor], Recording | None]:
        lengths = [length for piece in pieces for length in piece.lengths]
        real = sum(lengths)
        rows = min((size for size in self._replays if size >= real), default=real)
        replay = self._replays.get(rows)
        inputs = [each[:rows] for each in self._inputs] if replay else self._empty_inputs(rows)
        positions, start = np.zeros((3, rows), np.int64), 0
        for piece in pieces:
            own = slice(start, start := start + sum(piece.lengths))
            self._fill(piece, *(each[own] for each in inputs))
            places = self._by_squares(torch.from_numpy(np.indices(piece.grid)).permute(1, 2, 0))
            positions[1:, own] = np.tile(places.reshape(-1, 2).numpy().T, len(piece.frames))
        if replay is None:
            return packed_batch(self.platform, lengths, positions), inputs, None
        # Padding is a frame like any other: kernels may read a neighbour's values, which must then be finite.
        inputs[0][real:].zero_()
        fresh, fixed = self._padded_batch(lengths, positions), replay.batch
        for name in ("query_starts", "context_lens", "positions"):
            getattr(fixed, name).copy_(getattr(fresh, name))
        batch = replace(fixed, host_query_starts=fresh.host_query_starts, host_context_lens=fresh.host_context_lens)
        return batch, inputs, replay.recording

    def _fill(self, piece: _Piece, position_vectors: Tensor, patches: Tensor) -> None:
        """Pixels travel as bytes, and are normalised on the device."""
        (size, merge, _, repeats), (rows, columns) = self.patching, piece.grid
        vectors = self._by_squares(self.position_vectors(self._table, piece.grid))
        position_vectors.view(-1, *vectors.shape).copy_(vectors)
        scale, shift = self.platform.upload(piece.picture.levels)
        pixels = self.platform.upload(piece.frames)[:, : rows * size, : columns * size]
        squares = torch.addcmul(shift, pixels, scale).view(-1, merge, size, columns // merge, merge, size, 3)
        target = patches.view(-1, columns // merge, merge, merge, 3, repeats, size, size)
        target.copy_(squares.permute(0, 3, 1, 4, 6, 2, 5).unsqueeze(5))

    def _by_squares(self, grid: Tensor) -> Tensor:
        merge = self.patching.merge
        return grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2)

    def _empty_inputs(self, rows: int) -> list[Tensor]:
        return [self._table.new_empty((rows, width)) for width in self._input_widths]

    def _padded_batch(self, lengths: list[int], positions: np.ndarray) -> Batch:
        padding = [positions.shape[1] - sum(lengths)] + [0] * (_PASS_FRAMES - len(lengths))
        return packed_batch(self.platform, lengths + padding, positions)

    def _record(self) -> None:
        """Only sizes whose every kernel can be recorded. Largest first, so that the others fit in its memory."""
        recorder, square = self.platform.recorder(), self.patching.merge**2
        chains = [each for each in self.modules() if isinstance(each, Chain)]
        sizes = [-(-size // square) * square for size in _REPLAY_ROWS if size <= self._pass_rows]
        self._inputs = [each.zero_() for each in self._empty_inputs(max(sizes, default=0))]
        for rows in reversed(sizes):
            kernels = [kernel for chain in chains for kernel, *_ in chain.kernels(RowKind.FRESH, rows)]
            if all(kernel.is_recorded_by(recorder.mechanism) for kernel in kernels):
                batch = self._padded_batch([], np.zeros((3, rows), np.int64))

                def run(batch: Batch) -> Tensor:
                    return self(batch, *(each[: batch.rows] for each in self._inputs))

                run(batch)  # kernels compile on their first run, which a recording cannot hold
                self._replays[rows] = _Replay(Recording(recorder, run, batch), batch)
