"""One layer's storage: blocks of slots, shared by every fork of a cache."""

from typing import Protocol
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from flexdkv.pool.compiling import resident, varying

BLOCK = 128  # slots in a block
NO_BLOCK = -1
MAX_ELEMENTS = 2**31  # FlexAttention computes offsets into K and V in 32 bits


class Holder(Protocol):
    blocks: np.ndarray  # the blocks it uses, padded with NO_BLOCK
    stale: bool  # set when those are renumbered


class Pool:
    """A block is in use while a live holder lists it, so dropping a fork frees its blocks."""

    def __init__(self, pages: tuple[Tensor, ...]) -> None:
        self.holders: WeakSet[Holder] = WeakSet()
        self._set_pages(pages)

    @property
    def size(self) -> int:
        return len(self.pages[0])

    def use_counts(self) -> np.ndarray:
        """How many rows list each block."""
        listed = np.concatenate([holder.blocks.ravel() for holder in self.holders])
        return np.bincount(listed[listed != NO_BLOCK], minlength=self.size)

    def take(self, count: int, headroom: int, slack: int) -> np.ndarray:
        """`count` zeroed blocks, which the caller must list before it calls again.

        If they are not there, or more than `slack` would be left over, the blocks in use move to storage
        with `headroom` to spare, and every holder's list is renumbered.
        """
        in_use = self.use_counts() > 0
        free = np.flatnonzero(~in_use)
        if not count <= len(free) <= count + slack:
            self._move(np.flatnonzero(in_use), count + headroom)
            return np.arange(count) + int(in_use.sum())
        if count:  # a masked slot still enters the product, so it must be finite
            taken = self.index(free[:count])
            for page in self.pages:
                page[taken] = page.new_zeros(())
        return free[:count]

    def copy(self, source: np.ndarray, target: np.ndarray) -> None:
        sources, targets = self.index(source), self.index(target)
        for page in self.pages:
            page[targets] = page.index_select(0, sources)

    def index(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.pages[0].device)

    def _move(self, kept: np.ndarray, spare: int) -> None:
        size = len(kept) + spare
        check_addressable(size * BLOCK, self.pages[0].shape[-1])
        moved = tuple(page.new_empty(size, *page.shape[1:]) for page in self.pages)
        for old, new in zip(self.pages, moved, strict=True):
            torch.index_select(old, 0, self.index(kept), out=new[: len(kept)])
            new[len(kept) :].zero_()
        renumbered = np.full(self.size + 1, NO_BLOCK)  # the extra entry maps NO_BLOCK to itself
        renumbered[kept] = np.arange(len(kept))
        for holder in self.holders:
            holder.blocks, holder.stale = renumbered[holder.blocks], True
        self._set_pages(moved)

    def _set_pages(self, pages: tuple[Tensor, ...]) -> None:
        self.pages = tuple(resident(varying(page, 0)) for page in pages)  # each [blocks, BLOCK, ...]


def check_addressable(slots: int, width: int) -> None:
    if slots * width >= MAX_ELEMENTS:
        raise ValueError(
            f"one layer's cache would need {slots:,} slots of width {width}, past the 2^31 elements that "
            "FlexAttention can address: use a smaller batch or a smaller keep"
        )
