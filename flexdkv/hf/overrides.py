"""Replacing a method on one object, reversibly."""

from collections.abc import Callable
from functools import partial
from typing import Any


def override(owner: Any, name: str, function: Callable[..., Any]) -> None:
    # accelerate and tensor parallelism set `forward` on the instance too, and theirs must still run.
    setattr(owner, f"_flexdkv_{name}", vars(owner).get(name))
    setattr(owner, name, partial(function, owner))  # unlike a bound method, this pickles


def restore(owner: Any, name: str) -> None:
    previous = vars(owner).pop(f"_flexdkv_{name}")
    if previous is None:
        delattr(owner, name)
    else:
        setattr(owner, name, previous)


def stock(owner: Any, name: str) -> Callable[..., Any]:
    """What `override` replaced."""
    previous = getattr(owner, f"_flexdkv_{name}")
    if previous is not None:
        return previous
    return lambda *args, **kwargs: getattr(type(owner), name)(owner, *args, **kwargs)
