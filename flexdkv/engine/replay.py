"""A CPU's counterpart of a CUDA graph: repeats a compiled call without the cost of Dynamo's guards."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class GraphCall(NamedTuple):
    """What Dynamo gave to Inductor's code, and what came back."""

    function: Callable[..., Sequence[Any]]
    arguments: Sequence[Any]
    results: Sequence[Any]


class Recording:
    """Holds for as long as nothing changes but the numbers in `inputs`, which its owner must see to."""

    def __init__(self, call: GraphCall, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._function, self._arguments, self._layouts = call.function, list(call.arguments), _layouts(inputs)
        self._places = [
            (place, n) for place, x in enumerate(call.arguments) for n, own in enumerate(inputs) if x is own
        ]
        self._outputs = [next(n for n, x in enumerate(call.results) if x is own) for own in outputs]

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """The outputs for these inputs, or None if they are laid out otherwise."""
        if _layouts(inputs) != self._layouts:
            return None
        for place, number in self._places:
            self._arguments[place] = inputs[number]
        results = self._function(*self._arguments)
        return [results[number] for number in self._outputs]


Recordings = dict[int, Recording]  # by layer


def _layouts(tensors: Sequence[Tensor]) -> list[object]:
    return [(x.shape, x.stride(), x.dtype) for x in tensors]
