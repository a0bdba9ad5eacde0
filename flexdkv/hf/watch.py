"""Tells whether a decoder would still run the same kernels on the same weights, so that a step may be replayed."""

from itertools import chain
from typing import Any

from torch import Tensor, nn

from flexdkv.torch_private import forward_hooks, has_global_hooks

# These rotations read the largest position back to the host at every step.
_SYNCHRONISING_ROPE = ("dynamic", "longrope")


class Watch:
    """Notices any attribute of any module being set, such as a weight, a hook or an adapter's switch."""

    def __init__(self) -> None:
        self._views: list[
            Any
        ] = []  # live views of each module's attributes, and of the containers among them
        self._tensors: list[tuple[dict[str, Any], str]] = []  # where to find each, so as not to keep it alive
        self._others: list[Any] = []  # kept alive, so that their ids are not used again
        self._state: object = None
        self._signature: object | None = None

    def __reduce__(self) -> Any:
        return Watch, ()

    def signature(self, decoder: Any) -> object | None:
        """The same object for as long as nothing changes; None if a step needs its Python."""
        if self._state != self._look():
            self._survey(decoder)
        return None if has_global_hooks() else self._signature

    def _look(self) -> object:
        tensors = (owner.get(name) for owner, name in self._tensors)
        addresses = [x.data_ptr() for x in tensors if isinstance(x, Tensor)]  # `.data` can be set too
        return list(map(id, chain.from_iterable(self._views))), addresses

    def _survey(self, decoder: Any) -> None:
        self._state, modules = None, list(decoder.modules())
        attributes = [vars(module) for module in modules]
        values = [value for own in attributes for value in own.values()]
        dictionaries = attributes + [value for value in values if isinstance(value, dict)]
        self._views = [own.values() for own in dictionaries] + [
            x for x in values if isinstance(x, list | set)
        ]
        self._tensors = [
            (own, name) for own in dictionaries for name, x in own.items() if isinstance(x, Tensor)
        ]
        self._others = [x for x in chain.from_iterable(self._views) if not isinstance(x, Tensor)]
        rope = str(getattr(getattr(decoder, "rotary_emb", None), "rope_type", ""))
        # A replay would skip a hook, and routing to experts waits for the host.
        needs_python = any(foreign_hooks(module) or hasattr(module, "experts") for module in modules[1:])
        self._signature = None if needs_python or any(x in rope for x in _SYNCHRONISING_ROPE) else object()
        self._state = self._look()


def foreign_hooks(module: nn.Module) -> list[bool]:
    """For each hook that is not transformers' own, whether it may add arguments to the call."""
    hooks = forward_hooks(module)
    return [adds for hook, adds in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]
