"""One sequence's pages, and which of its tokens they hold.

A row is one KV head of one layer. It stores its tokens in order, and the newest have no gaps, so the token at
position p has the index p - dropped[row]. A decode step therefore changes nothing here.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from flexdkv.cache.allocator import NO_PAGE, Allocator
from flexdkv.cache.archive import Archive
from flexdkv.cache.pages import PAGE


@dataclass(frozen=True, eq=False)
class Sequence:
    """Never changed. Its pages are in use for as long as it lives."""

    allocator: Allocator
    table: np.ndarray  # int32 [layers, heads, width]: the block table. Column c holds indices from c * PAGE
    dropped: np.ndarray  # [layers, heads]: how many of its tokens a row does not hold
    evicted: np.ndarray  # uint8 [layers, heads, bytes]: a bit for each such position, as `np.packbits` gives
    constants: tuple[Tensor, ...]  # per layer [heads, ...]: what the page format fitted to the prompt
    archives: tuple[tuple[Archive, ...], ...]  # per layer, in the order of their heads; none without a codec
    # Its length when it was last reviewed for eviction: within an answer, and as a whole.
    reviewed: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        self.allocator.hold(self, self.table)

    def stored(self, layer: int, length: int) -> np.ndarray:
        """Bool [heads, length]: the positions that are in pages."""
        return np.unpackbits(zero_padded(self.evicted[layer], -(-length // 8)), axis=-1, count=length) == 0

    def truncated(self, length: int) -> "Sequence":
        """A copy without the pages that lie wholly past `length` tokens."""
        ends = length - self.dropped
        table = self.table[..., : max(-(-int(ends.max()) // PAGE), 1)]
        table = np.where(np.arange(table.shape[-1]) * PAGE < ends[..., None], table, NO_PAGE)
        answer, whole = self.reviewed
        return replace(self, table=table, reviewed=(min(answer, length), min(whole, length)))


def zero_padded(array: np.ndarray, width: int) -> np.ndarray:
    """A copy with zeros added along the last dimension, up to `width`."""
    wide = np.zeros((*array.shape[:-1], max(width, array.shape[-1])), array.dtype)
    wide[..., : array.shape[-1]] = array
    return wide


def stacked(arrays: Iterable[np.ndarray], width: int = 0) -> np.ndarray:
    """Arrays that differ only in width, as one that is at least `width` wide."""
    arrays = list(arrays)
    width = max(width, *(array.shape[-1] for array in arrays))
    return np.stack([zero_padded(array, width) for array in arrays])
