"""Every private name of torch that flexdkv uses. `pyproject.toml` bounds the releases that have them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import config, mark_static_address, maybe_mark_dynamic
from torch._dynamo.exc import Unsupported as Unsupported
from torch._inductor import compile as inductor  # noqa: F401
from torch._inductor.inductor_prims import force_stride_order


def varying(tensor: Tensor, *dims: int) -> Tensor:
    """Mark dimensions whose size must not cause a recompilation."""
    for dim in dims:
        maybe_mark_dynamic(tensor, dim)
    return tensor


def resident(tensor: Tensor) -> Tensor:
    """Mark a tensor that a user's CUDA graph must write in place."""
    mark_static_address(tensor, guard=False)
    return tensor


def in_memory(x: Tensor) -> Tensor:
    """Makes Inductor store a tensor, which it would otherwise recompute wherever it is read."""
    return force_stride_order(x, x.stride())


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def version_of(tensor: Tensor) -> int | None:
    """Rises with each write that torch sees."""
    return None if tensor.is_inference() else tensor._version


def forward_hooks(module: nn.Module) -> Iterator[tuple[Any, bool]]:
    """Each hook around a module's forward, and whether it may add keyword arguments to the call."""
    for key, hook in (module._forward_pre_hooks | module._forward_hooks).items():
        yield hook, key in module._forward_pre_hooks_with_kwargs


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


class _InThisThread:
    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() == self.thread


@contextmanager
def _compiling_in_this_thread() -> Iterator[None]:
    compiler: Any = torch.compiler
    before, compiler._is_compiling_flag = compiler._is_compiling_flag, _InThisThread()
    try:
        yield
    finally:
        compiler._is_compiling_flag = before


@contextmanager
def compiler_settings() -> Iterator[None]:
    """Around a call that may compile, in one thread at a time.

    In torch 2.13, `is_compiling()` is true in every thread while one compiles. transformers and `kernels`
    then keep their per-thread state in globals, which breaks any model that another thread is running.
    """
    names, key = vars(torch.compiler), "_compile_session_context"
    stock = names.get(key) if "_is_compiling_flag" in names else None
    try:
        if stock:
            names[key] = _compiling_in_this_thread
        with config.patch(
            # Each model, dtype and GPU batch size has its own graph, and they share one function.
            recompile_limit=1024,
            accumulated_recompile_limit=1024,
            # One layer's graph serves all layers, so it must notice a hook that only one of them has.
            skip_nnmodule_hook_guards=False,
        ):
            yield
    finally:
        if stock:
            names[key] = stock
