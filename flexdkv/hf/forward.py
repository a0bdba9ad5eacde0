"""The patched decoder's forward: checks the call, and picks the pass that serves it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from flexdkv.hf import graph
from flexdkv.hf.cache import PackedCache
from flexdkv.hf.checks import check_call, check_continues, refuse_gradient
from flexdkv.hf.chunking import StopPass
from flexdkv.hf.coding import code_aged_tokens
from flexdkv.hf.decode import Append
from flexdkv.hf.engine import Engine
from flexdkv.hf.origin import sample_context
from flexdkv.hf.overrides import stock
from flexdkv.hf.prefill import DensePass, LaterTurn, Prefill
from flexdkv.hf.routing import no_mask
from flexdkv.hf.tokens import Tokens
from flexdkv.methods.seams import LayerPrompt
from flexdkv.pool.attention import Step
from flexdkv.pool.compiling import compile_settings
from flexdkv.pool.dense import Scoring


def decoder_forward(
    decoder: Any,
    input_ids: Tensor | None = None,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    **kwargs: Any,
) -> Any:
    cache = kwargs.pop("past_key_values", cache)
    use_cache = decoder.config.use_cache if use_cache is None else use_cache
    if decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled():
        if cache is not None:
            raise ValueError("gradient checkpointing runs each layer twice, so it cannot fill a cache")
        use_cache = False  # as transformers does
    if cache is None and not use_cache:  # with no cache there is nothing to prune
        given = {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "position_ids": position_ids}
        return stock(decoder, "forward")(attention_mask=attention_mask, use_cache=False, **given, **kwargs)

    inputs = inputs_embeds if input_ids is None else input_ids
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    tokens = Tokens(inputs, attention_mask, position_ids)
    return_dict = kwargs.pop("return_dict", None)
    if not torch.compiler.is_compiling():
        output = _forward(decoder, cache, tokens, kwargs)
    elif isinstance(cache, PackedCache) and cache.origin is decoder.flexdkv.origin and cache.is_traceable():
        cache.enter_traced(tokens.length)
        with torch.no_grad():
            output = _append(decoder, cache, tokens, kwargs)
    else:
        output = _forward_outside_graph(decoder, cache, tokens, kwargs)
    return output.to_tuple() if return_dict is False else output


def layer_forward(
    layer: Any, hidden_states: Tensor, *args: Any, flexdkv_pass: Any = None, **kwargs: Any
) -> Tensor:
    if flexdkv_pass is None:
        return stock(layer, "forward")(hidden_states, *args, **kwargs)
    return flexdkv_pass.run_layer(layer, stock(layer, "forward"), hidden_states, kwargs)


def as_packed(cache: Any) -> PackedCache:
    if cache is None:
        return PackedCache()
    if type(cache) is DynamicCache and not cache.get_seq_length() and not cache.offloading:
        # Callers keep the object that they passed and expect it to fill, so it becomes a PackedCache.
        vars(cache).clear()
        cache.__class__ = PackedCache  # type: ignore[assignment]
        PackedCache.__init__(cache)  # type: ignore[arg-type]
    if not isinstance(cache, PackedCache):
        raise ValueError(
            f"a patched model cannot prune this {type(cache).__name__}: pass no cache, an empty DynamicCache, "
            "or a PackedCache from flexdkv.prefill"
        )
    return cache


def _forward(decoder: Any, cache: Any, tokens: Tokens, kwargs: dict[str, Any]) -> Any:
    cache = as_packed(cache)
    check_call(decoder, tokens, kwargs)
    wants_grad, differentiable = torch.is_grad_enabled(), not cache.layouts
    with cache.exclusive(), compile_settings():
        if cache.layouts and cache.origin is not decoder.flexdkv.origin:
            _take_over(decoder, cache)
        if cache.request and cache.get_seq_length() < cache.request.prompt_end:
            return _run_prompt(decoder, cache, tokens, kwargs)
        with torch.set_grad_enabled(wants_grad and differentiable):
            output = _run(decoder, cache, tokens, kwargs, is_turn=cache.request is None)
    if wants_grad and not differentiable:
        output.last_hidden_state.requires_grad_().register_hook(refuse_gradient)
    return output


_forward_outside_graph = torch.compiler.disable(
    _forward,
    reason="flexdkv must prepare this cache on the host: get it from flexdkv.prefill and call "
    "cache.reserve(tokens) before a fullgraph=True step",
)


def _run_prompt(decoder: Any, cache: PackedCache, tokens: Tokens, kwargs: dict[str, Any]) -> Any:
    """`generate`'s first pass. Beams arrive as copies of one prompt, and drafts may follow the prompt."""
    assert cache.request is not None
    seen, copies = cache.get_seq_length(), cache.request.copies
    if seen and tokens.length >= cache.request.prompt_end:  # assisted decoding sends cached tokens again
        positions = tokens.position_ids
        if positions is not None and not positions[..., 0].any():
            tokens = tokens.columns(seen, tokens.length)
    if cache.batch_size == len(tokens.inputs):
        copies = 1
    boundary = cache.request.prompt_end - seen
    output = _run(decoder, cache, tokens.every(copies).columns(0, boundary), kwargs, is_turn=True)
    if copies > 1:
        cache.batch_repeat_interleave(copies)
        # `generate` reads only the last token's state, unless it was asked for more.
        kept = slice(None) if output.hidden_states else slice(-1, None)
        _combine_states(output, lambda x: x[:, kept].repeat_interleave(copies, 0))
    if tokens.length > boundary:
        drafts = _run(decoder, cache, tokens.columns(boundary, tokens.length), kwargs, is_turn=False)
        _combine_states(output, lambda *parts: torch.cat(parts, 1), drafts)
    return output


