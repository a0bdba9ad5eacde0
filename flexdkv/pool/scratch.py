"""Puts decoded archives beside a pool's own blocks, so that the usual attention call reads both."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flexdkv.pool.compiling import per_sequence, varying
from flexdkv.pool.layout import LayerState, Layout, block_lists
from flexdkv.pool.storage import BLOCK, NO_BLOCK, check_addressable


def with_scratch(layout: Layout, decoded: Sequence[tuple[Tensor, Tensor]]) -> LayerState:
    """A state whose rows start with `decoded`: keys and values [heads, n, D] that cover the rows in order."""
    state, width = layout.state(), layout.pool.pages[0].shape[-1]
    counts = tuple(k.shape[1] // BLOCK for k, _ in decoded for _ in range(len(k)))
    check_addressable((layout.pool.size + sum(counts)) * BLOCK, width)
    pages = tuple(
        varying(torch.cat([page, *(pair[which].reshape(-1, BLOCK, width) for pair in decoded)]), 0)
        for which, page in enumerate(state.pages)
    )
    if counts not in layout.scratch_lists:
        layout.scratch_lists = {counts: _lists(layout, np.array(counts))}
    return LayerState(state.codec, pages, state.constants, *layout.scratch_lists[counts])


def keep_writes(layout: Layout, state: LayerState) -> None:
    """Copy the pool's own blocks back, with the tokens that attention appended."""
    for page, written in zip(layout.pool.pages, state.pages, strict=True):
        page.copy_(written[: len(page)])


def _lists(layout: Layout, counts: np.ndarray) -> tuple[Tensor, ...]:
    width = layout.blocks.shape[1]
    blocks = np.full((layout.rows, counts.max() + width), NO_BLOCK)
    starts = layout.pool.size + counts.cumsum() - counts
    for row, (start, count) in enumerate(zip(starts, counts, strict=True)):
        blocks[row, : count + width] = np.concatenate([start + np.arange(count), layout.blocks[row]])
    dropped = layout.pool.index(layout.dropped - counts * BLOCK).int()
    lists = block_lists(layout.pool.index(blocks), layout.pool.size + int(counts.sum()))
    return *lists, per_sequence(dropped)
