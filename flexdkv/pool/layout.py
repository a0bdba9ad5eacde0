"""Which token sits in which slot, for one layer of one cache.

A row is a (sequence, KV head) pair. It stores its tokens in order, in the blocks that it lists. A token at
position p after the last pruning has the index p - dropped[row], so a decode step changes nothing here.
"""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flexdkv.pool.archive import Archive
from flexdkv.pool.codec import SlotCodec
from flexdkv.pool.compiling import per_sequence, resident
from flexdkv.pool.storage import BLOCK, NO_BLOCK, Pool

UNLISTED = 2**30  # as a block's first index: beyond every query
REWIND = 2 * BLOCK  # tokens that a sliding layer holds beyond its window, so that it can be cropped
_LIST_STEP = 16  # lists widen by this many blocks, since a new width costs a new CUDA graph


class LayerState(NamedTuple):
    """The tensors that attention reads and writes."""

    codec: SlotCodec
    pages: tuple[Tensor, ...]  # each [blocks, BLOCK, ...]
    constants: Tensor  # [rows, ...]
    table: Tensor  # int32 [rows, width]: each row's blocks in order
    first_index: Tensor  # int32 [rows, blocks]: the index in the row of a block's first slot, or UNLISTED
    dropped: Tensor  # int32 [rows]

    def check_dtype(self, dtype: torch.dtype) -> None:
        if self.pages[0].dtype not in (dtype, getattr(self.codec, "dtype", None)):
            raise ValueError(f"the cache holds {self.pages[0].dtype}, but the model runs in {dtype}")


