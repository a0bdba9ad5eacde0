"""A context's dense keys and values, computed once for learning or for comparing patterns."""

from typing import Any

import torch
from torch import Tensor, nn

from flexdkv.hf.routing import run_decoder
from flexdkv.pool.dense import Scoring, causal_attention

Context = list[tuple[Tensor, Tensor]]  # per layer: rotated keys and values, each [B, Hkv, T, D]


@torch.no_grad()
def record_context(model: nn.Module, input_ids: Tensor, queries: list[Tensor] | None = None) -> Context:
    """Prefill unpadded `input_ids` densely. Attention is causal, so a prefix of the result is a context too.

    `queries`, if given, receives each layer's queries times the softmax scale.
    """
    context: Context = []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        context.append((k.contiguous(), v.contiguous()))
        if queries is not None:
            queries.append(q * scoring.scale)
        return causal_attention(q, k, v, scoring)

    run_decoder(model, input_ids, record)
    return context
