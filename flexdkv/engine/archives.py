"""Decodes a codec's archives into scratch pages, for one pass."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexdkv.cache.batch import Batch
from flexdkv.cache.metadata import Metadata, build_metadata
from flexdkv.cache.pages import PAGE, Pages
from flexdkv.engine.compile import run_compiled
from flexdkv.engine.settings import Settings
from flexdkv.methods.seams import Codec
from flexdkv.torch_private import varying


class DecodedArchives:
    def __init__(self, settings: Settings, codec: Codec | None, batch: Batch, *, picking: bool) -> None:
        self.settings, self.codec, self.batch = settings, codec, batch
        self._readers = [codec.reader() for _ in batch.sequences] if codec and picking else []
        self._keys: list[list[Tensor]] = []  # of the last layer decoded, per sequence and archive
        self.metadata: list[Metadata] = []  # which a CUDA graph of this pass must keep alive

    def decode(self, layer: int) -> tuple[Pages, Metadata] | None:
        codec, self._keys = self.codec, []
        if codec is None or not any(x.tokens for one in self.batch.sequences for x in one.archives[layer]):
            return None
        like = self.batch.pool.layers[layer].keys
        compiles = self.settings.compiles(like.device, like.dtype)

        def launch(function: Any, *arguments: Any) -> Any:
            return run_compiled(function, like.device, *arguments) if compiles else function(*arguments)

        decoded = []  # keys and values [heads, n, D] that cover the rows in order
        for index, sequence in enumerate(self.batch.sequences):
            picks = self._readers[index].picks(layer) if self._readers else None
            own = [
                codec.decode(x, layer, picks, launch)
                if x.tokens
                else (like.new_empty(x.heads, 0, like.shape[2]),) * 2
                for x in sequence.archives[layer]
            ]
            self._keys.append([k for k, _ in own])
            decoded += own
        no_page = like.new_zeros(1, *like.shape[1:])
        keys, values = (
            varying(torch.cat([no_page, *(x.reshape(-1, *like.shape[1:]) for x in part)]), 0)
            for part in zip(*decoded, strict=True)
        )
        counts = tuple(k.shape[1] // PAGE for k, _ in decoded for _ in range(len(k)))
        self.metadata.append(_scratch_metadata(counts, like.device))
        return Pages(keys, values), self.metadata[-1]

    def observe(self, layer: int, q: Tensor) -> None:
        """After attention with the queries q [B, Hq, T, D]."""
        for reader, keys, query in zip(self._readers, self._keys, q if self._keys else (), strict=False):
            if len(keys) == 1 and keys[0].numel():
                reader.observe(layer, query[:, 0], keys[0])


@functools.lru_cache(maxsize=256)
def _scratch_metadata(counts: tuple[int, ...], device: torch.device) -> Metadata:
    """For rows of this many pages each, which lie one after another."""
    table = np.zeros((len(counts), max(counts)), np.int32)
    table[np.arange(max(counts)) < np.array(counts)[:, None]] = np.arange(1, sum(counts) + 1)
    return build_metadata(
        table, np.zeros(len(counts)), torch.empty(len(counts), 0, device=device), needs_work=False
    )
