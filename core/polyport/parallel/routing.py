"""Which replica takes a request: the one that would have the least work, counting what it need not compute again."""

from collections import OrderedDict
from itertools import takewhile

from polyport.engine.answer import Answer

_BLOCK = 64
_ANSWER_TOKENS = 64
"""What an unfinished answer counts for, beside the prompt tokens that are still to be computed."""


class Router:
    """It remembers the prefixes that it sent to each replica. That is only a guess at what the replica still has."""

    def __init__(self, replicas: int, cached_tokens: int) -> None:
        self._blocks: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(replicas)]
        self._most_blocks = cached_tokens // _BLOCK
        self._work = [0] * replicas
        self._charges: dict[Answer, tuple[int, int]] = {}

    def route(self, answer: Answer) -> int:
        keys, key, digests = [], hash(answer.salt), dict(answer.digests)
        for start in range(0, min(answer.reusable, len(answer.tokens)) - _BLOCK + 1, _BLOCK):
            own = [digest for position, digest in digests.items() if start <= max(position, 0) < start + _BLOCK]
            keys.append(key := hash((key, *own, *answer.tokens[start : start + _BLOCK])))
        costs = [
            len(answer.tokens) - _BLOCK * len(list(takewhile(known.__contains__, keys))) + _ANSWER_TOKENS
            for known in self._blocks
        ]
        replica = min(range(len(costs)), key=lambda each: self._work[each] + costs[each])
        known = self._blocks[replica]
        for key in reversed(keys):  # so that a prefix is forgotten from its end
            known[key] = None
            known.move_to_end(key)
        while len(known) > self._most_blocks:
            known.popitem(last=False)
        self._charge(answer, replica, costs[replica])
        return replica

    def began(self, answer: Answer) -> None:
        """Its prompt is done."""
        self._charge(answer, self._charges[answer][0], _ANSWER_TOKENS)

    def ended(self, answer: Answer) -> None:
        replica, cost = self._charges.pop(answer, (0, 0))
        self._work[replica] -= cost

    def _charge(self, answer: Answer, replica: int, cost: int) -> None:
        self.ended(answer)
        self._charges[answer] = replica, cost
        self._work[replica] += cost
