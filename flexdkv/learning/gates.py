"""Hard Concrete gates (Louizos et al., arXiv 1712.01312), with the Distance-KV paper's constants."""

import math

import torch
from torch import Tensor

_TEMPERATURE, _LOW, _HIGH = 2 / 3, -0.1, 1.1
OPEN_SHIFT = -_TEMPERATURE * math.log(-_LOW / _HIGH)  # logit of P(gate > 0), less log alpha


def hard_concrete(log_alpha: Tensor, uniform: Tensor) -> Tensor:
    """Gates in [0, 1] that reach both ends, from uniform noise of the same shape."""
    relaxed = torch.sigmoid((torch.logit(uniform, eps=1e-6) + log_alpha) / _TEMPERATURE)
    return (relaxed * (_HIGH - _LOW) + _LOW).clamp(0, 1)


def open_probability(log_alpha: Tensor) -> Tensor:
    return torch.sigmoid(log_alpha + OPEN_SHIFT)


def group_union(gates: Tensor, kv_heads: int) -> Tensor:
    """[layers, query heads, bins] to [layers, KV heads, bins]: a soft OR over each group."""
    return 1 - (1 - gates.float()).unflatten(1, (kv_heads, -1)).prod(2)


def top_k(scores: Tensor, ratio: float) -> Tensor:
    """The best `ratio` of all scores as a mask; ties go to the lower row-major index."""
    order = scores.flatten().argsort(descending=True, stable=True)
    mask = torch.zeros(scores.numel(), dtype=torch.bool)
    mask[order[: round(ratio * scores.numel())]] = True
    return mask.view_as(scores)


def budget_threshold(scores: Tensor, share: float) -> Tensor:
    """The `t` at which gates with log alpha `scores - t` are open `share` of the time.

    Its gradient says that raising one score pushes the others out, so no penalty weight is needed.
    """
    with torch.no_grad():
        low, high = scores.min() - 20, scores.max() + 20
        for _ in range(32):
            middle = (low + high) / 2
            low, high = (middle, high) if open_probability(scores - middle).mean() > share else (low, middle)
    probability = open_probability(scores - low)
    slope = (probability * (1 - probability)).sum().detach().clamp(min=1e-12)
    return low + (probability - probability.detach()).sum() / slope


def log_gates(gates: Tensor) -> Tensor:
    """What gates add to attention logits. A closed gate gives -inf and no gradient."""
    closed = gates <= 0
    return gates.masked_fill(closed, 1).log().masked_fill(closed, -torch.inf)
