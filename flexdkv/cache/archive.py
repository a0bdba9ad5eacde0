"""Tokens that a codec stores in a form that attention cannot read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Archive:
    """Coded tokens of some KV heads of one sequence in one layer. Never changed, so forks share it."""

    heads: int
    tokens: int = 0  # per head; whole pages, so that they need no mask once decoded
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # fitted beforehand, so no part of `nbytes`
    end: int = 0  # every token's position is below this, if `extend` made it

    def map(self, change: Callable[[Any], Any]) -> "Archive":
        tensors, weights = (
            {name: change(x) for name, x in own.items()} for own in (self.tensors, self.weights)
        )
        return replace(self, tensors=tensors, weights=weights)

    def within(self, longer: "Archive") -> "Archive":
        """This archive in the memory of one that extends it, so that holding both costs nothing more."""

        def shared(own: Tensor, other: Tensor) -> Tensor:
            if own is other or own.dtype != other.dtype or own.ndim != other.ndim:
                return own
            start = other[tuple(map(slice, own.shape))]
            return start if torch.equal(start.float(), own.float()) else own

        tensors = {name: shared(x, longer.tensors.get(name, x)) for name, x in self.tensors.items()}
        return replace(self, tensors=tensors)
