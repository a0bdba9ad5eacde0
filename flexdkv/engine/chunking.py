"""Runs a decoder layer on a long prompt with activations for only a chunk of it at a time."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flexdkv.attention.dense import Scoring
from flexdkv.engine.tokens import Attend, along_tokens


class StopPass(Exception):
    """Raised from an attention function that has seen all it needs."""


def run_in_chunks(
    forward: Callable[..., Tensor], hidden: Tensor, kwargs: dict[str, Any], attend: Attend, chunk: int
) -> Tensor:
    """`forward(hidden, **kwargs)` with `attend` called once on the whole prompt, so any fused kernel applies.

    All else in a layer works token by token. A first sweep stops each chunk at its attention call; a second
    hands it the result. That repeats the q, k and v projections, a few percent of a long prefill, and spares
    the full-length norm, rotation and MLP temporaries, which would be most of the peak.
    """
    length = hidden.shape[1]
    spans = [(start, min(chunk, length - start)) for start in range(0, length, chunk)]
    qkv: list[Tensor] = []
    call: list[Any] = []

    def run(start: int, size: int, attention: Callable[..., Tensor]) -> Tensor:
        narrowed = along_tokens(kwargs, lambda x, dim: x.narrow(dim, start, size))
        return forward(hidden.narrow(1, start, size), flexdkv_attend=partial(attention, start), **narrowed)

    def collect(start: int, module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        if not qkv:
            qkv.extend(x.new_empty(len(x), length, x.shape[1], x.shape[3]).transpose(1, 2) for x in (q, k, v))
            call.extend((module, scoring))
        for whole, part in zip(qkv, (q, k, v), strict=True):
            whole.narrow(2, start, part.shape[2]).copy_(part)
        raise StopPass

    for span in spans:
        with contextlib.suppress(StopPass):
            run(*span, collect)
    attended = attend(call[0], qkv[0], qkv[1], qkv[2], call[1])
    qkv.clear()

    out = torch.empty_like(hidden, device=attended.device)
    for span in spans:
        out.narrow(1, *span).copy_(
            run(*span, lambda start, _, q, *rest: attended.narrow(2, start, q.shape[2]))
        )
    return out
