"""Finding the decoding sequences that begin with the same pages, for kernels that read such a prefix once."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

from polyport.batch import SHARING_STEP
from polyport.engine import schedule

Group = tuple[list[int], int]
"""Its members' places among the decodes, and the tokens that they share."""

_SHORTEST = 2 * SHARING_STEP
_DEEPEST_NESTING = 8


def saving(groups: Iterable[Group]) -> int:
    """The tokens that need not be read."""
    return sum((len(members) - 1) * length for members, length in groups)


class PrefixFinder:
    """The same page at one place implies the same pages before it, so one comparison settles a whole prefix."""

    def __init__(self, page_size: int, least_saving: int) -> None:
        self._page_size, self._least_saving = page_size, least_saving
        self._decodes: Sequence[schedule.Sequence] = []
        self._groups: list[Group] = []

    def find(self, decodes: Sequence[schedule.Sequence]) -> list[Group]:
        """Call it for every step: it notices that a sequence was preempted only by its absence."""
        if decodes != self._decodes:
            self._decodes = decodes
            branches = self._branches(range(len(decodes)), _SHORTEST)
            groups = [group for branch in branches for group in self._best(branch, _DEEPEST_NESTING)]
            self._groups = groups if saving(groups) >= self._least_saving else []
        return self._groups

    def _branches(self, members: Iterable[int], length: int) -> list[list[int]]:
        """The sets of two or more that share this many tokens."""
        index, decodes = (length - 1) // self._page_size, self._decodes
        pages = {each: decodes[each].pages[index] for each in members if decodes[each].computed > length}
        if len(set(pages.values())) == len(pages):
            return []
        by_page = defaultdict(list)
        for member, page in pages.items():
            by_page[page].append(member)
        return [branch for branch in by_page.values() if len(branch) > 1]

    def _best(self, members: list[int], nesting: int) -> list[Group]:
        """Each branch that shares more than all do has groups of its own, if that saves more than staying."""
        length = self._common_length([self._decodes[each] for each in members])
        branches = self._branches(members, length + SHARING_STEP) if nesting else []
        inner = [(branch, self._best(branch, nesting - 1)) for branch in branches]
        leaving = [(branch, groups) for branch, groups in inner if saving(groups) > len(branch) * length]
        staying = sorted(set(members).difference(*(branch for branch, _ in leaving)))
        mixed = [group for _, groups in leaving for group in groups] + [(staying, length)] * (len(staying) > 1)
        return max(mixed, [group for _, groups in inner for group in groups], key=saving)

    def _common_length(self, sequences: list[schedule.Sequence]) -> int:
        def differ(length: int) -> bool:
            index = (length - 1) // self._page_size
            return len({each.pages[index] for each in sequences}) > 1

        lengths = range(_SHORTEST, min(each.computed for each in sequences), SHARING_STEP)
        return lengths[bisect_left(lengths, True, lo=1, key=differ) - 1]
