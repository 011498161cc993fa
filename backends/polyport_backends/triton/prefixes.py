"""Attention to prefixes that decoding sequences share: a tile of their queries reads those keys once.

It is bound by arithmetic, and runs beside the kernel for the sequences' own keys, which is bound by memory.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from polyport.batch import SHARING_STEP, Batch
from polyport.ops import Step, Tensors
from polyport.platform import Platform
from polyport.registry.kernel import Ops
from polyport_backends.triton.heads import Heads, Strides, cache_arguments, for_keys, load_heads, of_values
from polyport_backends.triton.launch import TritonKernel, await_inputs, let_next_start, power_of_two
from polyport_backends.triton.pieces import Cutting, cut, first_part_of, read_piece, store_part
from polyport_backends.triton.prefill import flash_tiling, sweep
from polyport_backends.triton.ragged import find_tile, tile_count
from polyport_backends.triton.softmax import Scoring, empty_state


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=["MEMBERS", "STARTS", "LENGTHS"])
def _list_teams(
    MEMBERS: tl.tensor, STARTS: tl.tensor, LENGTHS: tl.tensor, TEAMS: tl.tensor, PLACES: tl.tensor,
    sequences: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A team is as many members of a group as fit a tile. Three lists: its length, first member and size.

    Each sequence gets its length, its team, its place there and the team's size.
    """
    team, teams, places = tl.program_id(0), tl.num_programs(0), tl.arange(0, LANES)
    group, start, members, first = find_tile(STARTS, sequences // 2, team, SIZE)
    size = tl.minimum(members - first, SIZE)
    length = tl.where(size > 0, tl.load(LENGTHS + group), 0)
    tl.store(TEAMS + team, length)
    tl.store(TEAMS + teams + team, start + first)
    tl.store(TEAMS + 2 * teams + team, size)
    PLACES += tl.load(MEMBERS + start + first + places, places < size, 0)
    tl.store(PLACES, length, places < size)
    tl.store(PLACES + sequences, team, places < size)
    tl.store(PLACES + 2 * sequences, places, places < size)
    tl.store(PLACES + 3 * sequences, size, places < size)


@triton.jit(
    do_not_specialize=["table_width", "teams", "first_part"],
    do_not_specialize_on_alignment=["PAGES", "CONTEXTS", "MEMBERS"],
)
def _attend_prefixes(
    Q: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor, SLOPES: tl.tensor,
    PARTS: tl.tensor, LOG_TOTALS: tl.tensor, PAGES: tl.tensor, table_width: tl.tensor, CONTEXTS: tl.tensor,
    MEMBERS: tl.tensor, TEAMS: tl.tensor, teams: tl.tensor, PIECES: tl.tensor, first_part: tl.tensor,
    STRIDES: tl.constexpr, H: tl.constexpr, S: tl.constexpr, T: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(EARLY)
    let_next_start(EARLY)  # only now, so that the next kernel need not wait
    piece, kv_head, pairs = tl.program_id(0) // H.kv_heads, tl.program_id(0) % H.kv_heads, tl.arange(0, T.queries)
    places, heads, within = pairs // H.group, kv_head * H.group + pairs % H.group, kv_head * H.head_stride
    stride = tl.num_programs(0) // H.kv_heads
    team, start, stop, _context, count = read_piece(PIECES, piece)
    while count > 0:
        members, real = MEMBERS + tl.load(TEAMS + teams + team), places < tl.load(TEAMS + 2 * teams + team)
        rows = tl.load(members + places, real, 0).to(tl.int64)
        q = for_keys(load_heads(Q + rows * STRIDES.q_row + heads * STRIDES.q_head, real, H), SCALES)
        peak, total, sums = sweep(
            empty_state(T.queries, H), q, tl.load(CONTEXTS + rows) - 1, heads, KEYS + within, VALUES + within,
            PAGES + tl.load(members).to(tl.int64) * table_width, SLOPES, start, stop, stop, STRIDES, H, S, T, False,
        )  # fmt: skip
        at = (first_part + first_part_of(PIECES, piece) + places) * H.heads + heads
        store_part(PARTS, LOG_TOTALS, at, real, (peak, total, of_values(sums, total, SCALES)), H)
        piece = tl.minimum(piece + stride, teams + stride - 1)
        team, start, stop, _context, count = read_piece(PIECES, piece)


class PrefixPlan(NamedTuple):
    skips: Tensor
    """Each sequence's shared keys."""
    parts: int
    """How many must follow those of the sequences' own pieces."""
    attending: tuple[Any, ...]
    merging: tuple[Any, ...]


class SharedPrefixAttention(TritonKernel):
    """A part of the decode kernel."""

    def __init__(self, ops: Ops, platform: Platform) -> None:
        super().__init__(ops, platform)
        [op] = ops
        self.heads, self.scoring, self.slopes = Heads.of(op), Scoring.of(op), op.slopes(platform.device)
        tiling = flash_tiling(op, platform)
        self.tiling = replace(tiling, queries=max(tiling.queries, power_of_two(self.heads.group)))
        self.spare = max(platform.parallelism // self.heads.kv_heads, 1)

    def plan_after(self, batch: Batch, first_part: int) -> PrefixPlan:
        assert batch.shared
        assert SHARING_STEP % self.tiling.keys == 0
        size, sequences, contexts = self.tiling.queries // self.heads.group, batch.sequences, batch.context_lens
        count, table = tile_count(sequences, sequences // 2, size), batch.page_table
        teams, places = contexts.new_empty((3, count)), contexts.new_zeros((4, sequences))
        _list_teams[(count,)](*batch.shared, teams, places, sequences, size, power_of_two(size))
        pieces, spans = cut(teams[0], self.spare, Cutting(self.tiling.keys, self.scoring.left), sizes=teams[2])
        attending = table, table.stride(0), contexts, batch.shared.members, teams, count, pieces, first_part
        # Each sequence is in one team's first piece, and there are fewer than `spare` other pieces.
        parts = sequences + self.spare * min(size, sequences)
        return PrefixPlan(places[0], parts, attending, (spans, places, first_part))

    def attend(self, plan: PrefixPlan, step: Step, results: Tensors, *tensors: Tensor) -> None:
        _attend_prefixes[(self.spare * self.heads.kv_heads,)](
            tensors[0], *cache_arguments(step.cache, self.platform), self.slopes, *results, *plan.attending,
            Strides.of(*tensors), self.heads, self.scoring, self.tiling,
            **self.tiling.options, **self.launch,
        )  # fmt: skip
