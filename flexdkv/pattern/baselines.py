"""Other static methods as patterns: a head keeps a sink and a window, applied once at the boundary.

Each gives the arguments of a `Pattern`, whose `load` builds on this module.
"""

import math
from typing import Any

import torch
from torch import Tensor

Fields = dict[str, Any]

ANY_LENGTH = 2**24  # the reach of a rule that has no length of its own
MOA_BLOCK = 64  # MoA's sink, its smallest window, and the step of its spans


def streaming_llm(layers: int, kv_heads: int, window: int, sink: int = 4) -> Fields:
    """StreamingLLM: every head keeps the first `sink` tokens and the last `window`."""
    return _whole_heads(torch.zeros(layers, kv_heads, dtype=torch.bool), None, sink, window)


def duo_attention(gates: Tensor, sparsity: float = 0.5, sink: int = 128, recent: int = 256) -> Fields:
    """DuoAttention: by `gates` [layers, KV heads], the lowest `sparsity` of the heads stream."""
    _check_share("sparsity", sparsity)
    gates = gates.clamp(0, 1)
    heads = gates.numel()
    # As many as lie at or above the interpolated quantile; ties go to the lower index, not to chance.
    count = 0 if sparsity == 1 else heads - _ceil(sparsity * (heads - 1))
    full = torch.zeros(heads, dtype=torch.bool)
    full[gates.flatten().argsort(descending=True, stable=True)[:count]] = True
    return _whole_heads(full.view_as(gates), gates, sink, recent)


def kvzip(scores: Tensor, ratio: float = 0.6, sink: int = 64) -> Fields:
    """KVzip-CI: by `scores` [layers, KV heads], at most `ratio` of the heads keep more than the sink."""
    _check_share("ratio", ratio)
    threshold = scores.flatten().sort(descending=True).values[max(_ceil(ratio * scores.numel()) - 1, 0)]
    return _whole_heads((scores > threshold) | (ratio == 1), scores, sink, 0)


def moa(alphas: Tensor, betas: Tensor, length: int) -> Fields:
    """MoA: each head's span is linear in `length`, the prompt plus the tokens to generate."""
    if not isinstance(length, int) or not 1 <= length <= 2**21:
        raise ValueError(f"length must be a whole number of tokens from 1 to {2**21}, not {length!r}")
    tokens = (alphas.double() + betas.double() * length).trunc().clamp(max=length)
    span_blocks = (tokens / MOA_BLOCK).ceil()
    # The sink and the recent window are the first two blocks of every span.
    bins = torch.arange(2, max(math.ceil(length / MOA_BLOCK), 3))
    return {"bits": bins < span_blocks[..., None], "block": MOA_BLOCK, "sink": MOA_BLOCK, "recent": MOA_BLOCK}


def _whole_heads(full: Tensor, scores: Tensor | None, sink: int, recent: int) -> Fields:
    scores = None if scores is None else scores[..., None]
    return {"bits": full[..., None], "block": ANY_LENGTH, "sink": sink, "recent": recent, "scores": scores}


def _ceil(value: float) -> int:
    return math.ceil(round(value, 6))  # 0.1 * 30 is a hair above 3


def _check_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is a share of the heads, from 0 to 1, not {value}")
