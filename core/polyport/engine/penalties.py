"""What a request may do to its logits before sampling: penalties, biases and the ban on stopping early."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from polyport.engine.answer import Answer
from polyport.platform import Platform
from polyport.sampling_params import SamplingParams

_IN_PROMPT, _IN_ANSWER = 1, 2


def adjusts_logits(params: SamplingParams) -> bool:
    return bool(_penalises(params) or params.logit_bias or params.min_tokens)


def _penalises(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


class Penalties:
    """Token counts live on the device, because the host has not yet seen each answer's latest token."""

    def __init__(self, platform: Platform, seats: int, vocabulary: int) -> None:
        self._platform, self._shape = platform, (seats, vocabulary)

    @cached_property
    def _seen(self) -> Tensor:
        """For each seat and token: 1 if the prompt has it, plus 2 for each time that the answer does."""
        return torch.empty(self._shape, dtype=torch.int32, device=self._platform.device)

    def admit(self, answer: Answer) -> None:
        if _penalises(answer.params):
            seen = _IN_ANSWER * np.bincount(np.array(answer.output.token_ids, np.int64), minlength=self._shape[1])
            seen[answer.request.prompt_token_ids] |= _IN_PROMPT
            self._seen[answer.seat] = self._platform.upload(seen.astype(np.int32))

    def apply(self, logits: Tensor, answers: Sequence[Answer]) -> None:
        """In place: biases, then penalties."""
        biases = [(row, *bias) for row, answer in enumerate(answers) for bias in self._biases(answer)]
        if biases:
            where = self._platform.upload(np.array([bias[:2] for bias in biases], np.int64))
            logits[tuple(where.T)] += self._platform.upload(np.array([bias[2] for bias in biases], np.float32))
        if found := self._penalised(answers):
            rows, seats, params = found
            strengths = [(each.repetition_penalty, each.frequency_penalty, each.presence_penalty) for each in params]
            repetition, frequency, presence = self._platform.upload(np.array(strengths, np.float32)).T[:, :, None]
            seen, own = self._seen[seats], logits[rows]
            own = torch.where(seen > 0, torch.where(own > 0, own / repetition, own * repetition), own)
            counts = seen // _IN_ANSWER
            logits[rows] = own - frequency * counts - presence * (counts > 0)

    def count(self, tokens: Tensor, answers: Sequence[Answer]) -> None:
        if found := self._penalised(answers):
            rows, seats, _ = found
            self._seen[seats, tokens[rows]] += _IN_ANSWER

    def _penalised(self, answers: Sequence[Answer]) -> tuple[Tensor, Tensor, list[SamplingParams]] | None:
        rows = [row for row, answer in enumerate(answers) if _penalises(answer.params)]
        if not rows:
            return None
        device_rows, seats = self._platform.upload(np.array([rows, [answers[row].seat for row in rows]]))
        return device_rows, seats, [answers[row].params for row in rows]

    def _biases(self, answer: Answer) -> list[tuple[int, float]]:
        biases = dict(answer.params.logit_bias or {})
        if answer.computed - len(answer.request.prompt_token_ids) < answer.params.min_tokens:
            biases |= {token: -np.inf for token in answer.stop_ids if 0 <= token < self._shape[1]}
        return list(biases.items())
