"""Which pages are free: reference counts on the host, for all layers at once."""

import weakref

import numpy as np

NO_PAGE = 0  # in a block table. The page exists, so that padding can be written and read there


def count_pages(counts: np.ndarray, table: np.ndarray, change: int) -> None:
    """Add `change` to counts [layers, pages] for a table [layers, heads, width] that lists no page twice."""
    counts[np.arange(len(table))[:, None, None], table] += change


class Allocator:
    """A page is in use while a live sequence lists it. Nothing frees a page by hand, so none is freed twice."""

    def __init__(self, layers: int) -> None:
        self._counts = np.zeros((layers, 1), np.int32)
        self._tables: dict[weakref.ref[object], np.ndarray] = {}
        self._dead: list[weakref.ref[object]] = []
        self._interrupted = False  # while the counts were changing, so they must be taken again

    def hold(self, sequence: object, table: np.ndarray) -> None:
        """Count the table's pages for as long as `sequence` lives."""
        self.counts()
        self._widen(int(table.max(initial=0)) + 1)
        self._interrupted = True
        # The callback is a built-in, which no interrupt can stop half way, whichever thread runs it.
        self._tables[weakref.ref(sequence, self._dead.append)] = table
        count_pages(self._counts, table, 1)
        self._interrupted = False

    def counts(self) -> np.ndarray:
        """[layers, pages]: how many sequences list each page."""
        if self._interrupted:
            self._tables = {owner: table for owner, table in self._tables.items() if owner() is not None}
            self._counts[:] = 0
            for listed in self._tables.values():
                count_pages(self._counts, listed, 1)
        self._interrupted = True
        while self._dead:
            if (table := self._tables.pop(self._dead.pop(), None)) is not None:
                count_pages(self._counts, table, -1)
        self._counts[:, NO_PAGE] = 1
        self._interrupted = False
        return self._counts

    def free_pages(self, layer: int, count: int) -> np.ndarray:
        """The lowest free pages. They stay free until a sequence lists them, so a failed change leaks none."""
        free = np.flatnonzero(self.counts()[layer] == 0)[:count]
        if len(free) == count:
            return free
        self._widen(self._counts.shape[1] + count - len(free))
        return self.free_pages(layer, count)

    def end(self, layer: int) -> int:
        """One past the highest page in use."""
        return int(np.flatnonzero(self.counts()[layer])[-1]) + 1

    @property
    def is_idle(self) -> bool:
        return all(sequence() is None for sequence in list(self._tables))

    def _widen(self, pages: int) -> None:
        if (missing := pages - self._counts.shape[1]) > 0:
            self._counts = np.pad(self._counts, ((0, 0), (0, missing + pages // 4)))
