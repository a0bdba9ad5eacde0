"""Moves tokens from the pool into a codec's archives: at prefill, and later as they age."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from flexdkv.hf.cache import PackedCache
from flexdkv.hf.engine import Engine
from flexdkv.methods.seams import Codec, Encoder, LayerPrompt, Strip, extend
from flexdkv.pool.archive import Archive
from flexdkv.pool.layout import Layout
from flexdkv.pool.pack import empty_layout, pack
from flexdkv.pool.storage import BLOCK


def code_prompt(encoder: Encoder, prompt: LayerPrompt, keep: Tensor, positions: Tensor) -> Tensor:
    """Offer the kept tokens, a strip for each row of `keep`, and return those that stay exact."""
    keep = keep.cpu().clone()
    queries = prompt.q.unflatten(0, (len(prompt.k), -1))
    for kept, q, k, v in zip(keep, *(x.chunk(len(keep)) for x in (queries, prompt.k, prompt.v)), strict=True):
        tokens = kept.nonzero()[:, 0]
        coded = encoder.codec.coded_span(Archive(len(k)), len(tokens), k.shape[-1])
        scaled = q * prompt.scoring.scale
        encoder.add(Strip(prompt.layer, k[:, tokens], v[:, tokens], positions[tokens], coded, scaled))
        kept[tokens[coded]] = False
    return keep


def note_positions(layout: Layout, sequence: int, keep: Tensor, before: np.ndarray) -> None:
    """Record where a later turn's kept tokens sit, since a codec needs that to unrotate them."""
    start, stored = int(before[sequence]), layout.lengths(before).reshape(len(before), -1)[sequence]
    noted, head = [], 0
    for archive in layout.archives[sequence]:
        turn = start + keep[min(head, len(keep) - 1)].nonzero()[:, 0].cpu().int()
        noted.append(
            replace(archive, exact_positions=torch.cat([archive.pool_positions(stored[head], start), turn]))
        )
        head += archive.heads
    layout.archives[sequence] = tuple(noted)


def code_aged_tokens(engine: Engine, cache: PackedCache) -> None:
    """Each time a sequence fills a block, code what has left its tail."""
    codec = engine.codec
    if codec is None or not codec.grows or cache.get_seq_length() < cache.next_coding:
        return
    positions = cache.positions()
    # Counted at the last full block, so that all of a sequence's heads code at the same step.
    since = (positions - codec.sink) % BLOCK
    with cache.rewriting():
        layouts = [
            _recode(engine, codec, layer, old, positions, since) for layer, old in enumerate(cache.layouts)
        ]
        if any(new is not old for new, old in zip(layouts, cache.layouts, strict=True)):
            cache.replace_layouts(layouts, whole_tail=codec.tail)
    cache.next_coding = cache.get_seq_length() + int((BLOCK - since).min())


def _recode(
    engine: Engine, codec: Codec, layer: int, layout: Layout, positions: np.ndarray, since: np.ndarray
) -> Layout:
    stored = layout.lengths(positions).reshape(len(positions), -1)
    width = layout.pool.pages[0].shape[-1]
    due = []
    for sequence, archives in enumerate(layout.archives):
        head = 0
        for number, archive in enumerate(archives):
            span = codec.coded_span(archive, int(stored[sequence, head] - since[sequence]), width)
            if span.stop > span.start:
                due.append((sequence, number, slice(head, head + archive.heads), span))
            head += archive.heads
    if not due:
        return layout

    table = layout.state().table[:, : -(-stored.max() // BLOCK)]
    k, v = (page[table].view(*stored.shape, -1, width) for page in layout.pool.pages)
    keep = torch.arange(k.shape[2]) < torch.from_numpy(stored)[..., None]
    updated = [list(archives) for archives in layout.archives]
    for sequence, number, heads, span in due:
        archive, count = updated[sequence][number], int(stored[sequence, heads.start])
        places = archive.pool_positions(count, int(positions[sequence]))
        strip = Strip(layer, k[sequence, heads, :count], v[sequence, heads, :count], places, span)
        updated[sequence][number] = extend(codec, archive, strip)
        keep[sequence, heads, span] = False
    fresh = empty_layout(layout.codec, layout.constants, k, layout.window)
    pack(fresh, k, v, keep, np.zeros_like(positions), positions, compiled=engine.compiles(k.device.type))
    fresh.archives = [tuple(archives) for archives in updated]
    return fresh
