"""Copies a turn's kept tokens into the pool."""

import numpy as np
import torch
from torch import Tensor

from flexdkv.pool.codec import SlotCodec
from flexdkv.pool.compiling import kernel, varying
from flexdkv.pool.layout import Layout
from flexdkv.pool.storage import BLOCK, Pool


def empty_layout(codec: SlotCodec, constants: Tensor, like: Tensor, window: int | None) -> Layout:
    """A layout with no tokens, for keys and values like `like`, [..., D]."""
    token = like.new_zeros(1, 1, like.shape[-1])
    pages = tuple(x.new_empty(0, BLOCK, *x.shape[2:]) for x in codec.encode(token, token, constants[:1]))
    return Layout(Pool(pages), codec, constants, window)


@torch.no_grad()
def pack(
    layout: Layout,
    k: Tensor,
    v: Tensor,
    keep: Tensor,
    before: np.ndarray,
    after: np.ndarray,
    *,
    compiled: bool,
) -> None:
    """Append the tokens of k, v [B, Hkv, T, D] that `keep` [B, Hkv, T] marks, and leave BLOCK slots spare.

    `before` and `after` are the sequences' positions on either side of the turn. k and v may have batch 1.
    """
    _, heads, length, width = k.shape
    keep = keep.to(k.device).flatten(0, 1)
    counts = keep.sum(1).cpu().numpy()
    layout.reserve(before, counts + BLOCK, tight=True)

    row, token = keep.nonzero(as_tuple=True)
    index = layout.pool.index(layout.lengths(before) - (counts.cumsum() - counts))[row]
    index += torch.arange(len(row), device=k.device)
    slot = layout.pool.index(layout.blocks)[row, index // BLOCK] * BLOCK + index % BLOCK
    source = (row // heads % len(k) * length + token) * heads + row % heads
    # Token-major is how projections lay them out, so this is usually a view.
    k, v = (x.detach().transpose(1, 2).reshape(-1, width).contiguous() for x in (k, v))
    arguments = (varying(x, 0) for x in (layout.constants.clone(), k, v, source, row.contiguous(), slot))
    # One token would be a shape class of its own.
    gather = kernel(_gather, k.device.type) if compiled and len(row) > 1 else _gather
    gather(layout.codec, layout.pool.pages, *arguments)
    layout.dropped = layout.dropped + (after - before).repeat(heads) - counts


def _gather(
    codec: SlotCodec,
    pages: tuple[Tensor, ...],
    constants: Tensor,
    k: Tensor,
    v: Tensor,
    source: Tensor,
    row: Tensor,
    slot: Tensor,
) -> None:
    encoded = codec.encode(k[source, None], v[source, None], constants[row])
    for page, tokens in zip(pages, encoded, strict=True):
        page[slot // BLOCK, slot % BLOCK] = tokens[:, 0]
