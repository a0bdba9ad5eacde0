"""The patched decoder's forward: checks the call, and hands it to the runner."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from flexdkv.cache.metadata import PagedLayer
from flexdkv.engine.extend import run_paged_layer
from flexdkv.engine.runner import Runner
from flexdkv.engine.tokens import RunLayer, Tokens
from flexdkv.hf.adoption import adopt
from flexdkv.hf.cache import PackedCache
from flexdkv.hf.checks import check_call, real_tokens, refuse_gradient
from flexdkv.hf.decoder import DecoderCall
from flexdkv.hf.private import stock
from flexdkv.torch_private import assert_on_device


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
    return_dict = kwargs.pop("return_dict", None)
    if not torch.compiler.is_dynamo_compiling():
        forward = _forward
    elif _can_be_traced(decoder, cache):
        forward = _forward_in_users_graph
    else:
        forward = _forward_outside_graph
    output = forward(decoder, cache, inputs, attention_mask, position_ids, kwargs)
    return output.to_tuple() if return_dict is False else output


def layer_forward(
    layer: Any, hidden_states: Tensor, *args: Any, flexdkv_run_layer: RunLayer | None = None, **kwargs: Any
) -> Tensor:
    if flexdkv_run_layer is None:
        return stock(layer, "forward")(hidden_states, *args, **kwargs)
    if any(x is not None for x in args):
        raise ValueError(
            f"{type(layer).__name__} is not supported: it takes inputs of its own for each token"
        )
    return flexdkv_run_layer(layer, stock(layer, "forward"), hidden_states, kwargs)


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


def _forward(
    decoder: Any, cache: Any, inputs: Tensor, mask: Any, position_ids: Tensor | None, kwargs: dict[str, Any]
) -> Any:
    cache, runner, wants_grad = as_packed(cache), decoder.flexdkv.runner, torch.is_grad_enabled()
    check_call(decoder, inputs, mask, kwargs)
    with cache.exclusive():
        differentiable, request, seen = cache.batch is None, cache.request, cache.get_seq_length()
        if not differentiable and cache.patch_key is not decoder.flexdkv.key:
            adopt(decoder, cache)
        cache.patch_key = decoder.flexdkv.key
        call = DecoderCall(decoder, kwargs, request.memo if request else {})
        if request and seen < request.prompt_end:
            output = _run_prompt(runner, cache, call, inputs, mask, position_ids)
        else:
            tokens = Tokens(
                inputs, real_tokens(cache, inputs, mask, checks_past=request is None), position_ids
            )
            with torch.set_grad_enabled(wants_grad and differentiable):
                output = runner.forward(cache, call, tokens, is_turn=request is None and tokens.length > 1)
    if wants_grad and not differentiable:
        output.last_hidden_state.requires_grad_().register_hook(refuse_gradient)
    return type(output)(**{**output, "cache": cache})


_forward_outside_graph = torch.compiler.disable(
    _forward,
    reason="flexdkv must prepare this cache on the host: get it from flexdkv.prefill and call "
    "cache.reserve(tokens) before a fullgraph=True step",
)


def _run_prompt(
    runner: Runner,
    cache: PackedCache,
    call: DecoderCall,
    inputs: Tensor,
    mask: Any,
    position_ids: Tensor | None,
) -> Any:
    """`generate`'s first pass. Beams arrive as copies of one prompt, and drafts may follow the prompt."""
    assert cache.request is not None
    seen, copies, everything = cache.get_seq_length(), cache.request.copies, slice(None)
    is_whole_prompt = seen and inputs.shape[1] >= cache.request.prompt_end
    if is_whole_prompt and position_ids is not None and not position_ids[..., 0].any():
        inputs, position_ids = inputs[:, seen:], position_ids[..., seen:]  # assisted decoding resends them
    if cache.batch_size == len(inputs):
        copies = 1
    elif copies > 1 and not call.may_split(rows=True):
        cache.batch_repeat_interleave(copies)
        copies = 1
    real = real_tokens(cache, inputs[::copies], None if mask is None else mask[::copies], checks_past=True)
    tokens, boundary = (
        Tokens(inputs, np.repeat(real, copies, 0), position_ids),
        cache.request.prompt_end - seen,
    )
    output = runner.forward(
        cache, call, tokens.part(slice(None, None, copies), slice(boundary)), is_turn=True
    )
    if copies > 1:
        cache.batch_repeat_interleave(copies)
        # `generate` reads only the last token's state, unless it was asked for more.
        kept = everything if output.hidden_states else slice(-1, None)
        _combine_states(output, lambda x: x[:, kept].repeat_interleave(copies, 0))
    if tokens.length > boundary:
        drafts = runner.forward(cache, call, tokens.part(everything, slice(boundary, None)), is_turn=False)
        _combine_states(output, lambda *parts: torch.cat(parts, 1), drafts)
    return output


def _combine_states(output: Any, combine: Any, *others: Any) -> None:
    outputs = (output, *others)
    output.last_hidden_state = combine(*(x.last_hidden_state for x in outputs))
    if output.hidden_states:
        layers = zip(*(x.hidden_states for x in outputs), strict=True)
        output.hidden_states = tuple(None if parts[0] is None else combine(*parts) for parts in layers)


def _can_be_traced(decoder: Any, cache: Any) -> bool:
    """Whether a pass needs nothing from the host, so that it can join a user's graph."""
    if not isinstance(cache, PackedCache) or cache.patch_key is not decoder.flexdkv.key:
        return False
    return cache.reservation is not None and cache.request is None and cache.reservation.holds_all_tokens


@torch.no_grad()
def _forward_in_users_graph(
    decoder: Any, cache: Any, inputs: Tensor, mask: Any, position_ids: Tensor | None, kwargs: dict[str, Any]
) -> Any:
    pool, metadata, _, lengths, room = cache.reservation
    length, cache.was_traced = inputs.shape[1], True
    assert_on_device(room[0] >= length, "PackedCache is full: call cache.reserve(tokens) first")
    real = lengths.new_ones(inputs.shape[:2]) if mask is None else (mask[:, -length:] != 0).to(lengths)
    positions = torch.where(real > 0, lengths[:, None] + real.cumsum(1) - 1, -1).int()

    def run_layer(layer: Any, forward: Any, hidden: Tensor, layer_kwargs: dict[str, Any]) -> Tensor:
        index = layer.self_attn.layer_idx
        paged = PagedLayer(pool.format, pool.layers[index], metadata[index])
        return run_paged_layer(forward, paged, positions, hidden, layer_kwargs)[0]

    output = DecoderCall(decoder, kwargs, {}).run(inputs, position_ids, positions, run_layer)
    lengths += real.sum(1, dtype=torch.int32)
    room -= length
    return type(output)(**{**output, "cache": cache})
