"""What the adapter gives the runner for one pass."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from flexdkv.attention.dense import Scoring

# (attention module, q [B, Hq, T, D], k and v [B, Hkv, T, D], scoring) -> [B, Hq, T, D]
Attend = Callable[[Any, Tensor, Tensor, Tensor, Scoring], Tensor]
# (decoder layer, its stock forward, hidden states, keyword arguments) -> hidden states
RunLayer = Callable[[Any, Callable[..., Tensor], Tensor, dict[str, Any]], Tensor]


class Tokens(NamedTuple):
    inputs: Tensor  # ids [B, T] or embeddings [B, T, hidden]
    real: np.ndarray  # bool [B, T]: false on padding
    position_ids: Tensor | None  # [..., B or 1, T]: the caller's own, for the rotation

    @property
    def length(self) -> int:
        return self.inputs.shape[1]

    def positions(self, lengths: np.ndarray) -> Tensor:
        """Int32 [B, T]: the real tokens counted on from each sequence's length, and -1 on padding."""
        counted = np.where(self.real, lengths[:, None] + self.real.cumsum(1) - 1, -1)
        return torch.from_numpy(counted.astype(np.int32)).to(self.inputs.device)

    def part(self, sequences: slice, columns: slice) -> "Tokens":
        position_ids = None if self.position_ids is None else self.position_ids[..., sequences, columns]
        return Tokens(self.inputs[sequences, columns], self.real[sequences, columns], position_ids)


class Decoder(Protocol):
    """A model's stack of layers, with the other arguments of the call at hand."""

    def run(self, inputs: Tensor, position_ids: Tensor | None, positions: Tensor, run_layer: RunLayer) -> Any:
        """The model's own forward, with each layer run by `run_layer`. Its output has `last_hidden_state`."""

    def identity(self) -> str:
        """Of the weights and settings now in force."""

    def may_split(self, *, despite_observers: bool = False) -> bool:
        """Whether layers may run on some of the call's tokens or rows: nothing else is laid out along them."""

    def signature(self) -> object | None:
        """Equal for as long as a step runs the same kernels on the same weights; None if it may not."""


def along_tokens(layer_kwargs: dict[str, Any], change: Callable[[Tensor, int], Tensor]) -> dict[str, Any]:
    """A decoder layer's keyword arguments, with `change(tensor, token dimension)` applied to positions."""
    changed = dict(layer_kwargs)
    if changed.get("position_ids") is not None:
        changed["position_ids"] = change(changed["position_ids"], -1)
    if changed.get("position_embeddings") is not None:
        changed["position_embeddings"] = tuple(change(x, -2) for x in changed["position_embeddings"])
    return changed
