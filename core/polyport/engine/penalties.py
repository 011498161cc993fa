"""What a request may do to its logits before sampling: penalties, biases and the ban on stopping early."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polyport.engine.answer import Answer
from polyport.platform import Platform
from polyport.sampling_params import SamplingParams


def adjusts_logits(params: SamplingParams) -> bool:
    return bool(_penalises(params) or params.logit_bias or params.min_tokens)


def _penalises(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


class Draw(NamedTuple):
    """A row that samples."""

    answer: Answer
    seat: int
    length: int
    """The tokens before the one that it draws."""


class Penalties:
    """Each penalised sequence's tokens are kept on the device, because the host has not yet seen the latest."""

    def __init__(self, platform: Platform, seats: int, max_len: int) -> None:
        self._platform, self._shape = platform, (seats, max_len)

    @cached_property
    def _history(self) -> Tensor:
        return torch.empty(self._shape, dtype=torch.int32, device=self._platform.device)

    def admit(self, answer: Answer) -> None:
        if _penalises(answer.params):
            self._history[answer.seat, : len(answer.tokens)] = self._platform.upload(np.array(answer.tokens, np.int32))

    def note_drafts(self, answer: Answer) -> None:
        if answer.drafts and _penalises(answer.params):
            drafts = self._platform.upload(np.array(answer.drafts, np.int32))
            self._history[answer.seat, answer.computed - len(drafts) : answer.computed] = drafts

    def apply(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        """In place: biases, then penalties."""
        biases = [(row, *bias) for row, draw in enumerate(draws) for bias in _biases(draw, logits.shape[1])]
        if biases:
            where = self._platform.upload(np.array([bias[:2] for bias in biases], np.int64))
            logits[tuple(where.T)] += self._platform.upload(np.array([bias[2] for bias in biases], np.float32))
        if own := _penalised(draws):
            self._penalise(logits, own)

    def remember(self, tokens: Tensor, draws: Sequence[Draw]) -> None:
        if own := _penalised(draws):
            rows, seats, _, lengths = self._places(own)
            self._history[seats, lengths] = tokens[rows].int()

    def _penalise(self, logits: Tensor, draws: dict[int, Draw]) -> None:
        """Shorter rows repeat their last token, which is harmless where a logit is set rather than added to."""
        rows, seats, starts, lengths = self._places(draws)[:, :, None]
        params = [each.answer.params for each in draws.values()]
        strengths = [(each.repetition_penalty, each.presence_penalty, each.frequency_penalty) for each in params]
        repetition, presence, frequency = self._platform.upload(np.array(strengths, np.float32)).T[:, :, None]
        at = torch.arange(max(each.length for each in draws.values()), device=logits.device)
        if any(each.repetition_penalty != 1 for each in params):
            where = rows, self._history[seats, at.minimum(lengths - 1)]
            seen = logits[where]
            logits[where] = torch.where(seen > 0, seen / repetition, seen * repetition)
        if any(each.presence_penalty or each.frequency_penalty for each in params):
            where = rows, self._history[seats, at.maximum(starts).minimum(lengths - 1)]
            logits[where] -= presence * (starts < lengths)
            logits.index_put_(where, -frequency * ((starts <= at) & (at < lengths)), accumulate=True)

    def _places(self, draws: dict[int, Draw]) -> Tensor:
        """For each: its row, its seat, where its answer starts, and its length."""
        places = [
            (row, seat, len(each.request.prompt_token_ids), length) for row, (each, seat, length) in draws.items()
        ]
        return self._platform.upload(np.array(places)).T


def _penalised(draws: Sequence[Draw]) -> dict[int, Draw]:
    return {row: draw for row, draw in enumerate(draws) if _penalises(draw.answer.params)}


def _biases(draw: Draw, vocabulary: int) -> list[tuple[int, float]]:
    answer = draw.answer
    biases = dict(answer.params.logit_bias or {})
    if draw.length - len(answer.request.prompt_token_ids) < answer.params.min_tokens:
        biases |= {token: -np.inf for token in answer.stop_ids if 0 <= token < vocabulary}
    return list(biases.items())
