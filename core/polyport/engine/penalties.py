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
    return bool(_counts(params) or params.repetition_penalty != 1)


def _counts(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty)


class Draw(NamedTuple):
    """A row that samples."""

    row: int
    answer: Answer
    length: int
    """The tokens before the one that it draws."""


class Penalised(NamedTuple):
    """The rows with penalties."""

    places: np.ndarray
    """For each: its row and first logit. In the history: its first token, its answer's first, its last, its next."""
    strengths: np.ndarray
    """Repetition, presence and negated frequency."""
    seen: int
    """The most tokens that a repetition penalty looks at."""
    counted: int
    """The same for the other two."""

    def padded(self, rows: int) -> list[np.ndarray]:
        """A row may repeat where logits are set, but not where they are added to."""
        real = len(self.places)
        own = np.minimum(np.arange(rows), real - 1)
        places, strengths = self.places[own], self.strengths[own]
        strengths[real:, 2] = 0
        return [places.T.copy(), strengths.T.copy()]


class Penalties:
    """Each penalised sequence's tokens are kept on the device, because the host has not yet seen the latest.

    The methods that take tensors read all lengths from them, so they can be recorded. On zeros, they harm no seat.
    """

    def __init__(self, platform: Platform, seats: int, max_len: int) -> None:
        self._platform, self._seats, self._max_len = platform, seats, max_len
        self._biases: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        """For each seat: tokens, and what is added to them. The ban on stopping comes last."""

    @cached_property
    def _history(self) -> Tensor:
        """A place that belongs to no seat, and then each seat's tokens."""
        history = torch.empty(1 + self._seats * self._max_len, dtype=torch.int32, device=self._platform.device)
        history[:1] = 0
        return history

    def admit(self, answer: Answer) -> None:
        params = answer.params
        if _penalises(params):
            self._note(answer, 0, answer.tokens)
        if params.logit_bias or params.min_tokens:
            biases, banned = params.logit_bias or {}, answer.stop_ids if params.min_tokens else ()
            values = np.array([*biases.values(), *[-np.inf] * len(banned)], np.float32)
            self._biases[answer.seat] = np.array([*biases, *banned], np.int64), values

    def note_drafts(self, answer: Answer) -> None:
        if answer.drafts and _penalises(answer.params):
            self._note(answer, answer.computed - len(answer.drafts), answer.drafts)

    def biases(self, draws: Sequence[Draw], width: int) -> tuple[np.ndarray, np.ndarray]:
        """Places among all the logits, and what is added there."""
        rows, tokens, values = [], [], []
        for row, answer, length in draws:
            params = answer.params
            may_stop = length - len(answer.request.prompt_token_ids) >= params.min_tokens
            if params.logit_bias or not may_stop:
                count, own = len(params.logit_bias or ()) if may_stop else None, self._biases[answer.seat]
                rows.append(row)
                tokens.append(own[0][:count])
                values.append(own[1][:count])
        if not rows:
            return np.zeros(0, np.int64), np.zeros(0, np.float32)
        ids = np.concatenate(tokens)
        known = (ids >= 0) & (ids < width)  # a model's end tokens are not checked
        return (np.repeat(rows, list(map(len, tokens))) * width + ids)[known], np.concatenate(values)[known]

    def penalised(self, draws: Sequence[Draw], width: int) -> Penalised:
        places, strengths, seen, counted = [], [], 0, 0
        for row, answer, length in draws:
            if _penalises(params := answer.params):
                first, prompt = self._start(answer), len(answer.request.prompt_token_ids)
                places.append((row, row * width, first, first + prompt, first + length - 1, first + length))
                presence = params.presence_penalty * (length > prompt)
                strengths.append((params.repetition_penalty, presence, -params.frequency_penalty))
                seen = max(seen, length * (params.repetition_penalty != 1))
                counted = max(counted, max(length - prompt, 1) * _counts(params))
        return Penalised(
            np.array(places, np.int64).reshape(-1, 6), np.array(strengths, np.float32).reshape(-1, 3), seen, counted
        )

    def apply(self, logits: Tensor, places: Tensor, strengths: Tensor, seen: int, counted: int) -> None:
        """In place. Shorter rows repeat their last token."""
        _, offsets, firsts, starts, lasts, _ = places[:, :, None]
        (repetition, presence, frequency), flat = strengths[:, :, None], logits.view(-1)
        if seen:
            where = offsets + self._history[(firsts + torch.arange(seen, device=flat.device)).minimum(lasts)]
            old = flat[where]
            flat[where] = torch.where(old > 0, old / repetition, old * repetition)
        if counted:
            at = starts + torch.arange(counted, device=flat.device)
            where = offsets + self._history[at.minimum(lasts)]
            flat[where] -= presence
            flat.index_add_(0, where.flatten(), (frequency * (at <= lasts)).flatten())

    def remember(self, tokens: Tensor, places: Tensor) -> None:
        self._history[places[-1]] = tokens[places[0]].int()

    def _start(self, answer: Answer) -> int:
        return 1 + answer.seat * self._max_len

    def _note(self, answer: Answer, at: int, tokens: list[int]) -> None:
        at += self._start(answer)
        self._history[at : at + len(tokens)] = self._platform.upload(np.array(tokens, np.int32))
