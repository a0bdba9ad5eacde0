"""Patterns with one part of their structure removed, to see what that part is worth.

Each takes a pattern at its budget and returns new scores; `at` then spends the same bytes on them.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Generator, Tensor

from flexdkv.pattern.rule import Pattern


def _head_only(worth: Tensor, generator: Generator) -> Tensor:
    return worth.mean(-1, keepdim=True).expand_as(worth)


def _distance_only(worth: Tensor, generator: Generator) -> Tensor:
    return worth.mean((0, 1), keepdim=True).expand_as(worth)


def _distance_shuffled(worth: Tensor, generator: Generator) -> Tensor:
    return worth.gather(-1, torch.rand(worth.shape, generator=generator).argsort(-1))


def _shuffled(worth: Tensor, generator: Generator) -> Tensor:
    return worth.flatten()[torch.randperm(worth.numel(), generator=generator)].view_as(worth)


ABLATIONS: dict[str, Callable[[Tensor, Generator], Tensor]] = {
    "head-only": _head_only,
    "distance-only": _distance_only,
    "distance-shuffled": _distance_shuffled,
    "shuffled": _shuffled,
}


def ablate(pattern: Pattern, name: str, context: int, seed: int = 0) -> Pattern:
    """The ablation `name` of `pattern`, in no more bytes than it takes for `context` tokens."""
    used = min(math.ceil((context - pattern.sink - pattern.recent) / pattern.block), pattern.bins)
    if used <= 0:
        return pattern
    worth = pattern.bits[..., :used].float()
    if pattern.scores is not None:  # they only break ties: together they weigh less than one kept bin
        ranks = pattern.scores[..., :used].flatten().argsort(stable=True).argsort().view_as(worth)
        worth = worth.double() + ranks / worth.numel() ** 2
    scores = torch.full(pattern.bits.shape, -1.0)
    ablated = ABLATIONS[name](worth, torch.Generator().manual_seed(seed))
    scores[..., :used] = ablated.unique(return_inverse=True)[1]  # ranks, which float32 holds exactly
    return replace(pattern, scores=scores).at(pattern.kept_share(context), context)
