"""The decode step as one CUDA graph. Without it, launching kernels takes longer than running them."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from flexdkv.hf.tokens import Tokens

# These rotations read the largest position back to the host at every step.
_SYNCHRONISING_ROPE = ("dynamic", "longrope")

_capture_lock = threading.Lock()
_generating_threads: list[int] = []


class StepGraph:
    """Runs a step plainly once, which compiles it, and from then on replays a capture of it."""

    def __init__(self, key: object, tokens: Tokens) -> None:
        self.key = key
        self._inputs = Tokens(*(None if x is None else x.clone() for x in tokens))  # type: ignore[arg-type]
        self._warm = False
        self._replay: Callable[[], Tensor] | None = None

    def run(self, step: Callable[[Tokens], Tensor], tokens: Tokens) -> Tensor:
        for fixed, given in zip(self._inputs, tokens, strict=True):
            if fixed is not None and given is not None:
                fixed.copy_(given)
        with _capture_lock:
            if self._warm and self._replay is None and len(set(_generating_threads)) == 1:
                self._replay = capture(lambda: step(self._inputs), tokens.inputs.device)
        if self._replay is None:
            self._warm = True
            return step(self._inputs)
        return self._replay().clone()  # the next replay overwrites the output


def capture(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Record `step` without running it."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=_capture_stream(device), capture_error_mode="thread_local"),
    ):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def generating() -> Iterator[None]:
    """Around a `generate` call. A capture takes over the device's random generator, so it must run alone."""
    with _capture_lock:
        _generating_threads.append(threading.get_ident())
    try:
        yield
    finally:
        _generating_threads.remove(threading.get_ident())


def graph_key(tokens: Tokens) -> object:
    return [None if x is None else (x.shape, x.dtype) for x in tokens]


def on_gpu(tokens: Tokens) -> bool:
    return tokens.inputs.is_cuda


def is_capturable(decoder: Any) -> bool:
    """Whether the step is the same kernels every time, with no Python that a replay would skip."""
    rope = str(getattr(getattr(decoder, "rotary_emb", None), "rope_type", ""))
    if any(kind in rope for kind in _SYNCHRONISING_ROPE):
        return False
    inner = [module for module in decoder.modules() if module is not decoder]
    return not any(_has_user_hooks(module) or hasattr(module, "experts") for module in inner)


def _has_user_hooks(module: nn.Module) -> bool:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    # transformers' own hooks do nothing unless extra outputs are asked for.
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
