"""Keeping answers within their grammars."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLExecutor
from torch import Tensor

from polyport.batch import Batch
from polyport.engine.answer import Answer
from polyport.layers.chain import Chain
from polyport.platform import Fence, Platform


class _Buffers(NamedTuple):
    """Each row's index, and then the masks. They never move, so a recording can read them."""

    host: Tensor
    host_indices: np.ndarray
    device: Tensor


class Constraints:
    """A mask needs the token before it. The host waits for that token with the model's next step already queued."""

    def __init__(self, mask: Chain, platform: Platform, most_rows: int) -> None:
        self._mask, self._platform, self._op, self._most_rows = mask, platform, mask.steps[0].op, most_rows
        self._first_mask, self._mask_bytes = 8 * most_rows - 8 * most_rows % -64, 4 * self._op.words
        self._owners: dict[int, Answer] = {}
        """Of the constrained rows in the latest step that had any."""
        self._unseen: tuple[Tensor, Fence] | None = None
        """That step's draws, until the matchers have taken them."""

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()

    @cached_property
    def _buffers(self) -> _Buffers:
        host = self._platform.host_buffer(self._first_mask + self._most_rows * self._mask_bytes)
        device = torch.zeros(len(host), dtype=torch.uint8, device=self._platform.device)
        return _Buffers(host, host[: self._first_mask].numpy().view(np.int64), device)

    def send_masks(self, answers: Sequence[Answer]) -> None:
        """For the owners of a step's rows. The wait for the last draws also frees the host's buffer."""
        self._catch_up()
        # Those that share a lexer's lock go side by side, and so mostly to the same thread.
        rows = sorted((answer.grammar.lexer, row) for row, answer in enumerate(answers) if answer.grammar)
        self._owners = owners = {row: answers[row] for _, row in rows}
        host, indices, device = self._buffers
        indices.fill(-1)
        for index, row in enumerate(owners):
            indices[row] = index
        matchers = [(answer.matcher, index) for index, answer in enumerate(owners.values())]
        masks, used = host.data_ptr() + self._first_mask, self._first_mask + len(owners) * self._mask_bytes
        if matchers:  # on a rank that follows, there are none
            self._executor.unsafe_compute_mask_ptr(matchers, masks, self._mask_bytes, len(owners))
        device[:used].copy_(host[:used], non_blocking=True)

    def clear_masks(self) -> None:
        self._buffers.device[: self._first_mask].view(torch.int64).fill_(-1)

    def apply(self, batch: Batch, logits: Tensor) -> Tensor:
        """The masks that were sent last."""
        (rows, width), known, device = logits.shape, self._op.vocabulary, self._buffers.device
        indices = device[: 8 * rows].view(torch.int64)
        masks = device[self._first_mask :].view(torch.int32).view(self._most_rows, -1)[:rows]
        if width == known:
            return self._mask(batch, logits, indices, masks)
        # No grammar knows an adapter's added tokens.
        added = logits[:, known:].masked_fill(indices[:, None] >= 0, -torch.inf)
        return torch.cat([self._mask(batch, logits[:, :known].contiguous(), indices, masks), added], 1)

    def remember(self, tokens: Tensor, fence: Fence) -> None:
        """What was drawn under those masks."""
        self._unseen = tokens, fence

    def rewind(self, answer: Answer) -> None:
        """Its matcher may have taken draws that are now void."""
        if answer.grammar:
            self._owners = {row: owner for row, owner in self._owners.items() if owner is not answer}
            answer.matcher = answer.grammar.new_matcher()
            answer.matcher.consume_tokens(answer.tokens[len(answer.request.prompt_token_ids) :])

    def _catch_up(self) -> None:
        if self._unseen:
            (tokens, fence), self._unseen = self._unseen, None
            fence.synchronize()
            drawn = tokens.tolist()
            if going := [(answer.matcher, drawn[row]) for row, answer in self._owners.items() if answer.grammar]:
                self._executor.consume_token_par(going)
