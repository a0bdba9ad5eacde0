"""Installing settings on a model, `unpatch` and `prefill`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from flexdkv.engine.linear import head_forward
from flexdkv.engine.runner import Runner
from flexdkv.engine.settings import Settings
from flexdkv.hf.cache import PackedCache
from flexdkv.hf.checks import refuse_all_logits
from flexdkv.hf.forward import decoder_forward, layer_forward
from flexdkv.hf.generation import generate, refuse_continuous_batching
from flexdkv.hf.pins import check_pin
from flexdkv.hf.private import override, restore, uncompiled
from flexdkv.hf.routing import find_decoder, register, route, unroute
from flexdkv.hf.support import input_device
from flexdkv.hf.watch import Watch

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class Patch:
    """What a patched decoder holds as `flexdkv`."""

    runner: Runner
    overridden: list[tuple[Any, str]] = field(default_factory=list)  # what `unpatch` restores
    hooks: list[Any] = field(default_factory=list)
    watch: Watch = field(default_factory=Watch)
    key: object = field(default_factory=object)  # marks its caches, without their keeping the model alive

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register()  # a patched model may be unpickled in a process that has patched nothing


def install(model: nn.Module, settings: Settings) -> None:
    """The part of `patch` that changes the model."""
    inner = unwrapped(model)
    unpatch(model)
    decoder = find_decoder(inner)
    decoder.flexdkv = Patch(Runner(settings))
    route(decoder)
    for owner, name, function in list(_overrides(inner, settings)):
        override(owner, name, function)
        decoder.flexdkv.overridden.append((owner, name))
    if settings.selector.shortens_prefill and inner is not decoder:
        decoder.flexdkv.hooks.append(inner.register_forward_pre_hook(refuse_all_logits, with_kwargs=True))


def unpatch(model: Model) -> Model:
    """Undo `patch`, and return the model. An unpatched model is left as it is."""
    inner = unwrapped(model)
    decoder = find_decoder(inner)
    if hasattr(decoder, "flexdkv"):
        for owner, name in decoder.flexdkv.overridden:
            restore(owner, name)
        for hook in decoder.flexdkv.hooks:
            hook.remove()
        unroute(decoder)
        del decoder.flexdkv.watch, decoder.flexdkv  # the watch refers back to the patch
    return model


@torch.no_grad()
def prefill(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    pin: int | None = None,
    **inputs: Any,
) -> PackedCache:
    """Read a context, and prune it against its own end.

    Args:
        model: A patched model.
        input_ids: The context, [batch, tokens].
        attention_mask: 0 on padding.
        pin: How many leading tokens of each sequence stay, in place of what `patch` would pin.
        **inputs: The model's other inputs, such as images.

    Returns:
        The cache, to pass to `generate` with the context and a question.

    Raises:
        ValueError: The model is not patched, an input is malformed, or the pinned tokens exceed the budget.

    Example:
        >>> cache = flexdkv.prefill(model, context_ids, pin=300)
    """
    settings_of(model)
    check_pin(pin)
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
        raise ValueError("input_ids must be a tensor of shape [batch, tokens]")
    given = {"input_ids": input_ids, "attention_mask": attention_mask, **inputs}
    on_device = {name: x.to(input_device(model)) if isinstance(x, Tensor) else x for name, x in given.items()}
    cache = PackedCache()
    cache.pin = pin
    unwrapped(model).base_model(cache=cache, use_cache=True, **on_device)  # no head, so no logits
    cache.pin = None
    return cache


def _overrides(model: Any, settings: Settings) -> Iterator[tuple[Any, str, Any]]:
    decoder = find_decoder(model)
    yield decoder, "forward", decoder_forward
    yield from ((layer, "forward", layer_forward) for layer in decoder.layers)
    if hasattr(model, "generate"):
        yield model, "generate", generate
        yield model, "init_continuous_batching", refuse_continuous_batching
    if (
        settings.compile
        and type(head := model.get_output_embeddings()) is nn.Linear
        and "forward" not in vars(head)
    ):
        yield head, "forward", head_forward


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT or `torch.compile` wrapper."""
    model = uncompiled(model)
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("prompt and prefix tuning are not supported: they put virtual tokens in the cache")
    return model.get_base_model()


def settings_of(model: nn.Module) -> Settings:
    decoder = find_decoder(unwrapped(model))
    if not hasattr(decoder, "flexdkv"):
        raise ValueError("the model is not patched: call flexdkv.patch(model, pattern) first")
    return decoder.flexdkv.runner.settings
