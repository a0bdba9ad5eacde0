"""What leaves the pages after the first boundary. Each function gives a batch, and whether any token left."""

from dataclasses import replace

import numpy as np
import torch

from flexdkv.cache.batch import Batch
from flexdkv.cache.pages import PAGE
from flexdkv.cache.paging import evict
from flexdkv.cache.sequence import Sequence
from flexdkv.methods.seams import BLOCK, Codec, Held, Selector, Strip, extend

_MARGIN = 16  # a sequence is ranked again once it has grown by this fraction of what it stores, or by a page


def held_by(batch: Batch, coming: np.ndarray, *, is_turn: bool) -> list[Held]:
    """Each sequence before a pass whose real tokens `coming` [B, T] marks."""
    frozen = batch.lengths_at(batch.boundaries[0 if is_turn else -1].column)
    own = zip(batch.sequences, batch.lengths.tolist(), frozen.tolist(), coming.sum(1).tolist(), strict=True)
    return [Held(batch.pool.format.name, *fields, is_turn) for fields in own]


def rank_again(batch: Batch, selector: Selector, coming: np.ndarray, *, is_turn: bool) -> tuple[Batch, bool]:
    """Evict by each token's distance from the present end.

    The document is never touched. Before a turn, all that follows it is ranked; within an answer, only the answer.
    """
    if (newest := selector.newest_kept()) is None:
        return batch, False
    pruned = [layer for layer, window in enumerate(batch.pool.windows) if window is None]
    sequences, changed = list(batch.sequences), False
    for index, held in enumerate(held_by(batch, coming, is_turn=is_turn)):
        sequence, length = held.sequence, held.length
        answer, whole = sequence.reviewed
        grown = length - max(whole if is_turn else answer, held.frozen)
        is_due = grown >= PAGE and grown * _MARGIN >= length - sequence.dropped[pruned].mean()
        if not (is_due or selector.overflows(held)):
            continue
        stays, own = np.arange(length) < held.frozen, selector.for_stored(held)
        keep = {layer: own.keep_stored(layer, length).numpy() | stays for layer in pruned}
        ranked = evict(batch.pool, sequence, length, keep)
        changed |= bool((ranked.dropped != sequence.dropped).any())
        sequences[index] = replace(ranked, reviewed=(length, length if is_turn else whole))
    if tuple(sequences) == batch.sequences:
        return batch, False
    if is_turn:  # the coming turn's boundary replaces the last, whose snapshot would keep every evicted token
        batch = replace(batch, boundaries=batch.boundaries[:1])
    return (batch.preserved(batch.columns - newest) if changed else batch).with_sequences(sequences), changed


def code_aged_tokens(batch: Batch, codec: Codec) -> tuple[Batch, bool]:
    """Each time a sequence fills a block, move what has left its tail into its archives."""
    blocks = (batch.lengths - codec.sink) // BLOCK
    due = [
        blocks[index] > (one.reviewed[0] - codec.sink) // BLOCK for index, one in enumerate(batch.sequences)
    ]
    if not codec.grows or not any(due):
        return batch, False
    sequences = [
        _coded(batch, sequence, length, codec) if is_due else sequence
        for sequence, length, is_due in zip(batch.sequences, batch.lengths.tolist(), due, strict=True)
    ]
    if all(
        np.array_equal(new.dropped, old.dropped) for new, old in zip(sequences, batch.sequences, strict=True)
    ):
        return batch.with_sequences(sequences), False
    return batch.preserved(batch.columns - codec.tail).with_sequences(sequences).sharing_archives(), True


def _coded(batch: Batch, sequence: Sequence, length: int, codec: Codec) -> Sequence:
    # Counted at the last full block, so that all of a sequence's heads code at the same step.
    newest, keep, archives = (length - codec.sink) % BLOCK, {}, []
    for layer, old in enumerate(sequence.archives):
        pages, stored, head, new = batch.pool.layers[layer], sequence.stored(layer, length), 0, list(old)
        for number, archive in enumerate(old):
            heads, positions = slice(head, head := head + archive.heads), np.flatnonzero(stored[head - 1])
            span = codec.coded_span(archive, len(positions) - newest, pages.keys.shape[-1])
            if span.stop > span.start:
                listed = batch.pool.index(layer, sequence.table[layer, heads])
                k, v = (x[listed].flatten(1, 2)[:, : len(positions)] for x in (pages.keys, pages.values))
                new[number] = extend(
                    codec, archive, Strip(layer, k, v, torch.from_numpy(positions).int(), span)
                )
                stored[heads, positions[span]] = False
                keep[layer] = stored
        archives.append(tuple(new))
    return replace(
        evict(batch.pool, sequence, length, keep), archives=tuple(archives), reviewed=(length, length)
    )
