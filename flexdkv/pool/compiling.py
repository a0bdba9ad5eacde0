"""How flexdkv calls `torch.compile`."""

import functools
import logging
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_INDUCTOR_OPTIONS: dict[str, Any] = {
    "cpu": {},
    # Also turns one-row matrix products into tuned reductions, which run nearer the memory's speed.
    "cuda": {"coordinate_descent_tuning": True},
}
# Globals that nobody rebinds. Dynamo would check each of them for every layer of every step. `kernels` sets a
# global around each attention call, and Dynamo loses the reset after FlexAttention, so it would also compile twice.
_FIXED_GLOBALS = re.compile(
    r"G\['(__builtins|__import_(flexdkv|kernels|torch_dot_(nn_dot_attention|utils|_dynamo|_tensor)))"
)
_QUIET_SECONDS = 3  # a graph loads from the disk cache in less


@functools.cache
def kernel(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    """`function` as one graph, in which only the dimensions marked by `varying` are dynamic."""
    backend = functools.partial(_generate_kernels, options=_INDUCTOR_OPTIONS[device_type])
    options: dict[str, Any] = {"guard_filter_fn": _needed_guards}
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend, options=options)


def _generate_kernels(graph: Any, inputs: Any, options: dict[str, Any]) -> Any:
    """Inductor, with a word to the user if it takes long."""
    notice = threading.Timer(_QUIET_SECONDS, _announce_compilation)
    notice.start()
    try:
        return torch._inductor.compile(graph, inputs, options)
    finally:
        notice.cancel()


@functools.cache
def _announce_compilation() -> None:
    logging.getLogger("flexdkv").warning(
        "flexdkv is compiling kernels, which can take a minute. Later runs load them from torch's disk cache."
    )


def _needed_guards(guards: Sequence[Any]) -> list[bool]:
    return [not _FIXED_GLOBALS.search(guard.name) for guard in guards]


def compile_settings() -> Any:
    """Dynamo settings for the duration of one forward pass."""
    return torch._dynamo.config.patch(
        # Each model, dtype and GPU batch size has its own graph, and they share one function.
        recompile_limit=1024,
        accumulated_recompile_limit=1024,
        # One layer's graph serves all layers, so it must notice a hook that only one of them has.
        skip_nnmodule_hook_guards=False,
    )


def varying(tensor: Tensor, *dims: int) -> Tensor:
    """Mark dimensions whose size must not cause a recompilation."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def per_sequence(tensor: Tensor, *dims: int) -> Tensor:
    """`varying`, and along the batch too on a CPU. CUDA's decoding kernel needs a static batch."""
    return varying(tensor, *dims) if tensor.is_cuda else varying(tensor, 0, *dims)


def resident(tensor: Tensor) -> Tensor:
    """Mark cache storage, so that a user's CUDA graph writes it in place."""
    torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


@functools.cache
def can_compile(device_type: str) -> bool:
    """Whether torch generates FlexAttention kernels for this device. Says so, once, if it does not."""
    from torch._inductor.kernel.flex.flex_cpu import check_cpu_supported

    if device_type == "cuda" or (device_type == "cpu" and check_cpu_supported()):
        return True
    warnings.warn(
        f"torch cannot compile FlexAttention for this {device_type} device, so flexdkv runs uncompiled: the "
        "cache is as small, but decoding is slower. Pass compile=False to silence this.",
        stacklevel=2,
    )
    return False


def require_cpp_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        raise OSError(
            "no C++ compiler was found, and torch.compile needs one: install g++ or set CXX, "
            "or run without it through compile=False (--no-compile on the command line)"
        ) from None
