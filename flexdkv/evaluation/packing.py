"""Caches from a recorded context, so that one dense prefill serves many methods."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from flexdkv.hf.cache import PackedCache
from flexdkv.hf.context import Context
from flexdkv.hf.engine import Engine
from flexdkv.hf.patching import engine_of
from flexdkv.hf.prefill import Prefill
from flexdkv.hf.support import input_device
from flexdkv.methods.distance import ByDistance
from flexdkv.methods.seams import LayerPrompt, Selector
from flexdkv.pattern import Pattern
from flexdkv.pool.attention import Step
from flexdkv.pool.compiling import compile_settings
from flexdkv.pool.dense import Scoring


def pack_context(model: nn.Module, context: Context, patterns: Sequence[Pattern]) -> PackedCache:
    """A cache with one sequence for each pattern, all from one recorded context."""
    engine = engine_of(model)
    selectors = [
        ByDistance(pattern).for_model(engine.origin.architecture, engine.origin.heads) for pattern in patterns
    ]
    return _pack_recorded(model, context, [k for k, _ in context], selectors)  # patterns look at no query


def pack_by_method(model: nn.Module, context: Context, queries: Sequence[Tensor]) -> PackedCache:
    """What `prefill` would give, from a recorded context, for a method that does not shorten the prefill."""

    def preview(visit: Callable[[int, LayerPrompt], None], layers: int) -> None:
        for layer, (k, v) in enumerate(context[:layers]):
            visit(0, LayerPrompt(layer, queries[layer][0], k[0], v[0], _scoring(engine_of(model), layer)))

    selectors = engine_of(model).selector.for_prompts([context[0][0].shape[2]], preview)
    return _pack_recorded(model, context, queries, selectors)


def _pack_recorded(
    model: nn.Module, context: Context, queries: Sequence[Tensor], selectors: Sequence[Selector]
) -> PackedCache:
    engine, cache = engine_of(model), PackedCache()
    real = torch.ones(len(selectors), context[0][0].shape[2], dtype=torch.bool, device=input_device(model))
    with cache.exclusive(), compile_settings():
        cache.begin(engine.origin, len(selectors), real.device)
        turn = Prefill(engine, cache, real, list(selectors))
        for layer, (q, (k, v)) in enumerate(zip(queries, context, strict=True)):
            turn.store(layer, q, k, v, _scoring(engine, layer))
        turn.finish()
        cache.finish_turn(Step.of(cache.position, real), None, pruned=turn.pruned)
    return cache


def _scoring(engine: Engine, layer: int) -> Scoring:
    """For recorded queries, which are already scaled."""
    return Scoring(1.0, engine.softcap, engine.origin.architecture.windows[layer])
