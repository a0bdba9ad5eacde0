"""Picks the pass that serves a call, runs it, and commits its result to the cache."""

import operator
from dataclasses import replace
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from flexdkv import devices
from flexdkv.cache.batch import Batch
from flexdkv.cache.origin import Origin
from flexdkv.cache.pages import PAGE
from flexdkv.cache.pool import Pool
from flexdkv.cache.turn import empty_batch
from flexdkv.engine import cuda_graphs
from flexdkv.engine.eviction import code_aged_tokens, rank_again
from flexdkv.engine.extend import Extend
from flexdkv.engine.prefill import LaterTurn, Prefill, preview
from flexdkv.engine.replay import Recording
from flexdkv.engine.settings import Settings
from flexdkv.engine.tokens import Decoder, Tokens

_MOST_TOKENS_RESERVED = 1024  # for an answer, since `max_new_tokens` is often far more than it takes


class Request(NamedTuple):
    """What `generate` knows and a single forward pass cannot tell."""

    prompt_end: int  # tokens past this column are answers or drafts
    copies: int  # beams or samples per prompt
    chunk: int | None  # prefill_chunk_size
    new_tokens: int
    is_private: bool  # the caller never sees the cache
    memo: dict[str, Any]  # for what the adapter finds out about the model once a call


class Cache(Protocol):
    batch: Batch | None  # assigning this commits a change
    origin: Origin | None
    request: Request | None


class Runner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.graphs = cuda_graphs.CudaGraphs()
        self.adopted: WeakSet[Pool] = (
            WeakSet()
        )  # loaded, and found to be this model's, so its forks check less
        self._last_pool: Pool | None = None  # on a GPU, that of the last private cache, with its CUDA graphs
        self._recordings: WeakKeyDictionary[Pool, tuple[object, list[Any], dict[int, Recording]]] = (
            WeakKeyDictionary()
        )

    def __reduce__(self) -> Any:
        return Runner, (self.settings,)

    def forward(self, cache: Cache, decoder: Decoder, tokens: Tokens, *, is_turn: bool) -> Any:
        """The decoder's output for `tokens`, which join the cache. A turn is a prompt, not an answer or a draft."""
        if cache.batch is None:
            return self._prefill(cache, decoder, tokens)
        assert cache.origin is not None
        codec = self.settings.codec_for(cache.origin)
        self._set_spare_pages(cache.batch.pool, cache.request, len(tokens.real))

        # Each of these steps leaves a cache that is whole, and holds the same tokens or fewer.
        if codec is not None:
            cache.batch, changed = code_aged_tokens(cache.batch, codec)
        else:
            cache.batch, changed = rank_again(cache.batch, self.settings.selector, is_turn=is_turn)
        if changed and not cache.batch.pool.is_reused:
            cache.batch = cache.batch.compacted()

        if is_turn and self.settings.selector.prunes_turn(tokens.length):
            chunk = cache.request.chunk if cache.request else None
            turn = LaterTurn(self.settings, codec, cache.batch, tokens, decoder, chunk)
            output = decoder.run(tokens.inputs, tokens.position_ids, turn.positions, turn.run_layer)
            cache.batch = turn.finish()
            return output

        batch = cache.batch = cache.batch.reserved(tokens.length, ahead=PAGE - 1)
        positions = tokens.positions(batch.lengths)
        output = self.graphs.replay(self.settings, codec, batch, decoder, tokens, positions)
        if output is None:
            step = Extend(
                self.settings,
                codec,
                batch,
                batch.metadata,
                positions,
                self._recordings_for(batch, decoder, tokens),
            )
            output = decoder.run(tokens.inputs, tokens.position_ids, positions, step.run_layer)
        cache.batch = batch.advanced(tokens.real, is_turn=is_turn)
        return output

    def _recordings_for(self, batch: Batch, decoder: Decoder, tokens: Tokens) -> dict[int, Recording] | None:
        """The layers' compiled calls of the last step, if this step is on the same pages and weights."""
        if tokens.length > 1 or not self.settings.compile or devices.card_of(tokens.inputs.device):
            return None
        if (signature := decoder.signature()) is None:
            return None
        held = [batch.metadata, *batch.pool.layers.values()]
        last_signature, last_held, recordings = self._recordings.get(batch.pool, (None, [], {}))
        if signature != last_signature or not all(map(operator.is_, held, last_held)):
            recordings = {}
            self._recordings[batch.pool] = signature, held, recordings
        return recordings

    def _prefill(self, cache: Cache, decoder: Decoder, tokens: Tokens) -> Any:
        settings, request, size = self.settings, cache.request, len(tokens.real)
        is_private = request is not None and request.is_private
        positions = tokens.positions(np.zeros(size, np.int64))
        selectors = settings.selector.for_prompts(
            tokens.real.sum(1).tolist(),
            lambda visit, layers: preview(decoder, tokens, positions, visit, layers),
        )
        batch = self._empty_batch(size, reused=is_private and cuda_graphs.on_gpu(settings, tokens))
        self._set_spare_pages(batch.pool, request, size)
        turn = Prefill(settings, batch, tokens.real, selectors, decoder, request.chunk if request else None)
        output = decoder.run(tokens.inputs, tokens.position_ids, positions, turn.run_layer)
        cache.origin = settings.origin if is_private else replace(settings.origin, model=decoder.identity())
        cache.batch = turn.finish()
        return output

    def _empty_batch(self, size: int, *, reused: bool) -> Batch:
        """A pool that a caller can see is its cache's own, so that `nbytes` is that cache's alone."""
        pool = self.settings.new_pool()
        with self.graphs.lock:
            if reused:
                if self._last_pool is None or not self._last_pool.allocator.is_idle:
                    self._last_pool, pool.is_reused = pool, True
                pool = self._last_pool
            return empty_batch(pool, size)

    @staticmethod
    def _set_spare_pages(pool: Pool, request: Request | None, sequences: int) -> None:
        """Enough for the answer, or for a fork's first question, without moving a GPU's pool."""
        tokens = min(request.new_tokens, _MOST_TOKENS_RESERVED) if request else 0
        pool.spare_pages = sequences * pool.heads * (3 + tokens // PAGE)
