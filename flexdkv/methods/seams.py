"""What a method may decide. The engine knows these interfaces, and no method by name."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flexdkv.architecture import Architecture
from flexdkv.pool.dense import Scoring


class LayerPrompt(NamedTuple):
    """One sequence's prompt in one layer, without padding, as attention receives it."""

    layer: int
    q: Tensor  # [Hq, T, D]
    k: Tensor  # [Hkv, T, D], rotated
    v: Tensor
    scoring: Scoring


# (visit, n): runs the prompt densely through the first n layers, and shows `visit` each sequence in each.
Preview = Callable[[Callable[[int, LayerPrompt], None], int], None]


class Selector:
    """Chooses which tokens of a prompt stay. This base class keeps them all."""

    shortens_prefill = False  # whether `survivors` may return indices

    def for_model(self, architecture: Architecture, heads: range) -> "Selector":
        """The selector to use on a model of which this process holds these KV heads, or a ValueError."""
        return self

    def for_prompts(self, lengths: list[int], preview: Preview) -> list["Selector"]:
        """One selector for each sequence of a batch; return new objects to carry state across layers."""
        return [self] * len(lengths)

    def keep(self, prompt: LayerPrompt) -> Tensor:
        """Bool [Hkv, T], or [1, T] for all heads alike. Called on each layer in order; sliding ones ignore it."""
        return torch.ones(1, prompt.k.shape[1], dtype=torch.bool)

    def survivors(self, layer: int) -> Tensor | None:
        """The sorted indices of the tokens that go on past this layer, or None for all."""
        return None

    def prunes_turn(self, length: int) -> bool:
        """Whether `keep` also applies to a later turn of this length. If not, the turn is stored whole."""
        return False
