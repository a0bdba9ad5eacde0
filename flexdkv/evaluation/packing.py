"""Caches from a recorded context, so that one dense prefill serves many methods."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from flexdkv.attention.dense import Scoring
from flexdkv.cache.turn import empty_batch
from flexdkv.engine.prefill import Prefill
from flexdkv.engine.settings import Settings
from flexdkv.hf.cache import PackedCache
from flexdkv.hf.context import Context
from flexdkv.hf.patching import settings_of
from flexdkv.hf.routing import find_decoder
from flexdkv.methods.distance import ByDistance
from flexdkv.methods.seams import LayerPrompt, Prompt, Selector
from flexdkv.pattern import Pattern


def pack_context(model: nn.Module, context: Context, patterns: Sequence[Pattern]) -> PackedCache:
    """A cache with one sequence for each pattern, all from one recorded context."""
    settings = settings_of(model)
    selectors = [
        ByDistance(pattern).for_model(settings.origin.architecture, settings.origin.heads)
        for pattern in patterns
    ]
    return _pack_recorded(model, context, [k for k, _ in context], selectors)  # patterns look at no query


def pack_by_method(
    model: nn.Module, ids: list[int], context: Context, queries: Sequence[Tensor]
) -> PackedCache:
    """What `prefill` would give, from a recorded context, for a method that does not shorten the prefill."""

    def preview(visit: Callable[[int, LayerPrompt], None], layers: int) -> None:
        for layer, (k, v) in enumerate(context[:layers]):
            visit(0, LayerPrompt(layer, queries[layer][0], k[0], v[0], _scoring(settings_of(model), layer)))

    storage, selectors = settings_of(model).selector.plan([Prompt(len(ids), torch.tensor(ids))], preview)
    return _pack_recorded(model, context, queries, selectors, storage)


def _pack_recorded(
    model: nn.Module,
    context: Context,
    queries: Sequence[Tensor],
    selectors: Sequence[Selector],
    storage: str | None = None,
) -> PackedCache:
    settings, cache = settings_of(model).storing(storage), PackedCache()
    real = np.ones((len(selectors), context[0][0].shape[2]), bool)
    with cache.exclusive():
        turn = Prefill(settings, empty_batch(settings.new_pool(), len(selectors)), real, list(selectors))
        for layer, (q, (k, v)) in enumerate(zip(queries, context, strict=True)):
            turn.store(layer, q, k, v, _scoring(settings, layer))
        cache.batch, cache.origin, cache.patch_key = (
            turn.finish(),
            settings.origin,
            find_decoder(model).flexdkv.key,
        )
    return cache


def _scoring(settings: Settings, layer: int) -> Scoring:
    """For recorded queries, which are already scaled."""
    return Scoring(1.0, settings.softcap, settings.origin.architecture.windows[layer])
