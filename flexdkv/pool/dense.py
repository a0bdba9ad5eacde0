"""Dense causal attention, for prefill."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# cuDNN leads flash attention on long prompts, but torch does not try it first on every GPU.
_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_QUERY_CHUNK = 256  # bounds the scores held at once where no fused kernel applies


class Scoring(NamedTuple):
    """How a layer turns q.k into attention logits."""

    scale: float
    softcap: float | None = None
    window: int | None = None  # a query sees this many tokens, itself included


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """q [B, Hq, T, D] on k, v [B, Hkv, T, D] gives [B, Hq, T, D]."""
    length = q.shape[2]
    window = scoring.window or length
    if scoring.softcap is None and window >= length:
        if q.is_cuda and q.dtype == torch.float32:  # the one fused float32 kernel has no grouped queries
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
            return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scoring.scale, enable_gqa=True)
    position = torch.arange(length, device=q.device)
    out = torch.empty_like(q)
    for start in range(0, length, _QUERY_CHUNK):
        queries = slice(start, start + _QUERY_CHUNK)
        keys = slice(max(0, start - window + 1), queries.stop)
        distance = position[queries, None] - position[keys]
        visible = (distance >= 0) & (distance < window)
        out[:, :, queries] = masked_attention(
            q[:, :, queries], k[:, :, keys], v[:, :, keys], visible, scoring
        )
    return out


def masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """Attention under an explicit boolean mask, which already includes any window."""
    if scoring.softcap is None:
        return scaled_dot_product_attention(q, k, v, visible, scale=scoring.scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = torch.tanh((q @ k.mT).float() * (scoring.scale / scoring.softcap)) * scoring.softcap
    return logits.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v
