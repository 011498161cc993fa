"""Zeroing the pages that change hands, for kernels that read past the end of a sequence."""

from collections.abc import Sequence

import numpy as np

from polyport.batch import RowKind
from polyport.engine.answer import Answer
from polyport.engine.schedule import Schedule
from polyport.kv_cache import KVCache
from polyport.platform import Platform


class Scrubber:
    """Such a kernel gives the rest of a page no weight, but zero times the NaN that its last owner left is NaN."""

    def __init__(self, caches: Sequence[KVCache], platform: Platform, page_size: int, kinds: RowKind) -> None:
        """`kinds` are the rows that such kernels take."""
        self._caches, self._platform, self._page_size = caches if kinds else (), platform, page_size
        self._decodes_too = bool(kinds & ~RowKind.PROMPT)

    def before(self, schedule: Schedule[Answer]) -> None:
        """Only the pages that the step begins and may not fill."""
        if not self._caches:
            return
        pages = [answer.pages[index] for answer, index in schedule.grown] if self._decodes_too else []
        for answer, start, stop, _ in schedule.chunks:
            if 0 < stop % self._page_size <= stop - start:
                pages.append(answer.pages[stop // self._page_size])
        if pages:
            sent = self._platform.upload(np.array(pages, np.int64))
            for cache in self._caches:
                cache.clear(sent)
