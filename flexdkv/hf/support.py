"""Finds out what a model's attention needs by running a few tokens through it."""

from typing import Any

import torch
from torch import Tensor, nn

from flexdkv.architecture import Architecture
from flexdkv.attention.dense import Scoring
from flexdkv.hf.routing import find_decoder, run_decoder

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_WINDOW_IF_UNSTATED = 2**22


def inspect_model(model: nn.Module) -> Architecture:
    """The model's architecture, or a ValueError that says why flexdkv cannot run it."""
    decoder = find_decoder(model)
    config = decoder.config

    def refuse(reason: str) -> ValueError:
        return ValueError(f"{type(model).__name__} is not supported: {reason}")

    if config.is_encoder_decoder or not getattr(config, "is_causal", True):
        raise refuse("it is not a causal, decoder-only model")
    if other_types := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise refuse(f"it has layers of type {', '.join(sorted(other_types))}")
    if getattr(config, "num_kv_shared_layers", 0):
        raise refuse("its layers share keys and values")

    called, shapes, windows = [], set(), []

    def note(module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        if not getattr(module, "is_causal", True):
            raise refuse("its attention is not causal")
        if k.shape[-1] != v.shape[-1] or hasattr(module, "kv_lora_rank"):
            raise refuse("it uses latent attention, or keys and values of different widths")
        called.append(getattr(module, "layer_idx", None))
        shapes.add((q.shape[1], k.shape[1], k.shape[-1]))
        windows.append(scoring.window)
        return torch.zeros_like(q)

    try:
        with torch.no_grad():
            run_decoder(model, torch.zeros(1, 2, dtype=torch.long, device=input_device(model)), note)
    except (RuntimeError, TypeError, IndexError) as error:
        raise refuse(f"a trial run through transformers' AttentionInterface failed ({error})") from error
    if called != list(range(len(decoder.layers))):
        raise refuse("its layers do not each call transformers' AttentionInterface once")
    if len(shapes) > 1:
        raise refuse("its layers differ in head count or width")
    declared = [kind == "sliding_attention" for kind in getattr(config, "layer_types", None) or ()]
    if declared and declared != [window is not None for window in windows]:
        raise refuse("its sliding layers do not tell their attention function the window")
    if _builds_own_mask(model, decoder):
        raise refuse("it builds attention masks outside its text decoder; use the text-only class")
    query_heads, kv_heads, head_dim = shapes.pop()
    shards = config.num_attention_heads // query_heads  # above 1 under tensor parallelism
    return Architecture(config.model_type, query_heads * shards, kv_heads * shards, head_dim, tuple(windows))


def _builds_own_mask(model: Any, decoder: nn.Module) -> bool:
    """Some multimodal models do, to let image tokens see each other."""
    if getattr(model, "get_base_model", lambda: model)().base_model is decoder:
        return False
    masks, ids = [], torch.ones(1, 2, dtype=torch.long, device=input_device(model))

    def note(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        masks.append(kwargs.get("attention_mask"))

    with torch.no_grad(), decoder.register_forward_pre_hook(note, with_kwargs=True):
        model.base_model(input_ids=ids, attention_mask=ids, use_cache=False)
    return not all(isinstance(mask, Tensor) and mask.ndim == 2 for mask in masks)


def window_of(config: Any) -> int:
    """The most tokens that a model with this configuration reads."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _WINDOW_IF_UNSTATED


def input_device(model: Any) -> torch.device:
    """Where token ids go. Offloaded weights sit on the meta device and take their input from the CPU."""
    device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def local_heads(model: nn.Module, architecture: Architecture, count: int) -> range:
    """The `count` KV heads that this process holds: all of them, unless the model is tensor parallel."""
    if count == architecture.kv_heads:
        return range(count)
    weights: Any = find_decoder(model).layers[0].self_attn.parameters()
    rank = next(x.device_mesh for x in weights if hasattr(x, "device_mesh")).get_local_rank()
    return range(rank * count, (rank + 1) * count)
