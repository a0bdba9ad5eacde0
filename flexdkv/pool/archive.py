"""Tokens that are stored in a form attention cannot read, and are decoded into scratch blocks at each step."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Archive:
    """Coded tokens of some KV heads of one sequence in one layer. Never changed, so forks share it."""

    heads: int
    tokens: int = 0  # per head; whole blocks, so that scratch needs no mask
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # fitted beforehand, so no part of `nbytes`
    # Of the tokens left in the pool when this was made. Later ones follow without gaps.
    exact_positions: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int32))

    def pool_positions(self, stored: int, position: int) -> Tensor:
        """The positions of the `stored` tokens that these heads now hold in the pool."""
        known = self.exact_positions[:stored]
        return torch.cat([known, torch.arange(position - (stored - len(known)), position, dtype=torch.int32)])

    def to(self, device: torch.device, moved: dict[int, Tensor]) -> "Archive":
        """`moved` remembers each tensor's copy on this device, since layers may share one."""

        def move(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            moved.update({id(x): x.to(device) for x in tensors.values() if id(x) not in moved})
            return {name: moved[id(x)] for name, x in tensors.items()}

        return replace(self, tensors=move(self.tensors), weights=move(self.weights))
