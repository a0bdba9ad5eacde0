"""Ways to make a score for every (layer, KV head, bin) out of learned parameters."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from flexdkv.pattern import Pattern

# Given a blank pattern, a module whose call returns scores that broadcast to [layers, KV heads, bins].
Ranking = Callable[[Pattern], nn.Module]


class HeadAndDistance(nn.Module):
    """A curve over distance for each head, as a sum of coarse and fine ones.

    A question teaches about one distance; the coarse terms pass the lesson on to its neighbours.
    """

    def __init__(self, blank: Pattern, knots: tuple[int, ...] = (3, 9), fine: float = 0.25) -> None:
        super().__init__()
        self.farness, self.fine = _farness(blank), fine
        self.basis = torch.cat([torch.ones(1, blank.bins), *(_hats(self.farness, count) for count in knots)])
        self.coarse = nn.Parameter(torch.zeros(blank.layers, blank.kv_heads, len(self.basis)))
        self.bins = nn.Parameter(torch.zeros(blank.bits.shape))

    def forward(self) -> Tensor:
        return self.coarse @ self.basis + self.fine * self.bins - 2 * self.farness


class HeadOnly(nn.Module):
    """One score per head, as in DuoAttention."""

    def __init__(self, blank: Pattern) -> None:
        super().__init__()
        self.heads = nn.Parameter(torch.zeros(blank.layers, blank.kv_heads, 1))

    def forward(self) -> Tensor:
        return 2 * self.heads  # moves about as fast as the sum of terms in HeadAndDistance


class DistanceOnly(HeadAndDistance):
    """One curve that all heads share."""

    def __init__(self, blank: Pattern) -> None:
        super().__init__(Pattern(blank.bits[:1, :1], blank.block, blank.sink, blank.recent))


class Span(nn.Module):
    """Scores that fall with distance, so that at any budget a head keeps one window, as in MoA."""

    def __init__(self, blank: Pattern) -> None:
        super().__init__()
        self.farness = _farness(blank)
        self.heights = nn.Parameter(torch.zeros(blank.layers, blank.kv_heads, 1))
        self.slopes = nn.Parameter(torch.zeros(blank.layers, blank.kv_heads, 1))

    def forward(self) -> Tensor:
        return 2 * self.heights - 3 * softplus(self.slopes) * (self.farness - self.farness.mean())


RANKINGS: dict[str, Ranking] = {
    "head_and_distance": HeadAndDistance,
    "head": HeadOnly,
    "distance": DistanceOnly,
    "span": Span,
}


def _farness(blank: Pattern) -> Tensor:
    """Each bin's place from 0 to 1, on a square-root scale: attention changes fastest nearby."""
    root = (blank.recent + blank.block * (torch.arange(blank.bins) + 0.5)).sqrt()
    return (root - root[0]) / (root[-1] - root[0]).clamp(min=1e-6)


def _hats(farness: Tensor, count: int) -> Tensor:
    """[count, bins]: the weights that interpolate linearly between evenly spaced knots."""
    return (1 - (farness * (count - 1) - torch.arange(count)[:, None]).abs()).clamp(min=0)
