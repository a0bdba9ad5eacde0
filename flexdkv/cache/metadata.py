"""The few tensors that tell attention where one layer's rows are. Their size follows the pages in use."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flexdkv import devices
from flexdkv.cache.allocator import NO_PAGE
from flexdkv.cache.pages import PAGE, Pages
from flexdkv.cache.quantize import Format
from flexdkv.torch_private import varying


class Work(NamedTuple):
    """Which pages to read. Both lengths are at least 2, since less would get a graph of its own."""

    items: Tensor  # int32 [items, 3]: a page, its row, and the index in that row of its first slot
    # Rows come last, or for groups of 1 Inductor would run the merge's vectors across items, by gathers.
    by_row: Tensor  # int32 [most items of a row, rows]: each row's items, then -1


def work_items(table: np.ndarray) -> Work:
    """From page numbers [rows, width], with NO_PAGE for none. Column c holds the indices from c * PAGE."""
    row, column = (table != NO_PAGE).nonzero()
    page, rank = table[row, column], np.arange(len(row)) - row.searchsorted(row)
    # A CPU prefetches pages that come in the order of their addresses, and finds shared ones in its cache.
    order = page.argsort(kind="stable")
    items = np.zeros((max(len(page), 2), 3), np.int32)
    items[: len(page)] = np.stack([page, row, column * PAGE], 1)[order]
    by_row = np.full((rank.max(initial=1) + 1, len(table)), -1, np.int32)
    by_row[rank[order], row[order]] = np.arange(len(page))
    return Work(torch.from_numpy(items), torch.from_numpy(by_row))


class Metadata(NamedTuple):
    """A row is a (sequence, KV head) pair here."""

    table: Tensor  # int32 [rows, width]: the block table
    dropped: Tensor  # int32 [rows]
    constants: Tensor  # [rows, ...]
    # For FlexAttention, int32 [pages]: the index of a page's first slot, alike in all rows that share it.
    page_start: Tensor | None
    work: Work | None  # for split-K attention

    def buffers(self, rows: int, pages: int, sequences: int) -> "Metadata":
        """Room for this metadata, and for that of later batches of as many sequences in a pool of this size."""

        def blank(like: Tensor, *shape: int) -> Tensor:
            return like.new_zeros(*shape, *like.shape[len(shape) :])

        width, work = self.table.shape[1], None
        if self.work is not None:  # each item costs time, whether it is in use or not
            items, by_row = self.work
            items, by_row = (
                blank(items, len(items) * 17 // 16 + 8 * rows),
                blank(by_row, len(by_row) + 16, rows),
            )
            work = Work(varying(items, 0), varying(by_row, 0))
        return Metadata(
            varying(blank(self.table, rows, max(2 * width, pages // sequences)), 1),
            blank(self.dropped, rows),
            blank(self.constants, rows),
            None if self.page_start is None else varying(blank(self.page_start, pages + 1), 0),
            work,
        )

    def can_hold(self, other: "Metadata") -> bool:
        pairs = zip(self.tensors(), other.tensors(), strict=True)
        fits = all(
            room >= size for own, new in pairs for room, size in zip(own.shape, new.shape, strict=True)
        )
        return fits and not (
            self.work and other.work and len(self.work.items) > 2 * len(other.work.items) + 4096
        )

    def load(self, other: "Metadata") -> None:
        """Copy `other` into these buffers. What is left from before lies past every row's end."""
        if self.work is not None:
            self.work.by_row.fill_(-1)
        for own, new in zip(self.tensors(), other.tensors(), strict=True):
            own[tuple(map(slice, new.shape))] = new

    def tensors(self) -> list[Tensor]:
        return [x for x in (*self[:-1], *(self.work or ())) if x is not None]


class PagedLayer(NamedTuple):
    """All that attention reads and writes in one layer."""

    format: Format
    pages: Pages
    metadata: Metadata
    decoded: tuple[Pages, Metadata] | None = None  # a codec's archives, which every query sees whole


def build_metadata(
    table: np.ndarray, dropped: np.ndarray, constants: Tensor, *, needs_work: bool
) -> Metadata:
    """From a table [rows, width] and `dropped` [rows]. A CPU always gets work items, and a GPU if it needs them."""
    device, on_gpu = constants.device, devices.card_of(constants.device) is not None
    width = int(np.flatnonzero(table.any(0)).max(initial=0)) + 1
    # A width of one would be compiled apart.
    table = np.ascontiguousarray(table[:, :width]) if width > 1 else np.pad(table[:, :1], ((0, 0), (0, 1)))
    page_start = work = None
    if on_gpu:
        starts = np.zeros(table.max() + 2, np.int32)
        starts[table] = np.arange(table.shape[1]) * PAGE
        page_start = varying(torch.from_numpy(starts).to(device), 0)
    if needs_work or not on_gpu:
        items, by_row = (x.to(device) for x in work_items(table))
        work = Work(varying(items, 0), varying(by_row, *([0] if on_gpu else [0, 1])))
    return Metadata(
        per_sequence(torch.from_numpy(table).to(device), 1),
        per_sequence(torch.from_numpy(dropped.astype(np.int32)).to(device)),
        per_sequence(constants),
        page_start,
        work,
    )


def per_sequence(tensor: Tensor, *dims: int) -> Tensor:
    """`varying`, and along the batch too on a CPU. CUDA's decoding kernel needs a static batch."""
    return varying(tensor, *dims) if devices.card_of(tensor.device) else varying(tensor, 0, *dims)