class Layout:
    def __init__(
        self,
        pool: Pool,
        codec: SlotCodec,
        constants: Tensor,
        window: int | None,
        blocks: np.ndarray | None = None,
        dropped: np.ndarray | None = None,
    ) -> None:
        self.pool, self.codec, self.constants, self.window = pool, codec, constants, window
        self.blocks = np.full((len(constants), _LIST_STEP), NO_BLOCK) if blocks is None else blocks
        self.dropped = np.zeros(len(constants), np.int64) if dropped is None else dropped
        self.archives: list[tuple[Archive, ...]] = []  # per sequence, if a codec holds old tokens
        self.scratch_lists: dict[tuple[int, ...], tuple[Tensor, ...]] = {}
        self.stale = True  # the device's copy of the lists is out of date
        self.uploads = 0
        self._on_device: tuple[Tensor, ...] = ()
        pool.holders.add(self)

    @property
    def rows(self) -> int:
        return len(self.blocks)

    def lengths(self, positions: np.ndarray) -> np.ndarray:
        """Each row's next index, given the real tokens that each sequence has seen."""
        return positions.repeat(self.rows // len(positions)) - self.dropped

    def reserve(self, positions: np.ndarray, tokens: int | np.ndarray, *, tight: bool = False) -> bool:
        """Give each row blocks of its own for `tokens` more; `tight` leaves the pool no other free block.

        Returns whether a sliding layer let go of old blocks.
        """
        lengths = self.lengths(positions)
        end = -(-(lengths + tokens) // BLOCK)
        if (missing := int(end.max()) - self.blocks.shape[1]) > 0:
            widening = ((0, 0), (0, missing + -missing % _LIST_STEP))
            self.blocks = np.pad(self.blocks, widening, constant_values=NO_BLOCK)
        column = np.arange(self.blocks.shape[1])
        unwritten = column >= -(-lengths[:, None] // BLOCK)
        expired = (column + 1) * BLOCK <= lengths[:, None] - (self.window or UNLISTED) - REWIND
        slid = bool((self.blocks[expired] != NO_BLOCK).any())
        self.blocks[unwritten | expired] = NO_BLOCK

        # A part-filled block that another row lists too is copied before it is written.
        shared = (column == lengths[:, None] // BLOCK) & ~unwritten
        if shared.any():
            shared[shared] = self.pool.use_counts()[self.blocks[shared]] > 1
        wanted = shared | (unwritten & (column < end[:, None]))
        # Growing copies the pool, so grow by enough to pay for that, but by few blocks a row.
        headroom = min(max(self.rows, self.pool.size // 16), 8 * self.rows * len(self.pool.holders))
        slack = max(4 * headroom, self.pool.size // 2)
        taken = self.pool.take(int(wanted.sum()), *((0, 0) if tight else (headroom, slack)))
        originals = self.blocks[shared]
        self.blocks[wanted] = taken
        if len(originals):
            self.pool.copy(originals, self.blocks[shared])
        self.stale = True
        return slid

    def release_spare(self, positions: np.ndarray) -> None:
        self.blocks[np.arange(self.blocks.shape[1]) * BLOCK >= self.lengths(positions)[:, None]] = NO_BLOCK

    def fork(self) -> "Layout":
        fork = copy.copy(self)
        fork.blocks, fork.stale, fork._on_device = self.blocks.copy(), True, ()
        fork.archives, fork.scratch_lists = list(self.archives), {}
        self.pool.holders.add(fork)
        return fork

    def select(self, sequences: np.ndarray, batch: int) -> None:
        """Keep, repeat or reorder sequences. Repeats share their blocks."""
        rows = self._rows_of(sequences, batch)
        self.blocks, self.dropped = self.blocks[rows], self.dropped[rows]
        self.constants = self.constants[self.pool.index(rows)]
        self.archives = [self.archives[sequence] for sequence in sequences] if self.archives else []
        self.stale = True

    def pruned_alike(self, sequences: np.ndarray) -> bool:
        """Whether each sequence has dropped as many tokens as the one that it would be replaced by."""
        return np.array_equal(self.dropped, self.dropped[self._rows_of(sequences, len(sequences))])

    def reorder(self, sequences: np.ndarray, positions: np.ndarray) -> None:
        """`select` among sequences of equal lengths that have room, such as beams.

        Each row keeps its room and copies its new part-filled block there, so the lists seldom change.
        """
        rows, tail = self._rows_of(sequences, len(sequences)), self.lengths(positions) // BLOCK
        moved = np.flatnonzero(rows != np.arange(self.rows))
        self.pool.copy(self.blocks[rows[moved], tail[moved]], self.blocks[moved, tail[moved]])
        blocks = np.where(np.arange(self.blocks.shape[1]) < tail[:, None], self.blocks[rows], self.blocks)
        if self.constants.numel() or self.archives or not np.array_equal(blocks, self.blocks):
            self.select(sequences, len(sequences))
            self.blocks = blocks

    def to(self, device: torch.device, moved: dict[int, Tensor]) -> "Layout":
        if self.pool.pages[0].device == device:
            return self
        pool = Pool(tuple(page.to(device) for page in self.pool.pages))
        layout = Layout(
            pool, self.codec, self.constants.to(device), self.window, self.blocks.copy(), self.dropped
        )
        layout.archives = [tuple(archive.to(device, moved) for archive in own) for own in self.archives]
        return layout

    def own_pages(self, positions: np.ndarray) -> tuple[tuple[Tensor, ...], np.ndarray]:
        """A copy of this cache's tokens alone, and its lists renumbered to match.

        Slots past a row's end are zeroed: they may hold cropped tokens, or those of a fork.
        """
        filled = (self.lengths(positions)[:, None] - np.arange(self.blocks.shape[1]) * BLOCK).clip(0, BLOCK)
        listed = (filled > 0) & (self.blocks != NO_BLOCK)
        used, numbers = np.unique(self.blocks[listed], return_inverse=True)
        blocks, fill = np.full_like(self.blocks, NO_BLOCK), np.zeros_like(used)
        blocks[listed] = numbers
        np.maximum.at(fill, numbers, filled[listed])
        pages = tuple(page[self.pool.index(used)] for page in self.pool.pages)
        for page in pages:
            page.view(len(page), BLOCK, -1).view(torch.uint8)[
                self.pool.index(np.arange(BLOCK) >= fill[:, None])
            ] = 0
        return pages, blocks

    def state(self) -> LayerState:
        if self.stale:
            self._upload()
        return LayerState(self.codec, self.pool.pages, *self._on_device)

    def tensors(self) -> list[Tensor]:
        """Every tensor that this layer keeps alive."""
        archived = [x for own in self.archives for a in own for x in (*a.tensors.values(), a.exact_positions)]
        lists = [x for tensors in self.scratch_lists.values() for x in tensors]
        return [*self.pool.pages, self.constants, *self._on_device, *archived, *lists]

    def _rows_of(self, sequences: np.ndarray, batch: int) -> np.ndarray:
        return np.arange(self.rows).reshape(batch, -1)[sequences].ravel()

    def _upload(self) -> None:
        lists = block_lists(self.pool.index(self.blocks), self.pool.size)
        new = (self.constants, *lists, self.pool.index(self.dropped).int())
        if [x.shape for x in self._on_device] == [x.shape for x in new]:
            for old, value in zip(self._on_device, new, strict=True):
                old.copy_(value)  # in place, so that a captured CUDA graph stays valid
        else:
            constants = per_sequence(self.constants.clone())
            self._on_device = tuple(resident(x) for x in (constants, *lists, per_sequence(new[-1])))
        self.stale, self.scratch_lists, self.uploads = False, {}, self.uploads + 1


def block_lists(blocks: Tensor, pool_size: int) -> tuple[Tensor, Tensor]:
    """A LayerState's `table` and `first_index`, from rows' blocks padded with NO_BLOCK."""
    starts = torch.arange(blocks.shape[1], dtype=torch.int32, device=blocks.device) * BLOCK
    first_index = starts.new_full((len(blocks), pool_size + 1), UNLISTED)
    first_index.scatter_(1, blocks % (pool_size + 1), starts.expand_as(blocks))  # NO_BLOCK: the last column
    first_index = first_index[:, :-1].clone(memory_format=torch.contiguous_format)
    return per_sequence(blocks.clamp(min=0).int(), 1), per_sequence(first_index, 1)