def _run(decoder: Any, cache: PackedCache, tokens: Tokens, kwargs: dict[str, Any], *, is_turn: bool) -> Any:
    engine: Engine = decoder.flexdkv
    check_continues(cache, tokens, is_turn=is_turn)
    if cache.layouts:
        code_aged_tokens(engine, cache)
    if not cache.layouts or (is_turn and engine.selector.prunes_turn(tokens.length)):
        return _prune_turn(decoder, cache, tokens, kwargs)
    cache.make_room(tokens.length)
    if tokens.length == 1 and _can_replay(decoder, cache, tokens, kwargs):
        output = _replay(decoder, cache, tokens, kwargs)
    else:
        output = _append(decoder, cache, tokens, kwargs)
    cache.record(tokens.length, tokens.attention_mask)
    return output


def _prune_turn(decoder: Any, cache: PackedCache, tokens: Tokens, kwargs: dict[str, Any]) -> Any:
    engine: Engine = decoder.flexdkv
    real, chunk = tokens.real(), cache.request and cache.request.chunk
    with cache.rewriting():
        first = not cache.layouts
        if first:
            cache.begin(engine.origin, len(real), real.device)
        step = Step.of(cache.position, real)
        if first:
            lengths = real.sum(1).tolist()
            selectors = engine.selector.for_prompts(
                lengths, lambda *call: _preview(decoder, tokens, step, *call)
            )
            turn = Prefill(engine, cache, real, selectors, chunk)
        else:
            turn = LaterTurn(engine, cache, real, step, chunk)
        output = _call_decoder(decoder, tokens, step, turn, kwargs, cache)
        turn.finish()
        cache.finish_turn(step, tokens.attention_mask, pruned=turn.pruned)
    return output


def _append(decoder: Any, cache: PackedCache, tokens: Tokens, kwargs: dict[str, Any]) -> Any:
    step = Step.of(cache.position, tokens.real().to(cache.position.device))
    if not torch.compiler.is_compiling():
        step = step.marked()
    output = _call_decoder(decoder, tokens, step, Append(decoder.flexdkv, cache, step), kwargs, cache)
    cache.advance(step)  # last, so that an interrupted pass leaves the cache as it was
    return output


def _call_decoder(
    decoder: Any,
    tokens: Tokens,
    step: Step,
    flexdkv_pass: Any,
    kwargs: dict[str, Any],
    cache: PackedCache | None,
) -> Any:
    """The model's own forward, with no cache or mask of its own: its layers go through `flexdkv_pass`."""
    positions = step.position if tokens.position_ids is None else tokens.position_ids
    if positions.ndim == 2:  # one dtype and memory layout, whoever made them
        positions = (
            positions.expand(len(tokens.inputs), -1).long().clone(memory_format=torch.contiguous_format)
        )
    output = stock(decoder, "forward")(
        **{"input_ids" if tokens.inputs.ndim == 2 else "inputs_embeds": tokens.inputs},
        attention_mask=no_mask(tokens.inputs.device),
        position_ids=positions,
        use_cache=False,
        return_dict=True,
        flexdkv_pass=flexdkv_pass,
        **kwargs,
    )
    return type(output)(**{**output, "cache": cache})


def _can_replay(decoder: Any, cache: PackedCache, tokens: Tokens, kwargs: dict[str, Any]) -> bool:
    """Only within one `generate` call: between calls, adapters, hooks or weights may change."""
    engine: Engine = decoder.flexdkv
    wants_more = decoder.config.output_hidden_states or any(
        x is not None and x is not False for x in kwargs.values()
    )
    if (
        cache.request is None
        or wants_more
        or not (engine.compile and engine.whole_layers and graph.on_gpu(tokens))
    ):
        return False
    return cache.graph is not None or graph.is_capturable(decoder)


def _replay(decoder: Any, cache: PackedCache, tokens: Tokens, kwargs: dict[str, Any]) -> Any:
    tokens = tokens._replace(attention_mask=tokens.real())
    key = graph.graph_key(tokens), cache.graph_key()
    if cache.graph is None or cache.graph.key != key:
        cache.graph = graph.StepGraph(key, tokens)
    hidden = cache.graph.run(lambda fixed: _append(decoder, cache, fixed, kwargs).last_hidden_state, tokens)
    return BaseModelOutputWithPast(last_hidden_state=hidden, cache=cache)


def _preview(
    decoder: Any, tokens: Tokens, step: Step, visit: Callable[[int, LayerPrompt], None], layers: int
) -> None:
    class Looking(DensePass):
        def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
            for sequence, prompt in self.prompts(module.layer_idx, q, k, v, scoring).items():
                visit(sequence, prompt)
            if module.layer_idx + 1 >= layers:
                raise StopPass
            return super().attend(module, q, k, v, scoring)

    with torch.no_grad(), contextlib.suppress(StopPass):
        _call_decoder(decoder, tokens, step, Looking(tokens.real()), {}, None)


def _take_over(decoder: Any, cache: PackedCache) -> None:
    """Accept a cache that was loaded, or made under an earlier `patch`."""
    assert cache.origin is not None
    if reason := decoder.flexdkv.origin.misfit(cache.origin):
        raise ValueError(reason)
    sample = sample_context(decoder)
    cache.layouts[0].state().check_dtype(sample[0][1].dtype)
    cache.move([k.device for k, _ in sample])
    cache.origin = decoder.flexdkv.origin


def _combine_states(output: Any, combine: Callable[..., Tensor], *others: Any) -> None:
    outputs = (output, *others)
    output.last_hidden_state = combine(*(x.last_hidden_state for x in outputs))
    if output.hidden_states:
        layers = zip(*(x.hidden_states for x in outputs), strict=True)
        output.hidden_states = tuple(None if parts[0] is None else combine(*parts) for parts in layers)
