"""Routes a model's attention calls to a function of ours, through transformers' `AttentionInterface`.

The function arrives as a keyword argument of the forward call, so no request state lives on the model,
and a call without it runs the model's own attention.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from flexdkv.attention.dense import Scoring
from flexdkv.engine.tokens import Attend
from flexdkv.hf.private import attention_name, with_attention

_NAME = "flexdkv"
_UNSUPPORTED_INPUTS = {"s_aux": "learned attention sinks", "position_bias": "a position bias"}


def find_decoder(model: nn.Module) -> Any:
    """The text decoder: the module that holds the stack of layers."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else None  # type: ignore[operator]
    layers = getattr(decoder, "layers", None)
    if not layers or not all(hasattr(getattr(layer, "self_attn", None), "config") for layer in layers):
        raise ValueError(
            f"{type(model).__name__} is not supported: flexdkv needs a transformers decoder in which every "
            "layer has self-attention (`layers[i].self_attn`)"
        )
    return decoder


def no_mask(device: torch.device) -> Tensor:
    """Stands in for the attention mask: transformers builds none when given a 4-D one."""
    return torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)


def register() -> None:
    AttentionInterface.register(_NAME, _attention)


def route(decoder: Any) -> None:
    """Point the attention modules, and nothing else that shares their config, at `_attention`."""
    register()
    stock = decoder.layers[0].self_attn.config
    config = with_attention(stock, _NAME)
    config.flexdkv_stock = stock
    for layer in decoder.layers:
        layer.self_attn.config = config


def unroute(decoder: Any) -> None:
    for layer in decoder.layers:
        layer.self_attn.config = layer.self_attn.config.flexdkv_stock


@contextmanager
def routed(decoder: Any) -> Iterator[None]:
    if hasattr(decoder.layers[0].self_attn.config, "flexdkv_stock"):
        yield
        return
    route(decoder)
    try:
        yield
    finally:
        unroute(decoder)


def run_decoder(
    model: nn.Module, input_ids: Tensor, attend: Attend, position_ids: Tensor | None = None
) -> Tensor:
    """The final hidden states [B, T, hidden] with `attend` as every layer's attention, and no cache or mask.

    `attend` finds its layer as `module.layer_idx`. The model may be patched or not.
    """
    decoder = find_decoder(model)
    with routed(decoder):
        return decoder(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=no_mask(input_ids.device),
            use_cache=False,
            flexdkv_attend=attend,
        ).last_hidden_state


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    flexdkv_attend: Attend | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    if flexdkv_attend is None:
        eager = sys.modules[type(module).__module__].eager_attention_forward
        stock = ALL_ATTENTION_FUNCTIONS.get_interface(attention_name(module.config.flexdkv_stock), eager)
        return stock(module, q, k, v, attention_mask, **kwargs)
    for name, meaning in _UNSUPPORTED_INPUTS.items():
        if kwargs.get(name) is not None:
            raise ValueError(f"{type(module).__name__} is not supported: its attention needs {meaning}")
    if attention_mask is not None and attention_mask.numel():
        raise ValueError(f"{type(module).__name__} is not supported: it builds an attention mask of its own")
    if kwargs.get("dropout"):
        raise ValueError(
            "a pruned cache has no attention dropout: call model.eval(), or pass use_cache=False"
        )
    scale = kwargs.get("scaling") or q.shape[-1] ** -0.5
    scoring = Scoring(scale, kwargs.get("softcap"), kwargs.get("sliding_window"))
    q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, the rotation widens them
    return flexdkv_attend(module, q, k, v, scoring).transpose(1, 2), None
