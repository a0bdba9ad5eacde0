"""A context's dense keys and values, computed once for learning or for comparing patterns."""

from typing import Any

import torch
from torch import Tensor, nn

from flexdkv.attention.dense import Scoring, causal_attention
from flexdkv.hf.routing import run_decoder
from flexdkv.hf.support import input_device

Context = list[tuple[Tensor, Tensor]]  # per layer: rotated keys and values, each [B, Hkv, T, D]


@torch.no_grad()
def record_context(
    model: nn.Module,
    input_ids: Tensor,
    queries: list[Tensor] | None = None,
    position_ids: Tensor | None = None,
) -> Context:
    """Prefill unpadded `input_ids` densely. Attention is causal, so a prefix of the result is a context too.

    `queries`, if given, receives each layer's queries times the softmax scale.
    """
    context: Context = []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        context.append((k.contiguous(), v.contiguous()))
        if queries is not None:
            queries.append(q * scoring.scale)
        return causal_attention(q, k, v, scoring)

    run_decoder(model, input_ids, record, position_ids)
    return context


def sample_context(model: Any, positions: Tensor, queries: list[Tensor] | None = None) -> Context:
    """The model's keys and values for a fixed scatter of tokens at `positions` [T]."""
    ids = (torch.arange(len(positions)) * 7919 + 13) % model.get_input_embeddings().num_embeddings
    return record_context(
        model, ids[None].to(input_device(model)), queries, positions[None].to(input_device(model))
    )
