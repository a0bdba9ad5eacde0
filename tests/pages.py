"""Looks inside a cache, for the tests of what it holds."""

from collections import Counter

import numpy as np
import torch


def stored(cache, sequence=0):
    """Bool [layers, KV heads, tokens]: which of a sequence's tokens are in pages."""
    own, length = cache.batch.sequences[sequence], cache.batch.lengths[sequence]
    return torch.from_numpy(np.stack([own.stored(layer, length) for layer in range(len(cache))]))


def page_bytes(cache):
    return sum(x.nbytes for pages in cache.batch.pool.layers.values() for x in pages.tensors())


def listed(caches):
    """How many distinct sequences of these caches list each (layer, page)."""
    sequences = {one for cache in caches for batch in cache.batch.with_snapshots() for one in batch.sequences}
    return Counter(
        (layer, page) for x in sequences for layer, own in enumerate(x.table) for page in own[own > 0]
    )


def counted(pool):
    """The same, as the allocator has it."""
    counts = pool.allocator.counts()
    return {(layer, page): counts[layer, page] for layer, page in zip(*counts.nonzero(), strict=True) if page}


def contents(pool, places):
    """The bytes of each (layer, page)."""
    return {
        (layer, page): [
            x[page].contiguous().view(torch.uint8).cpu().numpy().tobytes()
            for x in pool.layers[layer].tensors()
        ]
        for layer, page in places
    }
