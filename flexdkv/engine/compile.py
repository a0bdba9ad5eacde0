"""How flexdkv calls `torch.compile`."""

import functools
import logging
import os
import re
import shutil
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flexdkv import devices, torch_private
from flexdkv.engine.replay import GraphCall

_INDUCTOR_OPTIONS: dict[str, Any] = {
    "cpu": {
        "cpp.enable_floating_point_contract_flag": "fast",  # a multiply and an add become one instruction
        "cpp.dynamic_threads": True,  # or a first call on a short cache would leave its loops serial for good
        "size_asserts": False,  # Dynamo's guards have checked them
    },
    # Also turns one-row matrix products into tuned reductions, which run nearer the memory's speed.
    "cuda": {"coordinate_descent_tuning": True},
}
# Globals that nobody rebinds. Dynamo would check each of them for every layer of every step. `kernels` sets a
# global around each attention call, and Dynamo loses the reset after FlexAttention, so it would also compile twice.
_FIXED_GLOBALS = re.compile(
    r"G\['(__builtins|__import_(flexdkv|kernels|torch_dot_(nn_dot_attention|utils|_dynamo|_tensor)))"
)
_QUIET_SECONDS = 3  # a graph loads from the disk cache in less
_lock = threading.RLock()  # while one thread compiles, torch refuses to run compiled code in another
_listeners: list[list[GraphCall] | None] = []  # that of the call which holds the lock


def run_compiled(
    function: Callable[..., Any], device: torch.device, *arguments: Any, calls: list[GraphCall] | None = None
) -> Any:
    """Call `function` as one graph, in which only the dimensions marked by `varying` are dynamic.

    `calls` receives the call of the generated code.
    """
    with _lock, torch_private.compiler_settings():
        try:
            _listeners.append(calls)
            return _compiled(function, "cuda" if devices.card_of(device) else "cpu")(*arguments)
        finally:
            _listeners.clear()


@functools.cache
def _compiled(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    backend = functools.partial(_generate_kernels, options=_INDUCTOR_OPTIONS[device_type])
    options: dict[str, Any] = {"guard_filter_fn": _needed_guards}
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend, options=options)


def _generate_kernels(graph: Any, inputs: Any, options: dict[str, Any]) -> Any:
    """Inductor, with a word to the user if it takes long."""
    notice = threading.Timer(_QUIET_SECONDS, _announce_compilation)
    notice.start()
    try:
        generated = torch_private.inductor(graph, inputs, options)
    finally:
        notice.cancel()

    def call(*arguments: Any) -> Any:
        results = generated(*arguments)
        if _listeners and _listeners[-1] is not None:
            _listeners[-1].append(GraphCall(generated, arguments, results))
        return results

    return call


@functools.cache
def _announce_compilation() -> None:
    logging.getLogger("flexdkv").warning(
        "flexdkv is compiling kernels, which can take a minute. Later runs load them from torch's disk cache."
    )


def _needed_guards(guards: Sequence[Any]) -> list[bool]:
    return [not _FIXED_GLOBALS.search(guard.name) for guard in guards]


def can_compile(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch generates our kernels for this device and dtype. Says so, once, if it does not."""
    if card := devices.card_of(device):
        if card.compiles(dtype):
            return True
        _warn_uncompiled(f"{dtype} on this GPU (float16 needs Volta, and bfloat16 needs Ampere)")
    elif device.type == "cpu" and sys.platform != "darwin" and _has_vectors():
        return True
    else:
        _warn_uncompiled(f"this {device.type} device")
    return False


@functools.cache
def _has_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@functools.cache
def _warn_uncompiled(what: str) -> None:
    warnings.warn(
        f"torch cannot compile for {what}, so flexdkv runs uncompiled: the cache is as small, but decoding "
        "is slower. Pass compile=False to silence this.",
        stacklevel=3,
    )


def require_cpp_compiler() -> None:
    if not shutil.which(os.environ.get("CXX", "cl" if sys.platform == "win32" else "g++")):
        raise OSError(
            "no C++ compiler was found, and torch.compile needs one: install g++ or set CXX, "
            "or run without it through compile=False (--no-compile on the command line)"
        )
