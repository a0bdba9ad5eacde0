"""Turns `patch`'s arguments into Settings. Changes nothing, so a refusal leaves the model as it was."""

import os
from dataclasses import replace
from typing import Any

import torch

from flexdkv import devices
from flexdkv.architecture import Architecture
from flexdkv.cache.origin import Origin
from flexdkv.cache.quantize import FORMATS, Format, FourBit
from flexdkv.engine.compile import can_compile, require_cpp_compiler
from flexdkv.engine.settings import Settings
from flexdkv.engine.statistics import Sample
from flexdkv.hf.context import sample_context
from flexdkv.hf.private import is_dispatched
from flexdkv.hf.routing import find_decoder
from flexdkv.hf.support import input_device, inspect_model, local_heads, window_of
from flexdkv.methods.distance import ByDistance
from flexdkv.methods.rotation import Rotation
from flexdkv.methods.seams import Codec, KeepAll, Selector
from flexdkv.pattern import Pattern
from flexdkv.pattern.sources import pattern_for

_SAMPLE_TOKENS = 128
_SAMPLE_REACH = 4096  # positions, for a format that follows how keys turn with them


def settings_for(model: Any, pattern: Any, keep: float | None, kv_dtype: Any, compile: bool) -> Settings:
    format, codec = _storage(kv_dtype)
    architecture = inspect_model(model)
    if all(architecture.windows):
        raise ValueError(
            f"{type(model).__name__} has nothing to prune: every layer keeps only a sliding window"
        )
    device = input_device(model)
    if compile and device.type == "cpu" and can_compile(device, model.dtype):
        require_cpp_compiler()
    if kv_dtype == "fp8" and (card := devices.card_of(device)) and card.capability < (8, 9):
        raise ValueError("kv_dtype='fp8' needs a GPU of compute capability 8.9 or newer: use 'int8'")

    if isinstance(pattern, Codec):
        if kv_dtype is not None:
            raise ValueError(f"{type(pattern).__name__} has its own storage format: drop kv_dtype")
        selector: Selector = KeepAll()
        codec = pattern if keep is None else pattern.at(keep)
    else:
        selector = _selector(pattern, model, architecture)
        selector = selector if keep is None else selector.at(keep)
    if codec is not None:
        codec = codec.for_model(architecture, rotation_of(model), pruned=not isinstance(selector, KeepAll))

    decoder, (keys, _) = find_decoder(model), sample_context(model, torch.arange(1))[0]
    heads = local_heads(model, architecture, keys.shape[1])
    return Settings(
        origin=Origin(architecture, heads, codec.format if codec else format.name),
        selector=selector.for_model(architecture, heads),
        codec=codec,
        format=format,
        sample=None if format == Format() else _sample(model, format),
        dtype=keys.dtype,
        softcap=getattr(decoder.config, "attn_logit_softcapping", None),
        compile=compile,
        whole_layers=not any(map(is_dispatched, decoder.layers.modules())),
    )


def rotation_of(model: Any) -> Rotation:
    """The rotary frequencies of the full-attention layers; none, if the model has no rotation."""
    rotary = getattr(find_decoder(model), "rotary_emb", None)
    return Rotation(getattr(rotary, "full_attention_inv_freq", getattr(rotary, "inv_freq", torch.empty(0))))


def _sample(model: Any, format: Format) -> Sample:
    rotation = rotation_of(model) if isinstance(format, FourBit) else None
    reach = min(window_of(model.config), _SAMPLE_REACH) if rotation else _SAMPLE_TOKENS
    positions = torch.arange(_SAMPLE_TOKENS) * reach // _SAMPLE_TOKENS
    queries: list[torch.Tensor] = []
    keys, values = (
        [x[0] for x in part] for part in zip(*sample_context(model, positions, queries), strict=True)
    )
    sizes = [q.reshape(len(keys[0]), -1, q.shape[-1]).float().square().mean(1).sqrt() for q in queries]
    return Sample(keys, values, sizes, positions, rotation)


def _storage(kv_dtype: Any) -> tuple[Format, Codec | None]:
    if kv_dtype is None or isinstance(kv_dtype, Codec):
        return Format(), kv_dtype
    if kv_dtype not in ("int8", "fp8", "int4"):
        raise ValueError(f"kv_dtype must be None, 'int8', 'fp8', 'int4' or a codec, not {kv_dtype!r}")
    return FORMATS[kv_dtype], None


def _selector(pattern: Any, model: Any, architecture: Architecture) -> Selector:
    if isinstance(pattern, Selector):
        return pattern
    if not isinstance(pattern, Pattern | str | os.PathLike | None):
        raise ValueError(
            f"pattern must be a Pattern, a path, a Hub name or a method such as StructKV(), not {pattern!r}"
        )
    # With the model's architecture, `keep` counts sliding layers rightly.
    return ByDistance(replace(pattern_for(pattern, model, architecture), architecture=architecture))
