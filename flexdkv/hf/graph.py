"""The decode step as one CUDA graph. Without it, launching kernels takes longer than running them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flexdkv.hf.tokens import Tokens

# These rotations read the largest position back to the host at every step.
_SYNCHRONISING_ROPE = ("dynamic", "longrope")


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
        if not self._warm:
            self._warm = True
            return step(self._inputs)
        if self._replay is None:
            self._replay = capture(lambda: step(self._inputs), tokens.inputs.device)
        return self._replay().clone()  # the next replay overwrites the output


def capture(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Record `step` without running it."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def graph_key(tokens: Tokens, state: Sequence[Tensor]) -> object:
    """A graph is valid while its inputs keep their shapes and the cache keeps its addresses."""
    return [None if x is None else (x.shape, x.dtype) for x in tokens], [
        (x.data_ptr(), x.shape) for x in state
    ]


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
