"""Attention over dense keys and values, by torch's own kernels."""

from contextlib import nullcontext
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
_LONG_PROMPT = 8192  # cuDNN builds a plan for each new length, which a shorter prompt does not repay
_QUERY_CHUNK = 128  # bounds the scores held at once where no fused kernel applies


class Scoring(NamedTuple):
    """How a layer turns q.k into attention logits."""

    scale: float
    softcap: float | None = None
    window: int | None = None  # a query sees this many tokens, itself included


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """q [B, Hq, T, D] on k, v [B, Hkv, T, D] gives [B, Hq, T, D], by the fastest fused kernel that applies."""
    if scoring.softcap is not None or (scoring.window or q.shape[2]) < q.shape[2]:
        return blocked_attention(q, k, v, scoring)
    if q.is_cuda and q.dtype == torch.float32:  # the one fused float32 kernel has no grouped queries
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    long_on_gpu = q.is_cuda and q.shape[2] >= _LONG_PROMPT
    with sdpa_kernel(_FASTEST_FIRST, set_priority=True) if long_on_gpu else nullcontext():
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scoring.scale, enable_gqa=True)


def blocked_attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """`causal_attention` by matrix products, with logits in the model's dtype like eager attention.

    On a CPU with bfloat16 instructions this outruns the fused kernel, which multiplies in float32.
    """
    batch, kv_heads, length, _ = k.shape
    window = min(scoring.window or length, length)
    position = torch.arange(length, device=q.device)
    q = (q * scoring.scale).reshape(batch * kv_heads, -1, *q.shape[2:])  # [rows, G, T, D]
    k, v, out = k.flatten(0, 1), v.flatten(0, 1), torch.empty_like(q)
    # One row at a time keeps a CPU's logits in its cache.
    rows = [slice(None)] if q.is_cuda else [slice(row, row + 1) for row in range(len(q))]
    for start in range(0, length, _QUERY_CHUNK):
        queries = slice(start, start + _QUERY_CHUNK)
        first = max(0, start - window + 1)
        keys = slice(first, queries.stop)
        masked_from = first if queries.stop > window else start  # every query sees the keys before this
        distance = position[queries, None] - position[masked_from : queries.stop]
        hidden = (distance < 0) | (distance >= window)
        for row in rows:
            chunk = q[row, :, queries]
            logits = soft_cap(chunk.flatten(1, 2) @ k[row, keys].mT, scoring.softcap)
            logits.unflatten(1, chunk.shape[1:3])[..., masked_from - first :].masked_fill_(hidden, -torch.inf)
            out[row, :, queries] = (logits.softmax(-1) @ v[row, keys]).view(chunk.shape)
    return out.reshape(batch, -1, *out.shape[2:])


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """q [1, G, T, D] on one head's k, v [N, D], where `mask` [T, N] says what each query sees."""
    if scoring.softcap is None:
        k, v = k[None, None], v[None, None]
        return scaled_dot_product_attention(q, k, v, mask, scale=scoring.scale, enable_gqa=True)
    logits = soft_cap(q @ k.T * scoring.scale, scoring.softcap)
    return logits.masked_fill_(~mask, -torch.inf).softmax(-1) @ v


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap
