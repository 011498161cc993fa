"""Drafts from a model's own prediction heads (MTP), which keep their keys and values in the model's pages."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polyport.batch import Batch, RowKind
from polyport.engine.answer import Answer
from polyport.engine.capacity import Capacity
from polyport.engine.drafts import Drafter
from polyport.engine.inputs import InputBuilder, StepInputs
from polyport.engine.logprobs import to_host
from polyport.engine.replays import Replays
from polyport.engine.shapes import StepShape
from polyport.layers.chain import Chain
from polyport.layers.model import DraftHeads
from polyport.platform import Platform


class Frontier(NamedTuple):
    """An answer's last accepted row in a step."""

    answer: Answer
    row: int
    context: int


class HeadDrafter(Drafter):
    """It samples with the answer's own settings and keys: close logits then give the model's own draw."""

    def __init__(
        self,
        heads: DraftHeads,
        sample: Chain,
        inputs: InputBuilder,
        platform: Platform,
        capacity: Capacity,
        replay: bool,
    ) -> None:
        self._heads, self._sample, self._inputs = heads, sample, inputs
        self._platform, self._capacity = platform, capacity
        self._last_token = sample.steps[0].op.vocabulary - 1
        self._hidden = torch.zeros((capacity.rows, heads.width), dtype=heads.dtype, device=platform.device)
        # The first turn follows the model's own step. Later ones decode, and repeat once each head has had its turn.
        self.replays = [
            Replays(
                partial(self._recorded, turn), heads, inputs, platform, capacity,
                kinds=(RowKind.DECODE if turn else RowKind.ANY) if replay else RowKind(0),
            )
            for turn in range(min(heads.count + 1, capacity.drafts))
        ]  # fmt: skip
        self._drafts: dict[Answer, list[tuple[Tensor, int]]] = {}

    def propose(self, answer: Answer) -> list[int]:
        return [int(tokens[row]) for tokens, row in self._drafts.pop(answer, ())]

    def prepare(self, shape: StepShape | None) -> None:
        """Before the model's step is built, since recording uses the same buffers."""
        if shape and shape.basic in self.replays[0].shapes:
            self.replays[0].get(shape.basic)

    def follow(
        self, batch: Batch, shape: StepShape | None, hidden: Tensor, next_tokens: np.ndarray, frontiers: list[Frontier]
    ) -> None:
        """Take in every row of the model's step, each with the token after it. Then draft from each frontier."""
        batch.token_ids.copy_(self._platform.upload(next_tokens.clip(max=self._last_token)))  # adapters add more
        hidden = self._take_turn(0, batch, shape and shape.basic, hidden)
        self._drafts, tokens = {}, batch.token_ids
        for turn in range(self._capacity.drafts):
            going = [index for index, each in enumerate(frontiers) if self._has_room(each, turn)]
            if not going:
                return
            rows = self._platform.upload(np.array([frontiers[index].row for index in going]))
            hidden, tokens = hidden.index_select(0, rows), tokens.index_select(0, rows)
            frontiers = [frontiers[index]._replace(row=row) for row, index in enumerate(going)]
            shape = self._replays(turn).fitting(StepShape(RowKind.DECODE, len(going), len(going))) if turn else None
            if shape:
                self._replays(turn).get(shape)
            seats, contexts = zip(*((each.answer.seat, each.context + turn) for each in frontiers), strict=True)
            inputs = self._inputs.build_draft(seats, contexts, shape)
            if turn:
                inputs.batch.token_ids[: len(going)] = tokens
                hidden = self._take_turn(turn, inputs.batch, shape, hidden)[: len(going)]
            tokens = self._choose(inputs, hidden)
            on_host = to_host(tokens)
            for answer, row, _ in frontiers:
                self._drafts.setdefault(answer, []).append((on_host, row))

    def _has_room(self, frontier: Frontier, turn: int) -> bool:
        context, answer = frontier.context + turn, frontier.answer
        return context + 2 < answer.limit and context <= len(answer.pages) * self._capacity.page_size

    def _replays(self, turn: int) -> Replays[Tensor]:
        return self.replays[turn and 1 + (turn - 1) % self._heads.count]

    def _take_turn(self, turn: int, batch: Batch, shape: StepShape | None, hidden: Tensor) -> Tensor:
        self._hidden[: len(hidden)] = hidden
        replays = self._replays(turn)
        return replays.get(shape).replay(batch) if shape and shape in replays.shapes else self._run(turn, batch)

    def _recorded(self, turn: int, _inputs: StepInputs, batch: Batch) -> Tensor:
        return self._run(turn, batch)

    def _run(self, turn: int, batch: Batch) -> Tensor:
        return self._heads(batch, self._hidden[: batch.rows], turn)

    def _choose(self, inputs: StepInputs, hidden: Tensor) -> Tensor:
        count, logits = len(hidden), self._heads.head(inputs.batch, hidden)
        return self._sample(inputs.batch, logits, inputs.settings[:count], inputs.keys[:count])
