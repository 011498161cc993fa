"""Keeping answers within their grammars."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from polyport.batch import Batch
from polyport.engine.answer import Answer
from polyport.layers.chain import Chain
from polyport.platform import Fence, Platform


class Constraints:
    """A mask needs the token before it. The host waits for that token with the model's next step already queued."""

    def __init__(self, mask: Chain, platform: Platform) -> None:
        self._mask, self._platform, self._words = mask, platform, mask.steps[0].op.words
        self._unseen: tuple[dict[int, Answer], Tensor, Fence] | None = None
        """The latest draws of constrained rows, which their matchers have yet to take."""

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()

    def apply(self, batch: Batch, logits: Tensor, answers: Sequence[Answer]) -> Tensor:
        if not (own := _constrained(answers)):
            return logits
        self._catch_up()
        indices = np.full(len(logits), -1)
        indices[list(own)] = range(len(own))
        masks = self._platform.host_buffer(4 * len(own) * self._words).view(torch.int32).view(len(own), -1)
        matchers = [(answer.matcher, index) for index, answer in enumerate(own.values())]
        fill_next_token_bitmask_par(self._executor, matchers, masks.numpy())
        on_device = masks.to(self._platform.device, non_blocking=True)
        rows, known = self._platform.upload(indices), self._mask.steps[0].op.vocabulary
        if logits.shape[1] == known:
            return self._mask(batch, logits, rows, on_device)
        # No grammar knows an adapter's added tokens.
        added = logits[:, known:].masked_fill(rows[:, None] >= 0, -torch.inf)
        return torch.cat([self._mask(batch, logits[:, :known].contiguous(), rows, on_device), added], 1)

    def remember(self, answers: Sequence[Answer], tokens: Tensor, fence: Fence) -> None:
        if own := _constrained(answers):
            self._unseen = own, tokens, fence

    def _catch_up(self) -> None:
        if self._unseen:
            (own, tokens, fence), self._unseen = self._unseen, None
            fence.synchronize()
            drawn = tokens.tolist()
            if going := [(answer.matcher, drawn[row]) for row, answer in own.items() if answer.grammar]:
                self._executor.consume_token_par(going)


def _constrained(answers: Sequence[Answer]) -> dict[int, Answer]:
    return {row: answer for row, answer in enumerate(answers) if answer.grammar}
