"""Turns `patch`'s arguments into an Engine. Changes nothing, so a refusal leaves the model as it was."""

import os
from dataclasses import replace
from typing import Any

import torch

from flexdkv.architecture import Architecture
from flexdkv.hf.engine import Engine
from flexdkv.hf.origin import Origin, fingerprint, sample_context
from flexdkv.hf.routing import find_decoder
from flexdkv.hf.support import input_device, inspect_model, is_wrapped, local_heads
from flexdkv.methods.distance import ByDistance
from flexdkv.methods.integers import Int4
from flexdkv.methods.rotation import Rotation
from flexdkv.methods.seams import Codec, KeepAll, Selector
from flexdkv.pattern import Pattern
from flexdkv.pattern.sources import pattern_for
from flexdkv.pool.codec import SLOT_CODECS, SlotCodec
from flexdkv.pool.compiling import can_compile, require_cpp_compiler

_SAMPLE_TOKENS = 128


def build_engine(model: Any, pattern: Any, keep: float | None, kv_dtype: Any, compile: bool) -> Engine:
    slot_codec, codec = _storage(kv_dtype)
    architecture = inspect_model(model)
    if all(architecture.windows):
        raise ValueError(
            f"{type(model).__name__} has nothing to prune: every layer keeps only a sliding window"
        )
    if compile and input_device(model).type == "cpu" and can_compile("cpu"):
        require_cpp_compiler()
    device = input_device(model)
    if kv_dtype == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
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

    fits_range = slot_codec != SlotCodec()
    sample = sample_context(model, _SAMPLE_TOKENS) if fits_range else sample_context(model)
    heads = local_heads(model, architecture, sample[0][0].shape[1])
    return Engine(
        origin=Origin(architecture, heads, codec.format if codec else slot_codec.name, fingerprint(sample)),
        selector=selector.for_model(architecture, heads),
        codec=codec,
        slot_codec=slot_codec,
        sample=sample if fits_range else [],
        softcap=getattr(find_decoder(model).config, "attn_logit_softcapping", None),
        compile=compile,
        whole_layers=not is_wrapped(model),
    )


def rotation_of(model: Any) -> Rotation:
    """The rotary frequencies of the full-attention layers; none, if the model has no rotation."""
    rotary = getattr(find_decoder(model), "rotary_emb", None)
    return Rotation(getattr(rotary, "full_attention_inv_freq", getattr(rotary, "inv_freq", torch.empty(0))))


def _storage(kv_dtype: Any) -> tuple[SlotCodec, Codec | None]:
    if kv_dtype is None or isinstance(kv_dtype, Codec):
        return SlotCodec(), kv_dtype
    if kv_dtype == "int4":
        return SlotCodec(), Int4()
    if kv_dtype not in ("int8", "fp8"):
        raise ValueError(f"kv_dtype must be None, 'int8', 'fp8', 'int4' or a codec, not {kv_dtype!r}")
    return SLOT_CODECS[kv_dtype], None


def _selector(pattern: Any, model: Any, architecture: Architecture) -> Selector:
    if isinstance(pattern, Selector):
        return pattern
    if not isinstance(pattern, Pattern | str | os.PathLike | None):
        raise ValueError(
            f"pattern must be a Pattern, a path, a Hub name or a method such as StructKV(), not {pattern!r}"
        )
    # With the model's architecture, `keep` counts sliding layers rightly.
    return ByDistance(replace(pattern_for(pattern, model, architecture), architecture=architecture))
