"""A pool of cache pages or of state slots, and the prefix cache that lives in those which nobody holds."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import takewhile


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """A digest of all that shaped a page: its tokens, and through the previous key everything before them."""
    return blake2b(previous + array("q", tokens).tobytes(), digest_size=32).digest()


class PagePool:
    """Hands out spare pages first, then untouched ones, and evicts cached ones last.

    So a pool in host memory becomes resident only as it fills.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: list[int] = []
        """One count for each page that has ever been used."""
        self._spare: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._holders) + len(self._spare) + len(self._evictable)

    def cached(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def leading(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the keys before the first that is not cached."""
        return list(map(self._page_of.__getitem__, takewhile(self._page_of.__contains__, keys)))

    def acquire(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The shared pages followed by `count` new ones, or None, with nothing changed, if they do not fit."""
        revived, holders = list(filter(self._evictable.__contains__, shared)), self._holders
        if count + len(revived) > self.available:
            return None
        for page in revived:
            del self._evictable[page]
        pages = [*shared, *self._take(count)]
        for page in pages:
            holders[page] += 1
        return pages

    def _take(self, count: int) -> list[int]:
        pages, used = self._spare[: -count - 1 : -1], len(self._holders)
        del self._spare[len(self._spare) - len(pages) :]
        untouched = range(used, min(used + count - len(pages), self.size))
        pages += untouched
        self._holders += [0] * len(untouched)
        for _ in range(count - len(pages)):
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
            pages.append(page)
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page to later requests."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def withdraw(self, key: bytes | None) -> None:
        """Stop offering a page, unless someone holds it."""
        if key and (page := self._page_of.get(key, -1)) in self._evictable:
            del self._evictable[page], self._page_of[key], self._key_of[page]
            self._spare.append(page)

    def release(self, pages: Sequence[int]) -> None:
        # Backwards, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._evictable[page] = None
            else:
                self._spare.append(page)

    def audit(self, held: Iterable[int]) -> None:
        """Raise unless the pages that sequences hold account for the whole pool, with none booked twice."""
        counts = Counter(held)
        problems = {
            "holder counts are wrong": counts != Counter(dict(enumerate(self._holders))),
            "a page is lost or in two places": sorted([*counts, *self._spare, *self._evictable])
            != list(range(len(self._holders))),
            "an unpublished page is shared": any(n > 1 and page not in self._key_of for page, n in counts.items()),
            "the prefix index is inconsistent": self._page_of != {key: page for page, key in self._key_of.items()},
            "a spare page is still published": any(page in self._key_of for page in self._spare),
        }
        if found := [problem for problem, present in problems.items() if present]:
            raise AssertionError("; ".join(found))
