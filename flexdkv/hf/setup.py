"""Turns `patch`'s arguments into Settings. Changes nothing, so a refusal leaves the model as it was."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

from flexdkv import devices
from flexdkv.architecture import Architecture
from flexdkv.cache.origin import Origin
from flexdkv.cache.quantize import FORMATS, Format, FourBit
from flexdkv.engine.compile import can_compile, require_cpp_compiler
from flexdkv.engine.settings import Settings
from flexdkv.engine.statistics import Sample
from flexdkv.hf.context import sample_context
from flexdkv.hf.pins import DefaultPin, check_pin
from flexdkv.hf.private import is_dispatched
from flexdkv.hf.routing import find_decoder
from flexdkv.hf.support import input_device, inspect_model, local_heads, window_of
from flexdkv.methods.allowance import Budget, Footprint
from flexdkv.methods.budget import Budgeted, OnePattern, Patterns
from flexdkv.methods.distance import ByDistance
from flexdkv.methods.rotation import Rotation
from flexdkv.methods.seams import Codec, KeepAll, Selector
from flexdkv.pattern import Pattern
from flexdkv.pattern.quality import Quality
from flexdkv.pattern.rule import check_keep
from flexdkv.pattern.sources import pattern_for, shipped_for

_SAMPLE_TOKENS = 128
_SAMPLE_REACH = 4096  # positions, for a format that follows how keys turn with them


class Options(NamedTuple):
    """`patch`'s arguments."""

    pattern: Any
    budget: Any
    keep: float | None
    kv_dtype: Any
    pin: int | None
    tokenizer: Any
    compile: bool


# (model, tokenizer, scores to start from): patterns that are calibrated on first need. `learning/` provides it.
Calibrator = Callable[[Any, Any, Pattern | None], Patterns]


def settings_for(model: Any, options: Options, calibrator: Calibrator) -> Settings:
    pattern, _, keep, kv_dtype, pin, _, compile = options
    format, codec = _storage(kv_dtype)
    _check(options)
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

    decoder, (keys, _) = find_decoder(model), sample_context(model, torch.arange(1))[0]
    heads = local_heads(model, architecture, keys.shape[1])
    if isinstance(pattern, Codec):
        if kv_dtype is not None:
            raise ValueError(f"{type(pattern).__name__} has its own storage format: drop kv_dtype")
        selector: Selector = KeepAll()
        codec = pattern if keep is None else pattern.at(keep)
    elif isinstance(pattern, Selector):
        selector = pattern if keep is None else pattern.at(keep)
    else:
        found = shipped_for(model, architecture) if pattern is None else pattern_for(pattern, architecture)
        # With the model's architecture, `keep` counts sliding layers rightly.
        found = found and replace(found, architecture=architecture)
        if found is None or options.budget is not None:
            selector = _budgeted(model, options, found, calibrator, architecture, heads, keys)
        else:
            selector = ByDistance(found, pin=pin or 0)
            selector = selector if keep is None else selector.at(keep)
    if codec is not None:
        codec = codec.for_model(architecture, rotation_of(model), pruned=not isinstance(selector, KeepAll))

    choices = selector.footprints if isinstance(selector, Budgeted) and len(selector.footprints) > 1 else ()
    return Settings(
        origin=Origin(architecture, heads, codec.format if codec else format.name),
        selector=selector.for_model(architecture, heads),
        codec=codec,
        format=format,
        sample=None if format == Format() else format_sample(model, format),
        dtype=keys.dtype,
        softcap=getattr(decoder.config, "attn_logit_softcapping", None),
        compile=compile,
        whole_layers=not any(map(is_dispatched, decoder.layers.modules())),
        choices={name: None if name == "plain" else format_sample(model, FORMATS[name]) for name in choices},
    )


def held_heads(model: Any, architecture: Architecture) -> range:
    return local_heads(model, architecture, sample_context(model, torch.arange(1))[0][0].shape[1])


def check_tokenizer(tokenizer: Any) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "get_vocab"):
        raise ValueError(f"tokenizer must be a transformers tokenizer, not a {type(tokenizer).__name__}")


def find_tokenizer(model: Any) -> Any:
    """The tokenizer beside the model's weights, or None. The Hub is asked only if it is not on this machine."""
    for local in (True, False) if model.name_or_path else ():
        with suppress(OSError, ValueError, TypeError, ImportError):
            tokenizer = AutoTokenizer.from_pretrained(
                model.name_or_path, local_files_only=local, trust_remote_code=False
            )
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:  # with no files, it may come back empty
                return tokenizer
    return None


def rotation_of(model: Any) -> Rotation:
    """The rotary frequencies of the full-attention layers; none, if the model has no rotation."""
    rotary = getattr(find_decoder(model), "rotary_emb", None)
    return Rotation(getattr(rotary, "full_attention_inv_freq", getattr(rotary, "inv_freq", torch.empty(0))))


def format_sample(model: Any, format: Format) -> Sample:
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


def _check(options: Options) -> None:
    pattern, budget, keep, kv_dtype, pin, tokenizer, _ = options
    check_pin(pin)
    check_tokenizer(tokenizer)
    if isinstance(pattern, Selector | Codec):
        for name in (name for name, given in (("budget", budget), ("pin", pin)) if given is not None):
            raise ValueError(f"{name} is for Distance-KV patterns, not for {type(pattern).__name__}: drop it")
    elif not isinstance(pattern, Pattern | str | os.PathLike | None):
        raise ValueError(
            f"pattern must be a Pattern, a path, a Hub name or a method such as StructKV(), not {pattern!r}"
        )
    if budget is not None and keep is not None:
        raise ValueError("pass budget, which counts bytes, or keep, which counts tokens, but not both")
    if budget is not None and isinstance(kv_dtype, Codec):
        raise ValueError(f"budget cannot count what {type(kv_dtype).__name__} stores: use keep")


def _budgeted(
    model: Any,
    options: Options,
    pattern: Pattern | None,
    calibrator: Calibrator,
    architecture: Architecture,
    heads: range,
    keys: torch.Tensor,
) -> Budgeted:
    if options.keep is None:
        budget = Budget.parse("auto" if options.budget is None else options.budget)
    else:
        check_keep(options.keep)
        budget = Budget("keep", options.keep)
    if pattern is not None and pattern.scores is None:  # its own bins first, and the nearest of each kind
        pattern = replace(pattern, scores=pattern.bits.float() - torch.arange(pattern.bins) / pattern.bins)
    has_table = pattern is not None and Quality.of(pattern) is not None
    calibrates = pattern is None or (budget.kind == "auto" and not has_table)
    tokenizer = options.tokenizer
    if tokenizer is None and (calibrates or options.pin is None):
        tokenizer = find_tokenizer(model)
    names = ["plain", "int8", "int4"]
    if options.kv_dtype is not None or budget.kind == "keep":
        names = [_storage(options.kv_dtype)[0].name]
    return Budgeted(
        calibrator(model, tokenizer, pattern) if calibrates or pattern is None else OnePattern(pattern),
        budget,
        options.pin,
        DefaultPin(tokenizer),
        {name: Footprint.of(FORMATS[name], keys, len(heads), architecture.windows) for name in names},
        architecture,
        heads,
        keys.itemsize,
        window_of(model.config),
    )
