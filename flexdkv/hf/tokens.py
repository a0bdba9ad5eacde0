"""A forward pass's per-token inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Tokens(NamedTuple):
    """What the decoder was given."""

    inputs: Tensor  # ids [B, T] or embeddings [B, T, hidden]
    attention_mask: Tensor | None  # [B, seen + T]
    position_ids: Tensor | None  # [..., B or 1, T]

    @property
    def length(self) -> int:
        return self.inputs.shape[1]

    def real(self) -> Tensor:
        """Bool [B, T]: False on padding."""
        if self.attention_mask is None:
            return torch.ones(self.inputs.shape[:2], dtype=torch.bool, device=self.inputs.device)
        return self.attention_mask[:, -self.length :].to(self.inputs.device, torch.bool)

    def columns(self, start: int, stop: int) -> "Tokens":
        mask, positions = self.attention_mask, self.position_ids
        return Tokens(
            self.inputs[:, start:stop],
            None if mask is None else mask[:, : mask.shape[1] - self.length + stop],
            None if positions is None else positions[..., start:stop],
        )

    def every(self, nth: int) -> "Tokens":
        """Every nth sequence."""
        mask, positions = self.attention_mask, self.position_ids
        return Tokens(
            self.inputs[::nth],
            None if mask is None else mask[::nth],
            None if positions is None else positions[..., ::nth, :],
        )


def along_tokens(layer_kwargs: dict[str, Any], change: Callable[[Tensor, int], Tensor]) -> dict[str, Any]:
    """A decoder layer's keyword arguments, with `change(tensor, token dimension)` applied to positions."""
    changed = dict(layer_kwargs)
    if changed.get("position_ids") is not None:
        changed["position_ids"] = change(changed["position_ids"], -1)
    if changed.get("position_embeddings") is not None:
        changed["position_embeddings"] = tuple(change(x, -2) for x in changed["position_embeddings"])
    return changed
