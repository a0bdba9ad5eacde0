"""The whole state of a cache, as one value.

No operation changes a batch: each returns another, and a cache commits to it by one assignment. So an error at
any line leaves the old state whole, and the pages of a batch that was never committed are free again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flexdkv.cache.allocator import NO_PAGE, count_pages
from flexdkv.cache.metadata import Metadata, build_metadata
from flexdkv.cache.pages import PAGE
from flexdkv.cache.paging import claim
from flexdkv.cache.pool import Pool
from flexdkv.cache.sequence import Sequence, stacked

REWIND = 256  # tokens that a sliding layer holds beyond its window, so that it can be cropped


class Boundary(NamedTuple):
    """The end of a turn, which `crop` can always return to."""

    column: int
    snapshot: "Batch | None" = None  # taken only when tokens are about to be lost


@dataclass(frozen=True, eq=False)
class Batch:
    """Sequences that advance together. Columns count padding too, and lengths do not."""

    pool: Pool
    sequences: tuple[Sequence, ...]
    lengths: np.ndarray  # [B]
    columns: int = 0
    # Bool [B, up to `columns`]: false on padding, of which later columns have none.
    real: np.ndarray | None = None
    floor: int = 0  # from this column on, every token is in pages
    boundaries: tuple[Boundary, ...] = ()  # the first turn's, which is the document, and the latest turn's
    room: int = 0  # tokens that every row can take in pages of its own
    metadata: tuple[Metadata, ...] = field(default=(), repr=False)  # per layer; there whenever there is room

    def lengths_at(self, column: int) -> np.ndarray:
        pads = 0 if self.real is None else (~self.real[:, column:]).sum(1)
        return self.lengths - (self.columns - column) + pads

    def with_sequences(self, sequences: "list[Sequence] | tuple[Sequence, ...]") -> "Batch":
        return replace(self, sequences=tuple(sequences), room=0, metadata=())

    def advanced(self, real: np.ndarray, *, is_turn: bool) -> "Batch":
        """After a pass over columns in which `real` [B, T] marks the tokens that are not padding."""
        columns, mask, boundaries = self.columns + real.shape[1], self.real, self.boundaries
        if not real.all():
            mask = np.concatenate([np.ones((len(real), self.columns), bool), real], 1)
            if self.real is not None:
                mask[:, : self.real.shape[1]] = self.real
        if is_turn:
            boundaries = (*boundaries[:1], Boundary(columns))
        lengths, room = self.lengths + real.sum(1), max(self.room - real.shape[1], 0)
        return replace(self, lengths=lengths, columns=columns, real=mask, boundaries=boundaries, room=room)

    def reserved(self, tokens: int, ahead: int = 0) -> "Batch":
        """With room for `tokens` more. If that takes new pages, it takes them for `ahead` more still."""
        if max(tokens, 1) <= self.room:
            return self
        if self.metadata and max(tokens, 1) <= (room := self._room()):
            return replace(self, room=room)
        batch, tokens = self, max(tokens + ahead, 1)
        table, stored = self.tables(tokens)
        first = (
            stored - np.array([window + REWIND if window else 2**31 for window in self.pool.windows])[:, None]
        )
        if table[(np.arange(table.shape[-1]) + 1) * PAGE <= first[..., None]].any():  # a window has moved on
            batch = self.preserved(self.columns - REWIND)
        for layer in self.pool.layers:
            claim(
                self.pool,
                layer,
                table[:, layer],
                stored[:, layer],
                stored[:, layer] + tokens,
                first[:, layer],
            )
        sequences = [replace(old, table=own) for old, own in zip(self.sequences, table, strict=True)]
        metadata = tuple(self.layer_metadata(layer, table[:, layer]) for layer in range(table.shape[1]))
        return replace(batch, sequences=tuple(sequences), room=tokens, metadata=metadata)

    def tables(self, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """A copy of the block tables, wide enough for `tokens` more, and the tokens in each row: [B, layers, heads]."""
        stored = self.lengths[:, None, None] - np.stack([sequence.dropped for sequence in self.sequences])
        width = -(-(int(stored.max()) + tokens) // PAGE)
        return stacked((sequence.table for sequence in self.sequences), width), stored

    def layer_metadata(self, layer: int, table: np.ndarray) -> Metadata:
        dropped = np.concatenate([sequence.dropped[layer] for sequence in self.sequences])
        constants = [sequence.constants[layer] for sequence in self.sequences]
        joined = torch.cat(constants) if len(constants) > 1 else constants[0]
        four_bits = self.pool.layers[layer].value_scale is not None
        return build_metadata(table.reshape(len(dropped), -1), dropped, joined, needs_work=four_bits)

    def preserved(self, floor: int) -> "Batch":
        """Ready to lose tokens before the column `floor`: every boundary has its snapshot."""
        boundaries = tuple(Boundary(at, snapshot or self._truncated(at)) for at, snapshot in self.boundaries)
        return replace(self, boundaries=boundaries, floor=max(self.floor, floor), room=0)

    def cropped(self, column: int) -> "Batch":
        """As it was after this many columns."""
        snapshots = [snapshot for _, snapshot in self.boundaries if snapshot is not None]
        source = next((one for one in (*snapshots, self) if one.floor <= column <= one.columns), None)
        if source is None:
            turns = " or ".join(str(self.columns - at) for at, _ in reversed(self.boundaries))
            raise ValueError(
                f"cannot crop {self.columns - column} tokens, since some before them were pruned: crop at most "
                f"{self.columns - self.floor}, or {turns} to return to the end of a turn"
            )
        if not source.lengths_at(column).all() and self.pool.format.exact(self.sequences[0].constants[0]):
            raise ValueError(
                "cannot crop a sequence of 4-bit pages to nothing but padding: select the others first"
            )
        earlier = [boundary for boundary in self.boundaries if boundary.column < column]
        cut_short = [Boundary(column)] if len(earlier) < len(self.boundaries) else []
        # Drafts are cropped at every step, so a few tokens leave the pages and metadata as they are.
        keeps_pages = source is self and self.columns - column <= PAGE and column >= self._last_review()
        return replace(source._truncated(column, keeps_pages), boundaries=(*earlier, *cut_short))

    def selected(self, order: np.ndarray) -> "Batch":
        """Keep, repeat or reorder sequences. A repeat shares its pages, but not its room."""
        sequences: list[Sequence] = []
        for place, index in enumerate(order):
            sequence = self.sequences[index]
            sequences.append(sequence.truncated(self.lengths[index]) if index in order[:place] else sequence)
        return replace(
            self.with_sequences(sequences),
            lengths=self.lengths[order],
            real=None if self.real is None else self.real[order],
            boundaries=tuple(Boundary(at, own and own.selected(order)) for at, own in self.boundaries),
        )

    def forked(self) -> "Batch":
        """A batch with the same contents. This one must have given up its room, as they share its last pages."""
        return replace(self._truncated(self.columns), boundaries=self.boundaries)

    def compacted(self) -> "Batch":
        """With its highest pages moved into the gaps that eviction left, so that the pool can shrink."""
        counts = self.pool.allocator.counts()
        own, numbers = (
            np.zeros_like(counts),
            np.tile(np.arange(counts.shape[1], dtype=np.int32), (len(counts), 1)),
        )
        for batch in self.with_snapshots():
            for sequence in batch.sequences:
                count_pages(own, sequence.table, 1)
        own[:, NO_PAGE] = 0
        for layer in self.pool.layers:
            free = np.flatnonzero(counts[layer] == 0)
            unshared = np.flatnonzero((own[layer] == counts[layer]) & (own[layer] > 0))[::-1][: len(free)]
            moving = unshared[unshared > free[: len(unshared)]]
            numbers[layer, moving] = free[: len(moving)]
            self.pool.copy(layer, moving, free[: len(moving)])
        layers = np.arange(len(counts))[:, None, None]
        return self.mapped(lambda _, sequence: replace(sequence, table=numbers[layers, sequence.table]))

    def sharing_archives(self) -> "Batch":
        """With each snapshot's archives in the memory of this batch's, which extend them."""

        def shared(index: int, sequence: Sequence) -> Sequence:
            layers = zip(sequence.archives, self.sequences[index].archives, strict=True)
            archives = tuple(tuple(a.within(b) for a, b in zip(*pair, strict=True)) for pair in layers)
            return replace(sequence, archives=archives)

        return self.mapped(shared).with_sequences(self.sequences)

    def to(self, devices: list[torch.device]) -> "Batch":
        """With each layer on its device. The pool moves for every fork."""
        for layer, device in enumerate(devices):
            if self.pool.layers[layer].keys.device != device:
                self.pool.move(layer, device)
        copies: dict[tuple[int, int], Tensor] = {}  # layers and beams share tensors

        def moved(x: Tensor, layer: int) -> Tensor:
            key = id(x), devices.index(devices[layer])
            return copies[key] if key in copies else copies.setdefault(key, x.to(devices[layer]))

        def on_devices(_: int, sequence: Sequence) -> Sequence:
            archives = tuple(
                tuple(x.map(partial(moved, layer=n)) for x in own) for n, own in enumerate(sequence.archives)
            )
            return replace(
                sequence,
                constants=tuple(map(moved, sequence.constants, range(len(devices)))),
                archives=archives,
            )

        return self.mapped(on_devices).sharing_archives()

    def mapped(self, change: Callable[[int, Sequence], Sequence]) -> "Batch":
        """With `change(index, sequence)` for each sequence, those of the snapshots too."""
        boundaries = tuple(Boundary(at, own and own.mapped(change)) for at, own in self.boundaries)
        return replace(
            self.with_sequences([change(*pair) for pair in enumerate(self.sequences)]), boundaries=boundaries
        )

    def with_snapshots(self) -> list["Batch"]:
        return [self, *(snapshot for _, snapshot in self.boundaries if snapshot is not None)]

    def tensors(self) -> Iterator[Tensor]:
        """Every tensor that this batch keeps alive, but for a codec's fitted weights."""
        for pages in self.pool.layers.values():
            yield from pages.tensors()
        for sequence in (sequence for batch in self.with_snapshots() for sequence in batch.sequences):
            yield from sequence.constants
            yield from (x for own in sequence.archives for archive in own for x in archive.tensors.values())
        for metadata in self.metadata:
            yield from metadata.tensors()

    def _truncated(self, column: int, keeps_pages: bool = False) -> "Batch":
        lengths, real = self.lengths_at(column), None if self.real is None else self.real[:, :column]
        batch = self
        if not keeps_pages:
            batch = self.with_sequences(
                [one.truncated(n) for one, n in zip(self.sequences, lengths, strict=True)]
            )
        return replace(batch, lengths=lengths, columns=column, real=real, boundaries=(), room=0)

    def _last_review(self) -> int:
        """A column at or after the one at which any sequence was last reviewed."""
        reviewed = np.array([max(sequence.reviewed) for sequence in self.sequences])
        return self.columns - int((self.lengths - reviewed).min())

    def _room(self) -> int:
        """The tokens that every row can take in pages that no other sequence lists."""
        table, stored = self.tables(PAGE)
        counts = self.pool.allocator.counts()[np.arange(table.shape[1])[:, None, None], table]
        start = np.arange(table.shape[-1]) * PAGE
        unusable = ((table == NO_PAGE) | (counts > 1)) & (start + PAGE > stored[..., None])
        return int((np.where(unusable, start, table.shape[-1] * PAGE).min(-1) - stored).min())
