"""Moves tokens into pages, and between them. Only free pages and slots past a row's end are ever written."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from flexdkv.cache.allocator import NO_PAGE
from flexdkv.cache.pages import PAGE
from flexdkv.cache.pool import Pool
from flexdkv.cache.sequence import Sequence, zero_padded

_CHUNK_PAGES = 1024  # bounds the temporaries of quantising


def claim(
    pool: Pool, layer: int, table: np.ndarray, lengths: np.ndarray, ends: np.ndarray, first: np.ndarray
) -> None:
    """Change a table [..., width] so that each row has pages of its own from its length to its end.

    It lets go of those past its end, and of those before the index `first`. A part-filled page that another
    sequence lists too is copied.
    """
    start, lengths = np.arange(table.shape[-1]) * PAGE, lengths[..., None]
    live = (start < ends[..., None]) & (start + PAGE > first[..., None])
    table[~live] = NO_PAGE
    written = live & (start + PAGE > lengths) & (ends[..., None] > lengths)
    wanted = written & ((table == NO_PAGE) | (pool.allocator.counts()[layer][table] > 1))
    part_filled = wanted & (start < lengths)
    originals = table[part_filled]
    table[wanted] = pool.allocate(layer, int(wanted.sum()))
    if len(originals):
        pool.copy(layer, originals, table[part_filled])


def write_tokens(
    pool: Pool,
    layer: int,
    table: np.ndarray,
    lengths: np.ndarray,
    keep: np.ndarray,
    k: Tensor,
    v: Tensor,
    constants: Tensor,
) -> None:
    """Append the tokens of k, v [B or 1, heads, T, D] that `keep` [rows, T] marks to rows that have claimed pages."""
    row, column, source = _placement(keep, lengths)
    listed = table[row, column] != NO_PAGE  # a sliding layer has no page for the oldest
    row, column, source = row[listed], column[listed], source[listed]
    # Token-major is how projections lay them out, so these are usually views.
    flat_k, flat_v = (x.transpose(1, 2).reshape(-1, x.shape[3]) for x in (k, v))
    source = (source + (row // pool.heads % len(k) * k.shape[2])[:, None]) * pool.heads + (row % pool.heads)[
        :, None
    ]
    earlier = (
        column[:, None] * PAGE + np.arange(PAGE) < lengths[row, None]
    )  # tokens that a page holds already
    for start in range(0, len(row), _CHUNK_PAGES):
        part = slice(start, start + _CHUNK_PAGES)
        pages, rows, tokens = (
            pool.index(layer, x[part]) for x in (table[row, column].astype(np.int64), row, source)
        )
        new_k, new_v = (
            x.index_select(0, tokens.view(-1)).view(len(pages), PAGE, -1) for x in (flat_k, flat_v)
        )
        encoded = pool.format.encode(new_k, new_v, constants.index_select(0, rows))
        for stored, new in zip(pool.layers[layer].tensors(), encoded.tensors(), strict=True):
            if earlier[part].any():
                page, slot = (pool.index(layer, x) for x in earlier[part].nonzero())
                new[page, slot] = stored[pages[page], slot]
            _copy_pages(stored, pages, new)


def evict(pool: Pool, sequence: Sequence, length: int, keep: Mapping[int, np.ndarray]) -> Sequence:
    """`sequence` with only the positions that `keep`, bool [heads or 1, length] for some layers, marks.

    A row is copied to new pages from its first evicted token on.
    """
    table, dropped = sequence.table.copy(), sequence.dropped.copy()
    evicted = zero_padded(sequence.evicted, -(-length // 8))
    for layer, wanted in keep.items():
        stored = sequence.stored(layer, length)
        stays, counts = stored & wanted, stored.sum(1)
        index = np.arange(counts.max() + 1)
        held = index < counts[:, None]
        moves = np.zeros_like(held)
        moves[held] = stays[stored]
        changed = stays.sum(1) < counts
        start = np.where(changed, moves.argmin(1) // PAGE * PAGE, table.shape[-1] * PAGE)
        moves &= index >= start[:, None]

        row, column, source = _placement(moves, start)
        table[layer][np.arange(table.shape[-1]) * PAGE >= start[:, None]] = NO_PAGE
        table[layer, row, column] = pool.allocate(layer, len(row))
        sources = sequence.table[layer, row[:, None], source // PAGE], source % PAGE
        new, page, slot = (pool.index(layer, x) for x in (table[layer, row, column], *sources))
        for tensor in pool.layers[layer].tensors():
            tensor[new] = tensor[page, slot]
        dropped[layer] = length - stays.sum(1)
        evicted[layer, :, : -(-length // 8)] = np.packbits(~stays, axis=-1)
    return replace(sequence, table=table, dropped=dropped, evicted=evicted)


def _copy_pages(stored: Tensor, pages: Tensor, new: Tensor) -> None:
    """`stored[pages] = new`, in the widest words, which is many times faster on a CPU."""
    if not stored.is_contiguous():  # keys, with their slots innermost
        stored, new = stored.mT, new.mT
    stored, new = (x.reshape(len(x), -1).view(torch.int64) for x in (stored, new.contiguous()))
    stored.index_copy_(0, pages, new)


def _placement(keep: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where the tokens that `keep` [rows, T] marks go, after each row's length.

    For each page that they touch: its row, its column, and the token for each slot, or 0 if there is none.
    """
    counts, offset = keep.sum(1), lengths % PAGE
    pages = np.where(counts > 0, -(-(offset + counts) // PAGE), 0)
    first_page = pages.cumsum() - pages
    row = np.arange(len(keep)).repeat(pages)
    source = np.zeros(len(row) * PAGE, np.int64)
    first_slot = first_page * PAGE + offset - (counts.cumsum() - counts)
    source[first_slot.repeat(counts) + np.arange(counts.sum())] = keep.nonzero()[1]
    return row, np.arange(len(row)) - first_page[row] + lengths[row] // PAGE, source.reshape(-1, PAGE)
