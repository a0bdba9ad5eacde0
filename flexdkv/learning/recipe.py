"""What the training loop needs from a recipe, and what a recipe is given."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from flexdkv.learning.documents import Writer
from flexdkv.learning.recording import Recordings
from flexdkv.learning.team import Team
from flexdkv.pattern import Pattern

# (stage, done, total)
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Workshop:
    model: Any
    writer: Writer
    blank: Pattern  # the geometry and architecture, with no bin kept
    length: int  # tokens in a document, which leaves room for a question in the model's window
    recordings: Recordings
    team: Team
    seed: int
    progress: Progress

    def rng(self, *purpose: object) -> random.Random:
        """Randomness that depends on the seed and the purpose alone, so not on resuming or on the team."""
        return random.Random(repr((self.seed, *purpose)))

    def uniform(self, shape: Sequence[int], *purpose: object) -> Tensor:
        return torch.rand(*shape, generator=torch.Generator().manual_seed(self.rng(*purpose).getrandbits(63)))


class Recipe(Protocol):
    steps: int

    @property
    def state(self) -> nn.Module:
        """The parameters, and anything else that a checkpoint must hold."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimiser of `state`."""

    def start(self) -> None:
        """Initialise `state`. A resumed run skips this."""

    def losses(self, step: int) -> Iterator[Tensor]:
        """This process's terms of the step's loss."""

    def update(self, step: int) -> None:
        """Move the parameters, whose gradients now hold the sum over the team."""

    def pattern(self) -> Pattern:
        """The ranking so far."""
