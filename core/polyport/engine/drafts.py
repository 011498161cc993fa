"""Guessing an answer's next tokens, which one step of the model then verifies together.

A draw depends only on the logits, the answer's key and the position. So a draft is accepted exactly when it is the
token that plain decoding would have drawn, and drafts change no answer, greedy or sampled.
"""

from array import array
from weakref import WeakKeyDictionary

from polyport.engine.answer import Answer
from polyport.speculation import Speculation

_WIDTH = array("I").itemsize
_FARTHEST = 2**16
"""Tokens that a lookup searches, so that its time has a bound."""


class Drafter:
    def propose(self, answer: Answer) -> list[int]:
        """Guesses for the tokens after `answer.tokens`. Any may be wrong, and the scheduler may drop some."""
        raise NotImplementedError


class Lookup(Drafter):
    """Finds the answer's last few tokens earlier in its text, and proposes what followed there."""

    def __init__(self, speculation: Speculation) -> None:
        self._speculation = speculation
        self._texts: WeakKeyDictionary[Answer, bytearray] = WeakKeyDictionary()
        """Tokens as bytes, which Python searches at the speed of memory."""

    def propose(self, answer: Answer) -> list[int]:
        text, asked = self._texts.setdefault(answer, bytearray()), self._speculation
        text += array("I", answer.tokens[len(text) // _WIDTH :])
        found, end = 0, len(text) - _WIDTH
        for length in range(asked.prompt_lookup_min * _WIDTH, asked.prompt_lookup_max * _WIDTH + 1, _WIDTH):
            at = text.rfind(text[-length:], max(len(text) - _FARTHEST * _WIDTH, 0), end)
            if at < 0 or at % _WIDTH:
                break
            found = end = at + length
        following = answer.tokens[found // _WIDTH : found // _WIDTH + asked.num_speculative_tokens] if found else []
        # A match that overlaps the end is a loop, which goes on.
        return (following * asked.num_speculative_tokens)[: asked.num_speculative_tokens]
