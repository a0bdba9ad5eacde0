"""Every private name of transformers, accelerate and PEFT that the adapter uses."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


def attention_name(config: Any) -> str:
    return config._attn_implementation


def with_attention(config: Any, name: str) -> Any:
    """A copy of `config` that names another attention function. The public setter also changes sub-configs."""
    config = copy.copy(config)
    config._attn_implementation_internal = name
    return config


def uncompiled(model: Any) -> Any:
    """The module inside a `torch.compile` wrapper."""
    return getattr(model, "_orig_mod", model)


def is_dispatched(module: nn.Module) -> bool:
    """Whether `device_map` or tensor parallelism runs code around this module."""
    return "_hf_hook" in vars(module) or "_is_hooked" in vars(module)


def override(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Replace a method on one object, so that `stock` still calls what was there."""
    setattr(owner, f"_flexdkv_{name}", vars(owner).get(_slot(owner, name)))
    setattr(owner, _slot(owner, name), partial(function, owner))  # unlike a bound method, this pickles


def restore(owner: Any, name: str) -> None:
    previous, slot = vars(owner).pop(f"_flexdkv_{name}"), _slot(owner, name)
    if previous is None and slot == name:
        delattr(owner, name)
    else:
        setattr(owner, slot, previous or getattr(type(owner), name).__get__(owner))


def stock(owner: Any, name: str) -> Callable[..., Any]:
    """What `override` replaced."""
    return getattr(owner, f"_flexdkv_{name}") or partial(getattr(type(owner), name), owner)


def _slot(owner: Any, name: str) -> str:
    """Beneath accelerate's hook, which puts back what it wrapped when it is removed."""
    return "_old_forward" if name == "forward" and "_old_forward" in vars(owner) else name
