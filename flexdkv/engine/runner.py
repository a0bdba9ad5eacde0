"""Picks the pass that serves a call, runs it, and commits its result to the cache."""

import operator
import threading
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
from flexdkv.engine.replay import Recordings
from flexdkv.engine.settings import Settings
from flexdkv.engine.tokens import Decoder, Tokens
from flexdkv.methods.seams import Codec, Prompt

_MOST_TOKENS_RESERVED = 1024  # for an answer, since `max_new_tokens` is often far more than it takes


class Request(NamedTuple):
    """What `generate` knows and a single forward pass cannot tell."""

    prompt_end: int  # tokens past this column are answers or drafts
    copies: int  # beams or samples per prompt
    chunk: int | None  # prefill_chunk_size
    new_tokens: int
    is_private: bool  # the caller never sees the cache
    memo: dict[str, Any]  # what the adapter finds out about the model, which must not change during the call


class Cache(Protocol):
    batch: Batch | None  # assigning this commits a change
    origin: Origin | None
    request: Request | None
    pin: int | None  # for the first turn


class Runner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.graphs = cuda_graphs.CudaGraphs()
        self.adopted: WeakSet[Pool] = WeakSet()  # loaded and checked in full, so that their forks need not be
        # On a GPU, the pool of the last private cache, which keeps its CUDA graphs alive.
        self._last_pool: Pool | None = None
        self._last_pool_lock = threading.Lock()
        self._recordings: WeakKeyDictionary[Pool, tuple[object, list[Any], Recordings]] = WeakKeyDictionary()

    def __reduce__(self) -> Any:
        return Runner, (self.settings,)

    def forward(self, cache: Cache, decoder: Decoder, tokens: Tokens, *, is_turn: bool) -> Any:
        """The decoder's output for `tokens`, which join the cache. A turn is a prompt, not an answer or a draft."""
        if cache.batch is None:
            return self._prefill(cache, decoder, tokens)
        assert cache.origin is not None
        codec = self.settings.codec_for(cache.origin)
        self._set_spare_pages(cache.batch.pool, cache.request, len(tokens.real))

        # Until `cache.batch` is assigned, an error leaves the cache as it was.
        if codec is not None:
            batch, has_evicted = code_aged_tokens(cache.batch, codec)
        else:
            batch, has_evicted = rank_again(cache.batch, self.settings.selector, tokens.real, is_turn=is_turn)

        if is_turn and self.settings.selector.prunes_turn(tokens.length):
            turn = LaterTurn(
                self.settings, codec, batch, tokens, decoder, cache.request.chunk if cache.request else None
            )
            output = decoder.run(tokens.inputs, tokens.position_ids, turn.positions, turn.run_layer)
            batch = turn.finish()
            del turn
        else:
            batch = batch.reserved(tokens.length, ahead=PAGE - 1)
            output = self._extend(codec, batch, decoder, tokens)
            batch = batch.advanced(tokens.real, is_turn=is_turn)
        cache.batch = batch

        if has_evicted and not batch.pool.is_reused:  # the same tokens, in a smaller pool
            cache.batch = batch = batch.compacted()
            batch.pool.shrink()
        return output

    def _extend(self, codec: Codec | None, batch: Batch, decoder: Decoder, tokens: Tokens) -> Any:
        positions = tokens.positions(batch.lengths)
        if (output := self.graphs.run(self.settings, codec, batch, decoder, tokens, positions)) is not None:
            return output
        step = Extend(
            self.settings,
            codec,
            batch,
            batch.metadata,
            positions,
            self._recordings_for(batch, decoder, tokens),
        )
        return decoder.run(tokens.inputs, tokens.position_ids, positions, step.run_layer)

    def _recordings_for(self, batch: Batch, decoder: Decoder, tokens: Tokens) -> Recordings | None:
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
        ids = tokens.inputs.cpu() if tokens.inputs.ndim == 2 else None
        storage, selectors = settings.selector.plan(
            [
                Prompt(int(real.sum()), None if ids is None else ids[index][real], cache.pin)
                for index, real in enumerate(tokens.real)
            ],
            lambda visit, layers: preview(decoder, tokens, positions, visit, layers),
        )
        settings = settings.storing(storage)
        batch = self._empty_batch(settings, size, reused=is_private and cuda_graphs.on_gpu(settings, tokens))
        self._set_spare_pages(batch.pool, request, size * (request.copies if request else 1))
        turn = Prefill(settings, batch, tokens.real, selectors, decoder, request.chunk if request else None)
        output = decoder.run(tokens.inputs, tokens.position_ids, positions, turn.run_layer)
        cache.origin = settings.origin if is_private else replace(settings.origin, model=decoder.identity())
        cache.batch = turn.finish()
        return output

    def _empty_batch(self, settings: Settings, size: int, *, reused: bool) -> Batch:
        """A pool that a caller can see is its cache's own, so that `nbytes` is that cache's alone."""
        pool = settings.new_pool()
        with self._last_pool_lock:
            if reused:
                last = self._last_pool
                if last is None or last.format != pool.format or not last.allocator.is_idle:
                    last, pool.is_reused = pool, True
                pool = self._last_pool = last
            return empty_batch(pool, size)

    @staticmethod
    def _set_spare_pages(pool: Pool, request: Request | None, sequences: int) -> None:
        """Enough for the answer, or for a fork's first question, without moving a GPU's pool."""
        tokens = min(request.new_tokens, _MOST_TOKENS_RESERVED) if request else 0
        pool.spare_pages = sequences * pool.heads * (3 + tokens // PAGE)
