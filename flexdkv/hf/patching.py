"""`patch`, `unpatch` and `prefill`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from flexdkv.architecture import Architecture
from flexdkv.files import PathLike
from flexdkv.hf.cache import PackedCache
from flexdkv.hf.context import Context
from flexdkv.hf.engine import Engine
from flexdkv.hf.forward import decoder_forward, layer_forward
from flexdkv.hf.generation import generate
from flexdkv.hf.origin import Origin, fingerprint, sample_context
from flexdkv.hf.overrides import override, restore
from flexdkv.hf.prefill import Prefill
from flexdkv.hf.routing import find_decoder, route, unroute
from flexdkv.hf.support import input_device, inspect_model, is_wrapped, local_heads
from flexdkv.methods.distance import ByDistance
from flexdkv.methods.seams import Selector
from flexdkv.pattern import Pattern
from flexdkv.pattern.sources import pattern_for
from flexdkv.pool.attention import Step
from flexdkv.pool.codec import SLOT_CODECS
from flexdkv.pool.compiling import can_compile, compile_settings, require_cpp_compiler
from flexdkv.pool.dense import Scoring

Model = TypeVar("Model", bound=nn.Module)

_SAMPLE_TOKENS = 128


def patch(
    model: Model,
    pattern: Pattern | PathLike | Selector | None = None,
    *,
    keep: float | None = None,
    kv_dtype: str | None = None,
    compile: bool = True,
) -> Model:
    """Make `model` prune and pack its KV cache, and return it. Patching again replaces the settings.

    pattern: a Pattern, a path, a Hub name or another method's object; None is the shipped pattern.
    keep: the share of the cache's bytes that stays at the pattern's full length; None is its default.
    kv_dtype: "int8" or "fp8" to store the kept tokens in 8 bits.
    compile: False runs without generated kernels, and so without a C++ compiler.
    """
    inner = _unwrapped(model)
    engine = _build_engine(inner, pattern, keep, kv_dtype, compile)  # all that can fail, before any change
    unpatch(model)
    decoder = find_decoder(inner)
    decoder.flexdkv = engine
    route(decoder)
    for owner, name, function in _overrides(inner):
        override(owner, name, function)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, and return the model. An unpatched model is left as it is."""
    inner = _unwrapped(model)
    decoder = find_decoder(inner)
    if hasattr(decoder, "flexdkv"):
        for owner, name, _ in _overrides(inner):
            restore(owner, name)
        unroute(decoder)
        del decoder.flexdkv
    return model


@torch.no_grad()
def prefill(
    model: nn.Module, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any
) -> PackedCache:
    """Read a context, prune it against its own end, and return the cache. `inputs` may hold images."""
    _engine_of(model)
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
        raise ValueError("input_ids must be a tensor of shape [batch, tokens]")
    given = {"input_ids": input_ids, "attention_mask": attention_mask, **inputs}
    on_device = {name: x.to(input_device(model)) if isinstance(x, Tensor) else x for name, x in given.items()}
    cache = PackedCache()
    _unwrapped(model).base_model(cache=cache, use_cache=True, **on_device)  # no head, so no logits
    return cache


def pack_context(model: nn.Module, context: Context, patterns: Sequence[Pattern]) -> PackedCache:
    """A cache with one sequence for each pattern, all from one recorded context."""
    engine, cache = _engine_of(model), PackedCache()
    architecture, heads = engine.origin.architecture, engine.origin.heads
    selectors: list[Selector] = [ByDistance(pattern).for_model(architecture, heads) for pattern in patterns]
    real = torch.ones(len(patterns), context[0][0].shape[2], dtype=torch.bool, device=input_device(model))
    with cache.exclusive(), compile_settings():
        cache.begin(engine.origin, len(patterns), real.device)
        turn = Prefill(engine, cache, real, selectors)
        for layer, (k, v) in enumerate(context):  # patterns look at no query
            turn.store(layer, k, k, v, Scoring(1.0, engine.softcap, architecture.windows[layer]))
        cache.finish_turn(Step.of(cache.position, real), None, pruned=turn.pruned)
    return cache


def _build_engine(
    model: Any, pattern: Any, keep: float | None, kv_dtype: str | None, compile: bool
) -> Engine:
    if kv_dtype is not None and (kv_dtype == "plain" or kv_dtype not in SLOT_CODECS):
        raise ValueError(f"kv_dtype must be None, 'int8' or 'fp8', not {kv_dtype!r}")
    architecture = inspect_model(model)
    if all(architecture.windows):
        raise ValueError(
            f"{type(model).__name__} has nothing to prune: every layer already keeps only a sliding window"
        )
    if compile and input_device(model).type == "cpu" and can_compile("cpu"):
        require_cpp_compiler()
    slot_codec = SLOT_CODECS[kv_dtype or "plain"]
    sample = sample_context(model, _SAMPLE_TOKENS) if kv_dtype else sample_context(model)
    heads = local_heads(model, architecture, sample[0][0].shape[1])
    selector = _selector(pattern, keep, model.name_or_path, architecture).for_model(architecture, heads)
    origin = Origin(architecture, heads, slot_codec.name, fingerprint(sample))
    softcap = getattr(find_decoder(model).config, "attn_logit_softcapping", None)
    return Engine(
        origin, selector, slot_codec, sample if kv_dtype else [], softcap, compile, not is_wrapped(model)
    )


def _selector(pattern: Any, keep: float | None, model_name: str, architecture: Architecture) -> Selector:
    if isinstance(pattern, Selector):
        if keep is not None:
            raise ValueError(f"keep is a pattern's budget; give {type(pattern).__name__} its own")
        return pattern
    found = pattern_for(pattern, model_name, architecture)
    found = replace(found, architecture=architecture)  # so that `keep` counts sliding layers rightly
    return ByDistance(found if keep is None else found.at(keep))


def _overrides(model: Any) -> list[tuple[Any, str, Any]]:
    decoder = find_decoder(model)
    overrides = [
        (decoder, "forward", decoder_forward),
        *((x, "forward", layer_forward) for x in decoder.layers),
    ]
    return [*overrides, (model, "generate", generate)] if hasattr(model, "generate") else overrides


def _unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT or `torch.compile` wrapper."""
    model = getattr(model, "_orig_mod", model)
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("prompt and prefix tuning are not supported: they put virtual tokens in the cache")
    return model.get_base_model()


def _engine_of(model: nn.Module) -> Engine:
    decoder = find_decoder(_unwrapped(model))
    if not hasattr(decoder, "flexdkv"):
        raise ValueError("the model is not patched: call flexdkv.patch(model, pattern) first")
    return decoder.flexdkv
