"""Stores a turn layer by layer, as its keys and values appear, and gives the new batch at the end."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from flexdkv.cache.archive import Archive
from flexdkv.cache.batch import Batch
from flexdkv.cache.metadata import PagedLayer
from flexdkv.cache.paging import claim, write_tokens
from flexdkv.cache.pool import Pool
from flexdkv.cache.sequence import Sequence, stacked


def empty_batch(pool: Pool, size: int) -> Batch:
    rows = len(pool.windows), pool.heads
    arrays = np.zeros((*rows, 1), np.int32), np.zeros(rows, np.int64), np.zeros((*rows, 0), np.uint8)
    return Batch(pool, (Sequence(pool.allocator, *arrays, (), ()),) * size, np.zeros(size, np.int64))


class TurnWriter:
    def __init__(self, batch: Batch, real: np.ndarray) -> None:
        """`real` [B, T] marks the turn's tokens that are not padding."""
        self.batch, self.pool, self.real = batch, batch.pool, real
        self.added = real.sum(1)
        self._table, self._stored = batch.tables(real.shape[1])
        self._dropped = np.stack([sequence.dropped for sequence in batch.sequences])
        self._evicted = stacked(
            (x.evicted for x in batch.sequences), -(-(batch.columns + real.shape[1]) // 8)
        )
        self._constants = [list(sequence.constants) for sequence in batch.sequences]
        self._pruned = False

    def add_layer(self, layer: int, constants: list[Tensor], like: Tensor) -> None:
        """In the first turn, with each sequence's constants, for keys like `like` [..., D]."""
        for own, fitted in zip(self._constants, constants, strict=True):
            own.append(fitted)
        token = like.new_zeros(1, 1, like.shape[-1])
        self.pool.add_layer(layer, self.pool.format.encode(token, token, constants[0][:1]), like.device)

    def with_room(self, layer: int) -> PagedLayer:
        """The layer with room for all of a later turn, which attends to itself whole. It lasts until `write`."""
        table, stored = self._table[:, layer].copy(), self._stored[:, layer]
        claim(self.pool, layer, table, stored, stored + self.added[:, None], np.zeros_like(stored))
        return PagedLayer(self.pool.format, self.pool.layers[layer], self.batch.layer_metadata(layer, table))

    @torch.no_grad()
    def write(self, layer: int, k: Tensor, v: Tensor, keep: np.ndarray, offsets: np.ndarray) -> None:
        """Store the tokens of k, v [B or 1, heads, n, D] that `keep` [B, heads, n] marks.

        `offsets` [B, n] is each token's place among the turn's real tokens.
        """
        table, stored, window = self._table[:, layer], self._stored[:, layer], self.pool.windows[layer]
        ends = stored + keep.sum(2)
        first = ends - window if window else np.zeros_like(ends)
        claim(self.pool, layer, table, stored, ends, first)
        rows, constants = stored.size, torch.cat([own[layer] for own in self._constants])
        by_row = table.reshape(rows, -1), stored.ravel(), keep.reshape(rows, -1)
        write_tokens(self.pool, layer, *by_row, k, v, constants)

        lost = self.added[:, None] - (ends - stored)
        self._dropped[:, layer] += lost
        self._pruned |= bool(lost.any() or (first > 0).any())
        for sequence in np.flatnonzero(lost.any(1)):
            gone = np.unpackbits(self._evicted[sequence, layer], axis=-1)
            turn = gone[:, self.batch.lengths[sequence] :][:, : self.added[sequence]]
            head, token = keep[sequence].nonzero()
            turn[:] = 1
            turn[head, offsets[sequence, token]] = 0
            self._evicted[sequence, layer] = np.packbits(gone, axis=-1)

    def finish(self, archives: list[dict[int, list[Archive]]]) -> Batch:
        """`archives` has each sequence's by layer, if a codec took part of a first turn."""
        batch = self.batch.preserved(self.batch.columns + self.real.shape[1]) if self._pruned else self.batch
        sequences = []
        for index, old in enumerate(batch.sequences):
            coded = archives[index] if archives else {}
            sequence = replace(
                old,
                table=self._table[index],
                dropped=self._dropped[index],
                evicted=self._evicted[index],
                constants=tuple(self._constants[index]),
                archives=old.archives
                or tuple(tuple(coded.get(layer, ())) for layer in range(len(old.table))),
            )
            sequences.append(sequence.truncated(batch.lengths[index] + self.added[index]))
        return batch.with_sequences(sequences).advanced(self.real, is_turn=True)
