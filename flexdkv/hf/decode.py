"""The pass that appends tokens to the pool: a question, a draft or one decoded token."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import Unsupported

from flexdkv.hf.cache import PackedCache
from flexdkv.hf.engine import Engine
from flexdkv.hf.linear import RowProducts
from flexdkv.hf.reading import Reading
from flexdkv.hf.tokens import along_tokens
from flexdkv.pool.attention import Step, attend
from flexdkv.pool.compiling import kernel, per_sequence
from flexdkv.pool.dense import Scoring
from flexdkv.pool.layout import LayerState

# Tokens. From here on, torch's fused CPU kernel outruns its FlexAttention template by more than a copy costs.
_LONG_CPU_TURN = 32


class Append:
    def __init__(self, engine: Engine, cache: PackedCache, step: Step) -> None:
        self.engine, self.cache, self.step = engine, cache, step
        batch, length = step.position.shape
        # A reader picks for one query, so several new tokens read everything.
        readers = [engine.codec.reader() for _ in range(batch)] if engine.codec and length == 1 else None
        self.reading = Reading(engine, readers)

    def run_layer(
        self, layer: Any, forward: Callable[..., Tensor], hidden: Tensor, kwargs: dict[str, Any]
    ) -> Tensor:
        index = layer.self_attn.layer_idx
        layout = self.cache.layouts[index]
        if torch.compiler.is_compiling():  # inside a user's graph
            return _run_layer(layer, layout.state(), self.step, hidden, kwargs)[0]
        state = self.reading.open(layout, index)
        hidden, q = self._run_whole(layer, state, hidden, kwargs) or _with_attention(
            forward, partial(attend_to_pool, self.engine, state, self.step), hidden, kwargs
        )
        self.reading.close(layout, index, state, q)
        return hidden

    def _run_whole(
        self, layer: Any, state: LayerState, hidden: Tensor, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor] | None:
        """The layer as one graph, where that pays and is possible. Longer inputs are bound by their products."""
        engine, device_type = self.engine, hidden.device.type
        if hidden.shape[1] > 1 or not (engine.whole_layers and engine.compiles(device_type)):
            return None
        if len(hidden) > 1:
            along_tokens(kwargs, lambda x, _: per_sequence(x))
            per_sequence(hidden)
        try:
            return kernel(_run_layer, device_type)(layer, state, self.step, hidden, kwargs)
        except Unsupported as error:  # raised while tracing, so nothing has run
            engine.whole_layers = False
            warnings.warn(
                f"torch.compile cannot trace {type(layer).__name__} ({str(error).splitlines()[0]}), so flexdkv "
                "compiles only its attention. Results are the same, but decoding is slower.",
                stacklevel=2,
            )
            return None


def attend_to_pool(
    engine: Engine, state: LayerState, step: Step, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
) -> Tensor:
    """`attend` as a graph of its own, which serves any number of tokens."""
    state.check_dtype(k.dtype)
    step = Step(*(x.to(q.device) for x in step)).marked()
    if not engine.compiles(q.device.type) or (q.is_cpu and q.shape[2] >= _LONG_CPU_TURN):
        return attend(state, step, q, k, v, scoring)
    # One memory layout for every model and length.
    q, k, v = (per_sequence(x.transpose(1, 2).contiguous(), 1) for x in (q, k, v))
    return kernel(_attend_token_major, q.device.type)(state, step, q, k, v, scoring)


def _attend_token_major(
    state: LayerState, step: Step, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
) -> Tensor:
    return attend(state, step, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scoring)


def _run_layer(
    layer: Any, state: LayerState, step: Step, hidden: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """One decoder layer. Its weights and state are arguments, so one graph serves every layer."""
    with RowProducts():
        return _with_attention(
            partial(type(layer).forward, layer), partial(attend, state, step), hidden, kwargs
        )


def _with_attention(
    forward: Callable[..., Tensor], attention: Callable[..., Tensor], hidden: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """A layer's output, and its queries for a reader."""
    queries = []

    def noting(module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        queries.append(q)
        return attention(q, k, v, scoring)

    return forward(hidden, flexdkv_attend=noting, **kwargs), queries[0]
