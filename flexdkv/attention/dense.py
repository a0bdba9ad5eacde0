"""Attention over dense keys and values, by torch's own kernels."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from flexdkv import devices

# cuDNN leads flash attention on long prompts, but torch does not try it first on every GPU.
_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_LONG_PROMPT = 8192  # cuDNN builds a plan for each new length, which a shorter prompt does not repay
_LONG_CPU_PROMPT = 2048  # oneDNN builds code for each new size of product, which a shorter one does not repay
_QUERY_CHUNK = 256  # bounds the scores held at once; but oneDNN keeps generated code for each size of product


class Scoring(NamedTuple):
    """How a layer turns q.k into attention logits."""

    scale: float
    softcap: float | None = None
    window: int | None = None  # a query sees this many tokens, itself included

    def logits(self, products: Tensor) -> Tensor:
        return soft_cap(products * self.scale, self.softcap)

    def sees(self, query: Tensor, key: Tensor | int) -> Tensor:
        """Whether the query at one index of a row sees the key at another."""
        return query >= key if self.window is None else (query >= key) & (query - self.window < key)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """q [B, Hq, T, D] on k, v [B, Hkv, T, D] gives [B, Hq, T, D], by the fastest way that applies."""
    slides = (scoring.window or q.shape[2]) < q.shape[2]
    card = devices.card_of(q.device)
    # Before Ampere, and in float32, the one fused kernel takes no bfloat16 and no grouped queries. torch would
    # fall back to one whose memory grows with the square of the length.
    before_ampere = card is not None and card.capability < (8, 0)
    unfused = slides or scoring.softcap is not None or (before_ampere and q.dtype == torch.bfloat16)
    if unfused or (q.shape[2] >= _LONG_CPU_PROMPT and _products_are_faster(q, k)):
        return blocked_attention(q, k, v, scoring)
    if before_ampere or (card is not None and q.dtype == torch.float32):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    long_on_gpu = q.is_cuda and q.shape[2] >= _LONG_PROMPT
    with sdpa_kernel(_FASTEST_FIRST, set_priority=True) if long_on_gpu else nullcontext():
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scoring.scale, enable_gqa=True)


def _products_are_faster(q: Tensor, k: Tensor) -> bool:
    """torch's fused CPU kernel multiplies in float32 unless there is AMX; `baddbmm` has no such limit."""
    if not q.is_cpu or k.dtype != torch.bfloat16 or q.requires_grad:
        return False
    if k.shape[2] < 1024 or q.shape[1] < 3 * k.shape[1]:  # too few keys, or too few queries for each
        return False
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") and not features.get("amx_bf16"))


def blocked_attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """`causal_attention` by matrix products in the model's dtype, for a chunk of queries at a time."""
    batch, kv_heads, length, _ = k.shape
    window = min(scoring.window or length, length)
    position = torch.arange(length, device=q.device)
    q = q.reshape(batch * kv_heads, -1, *q.shape[2:])  # [rows, G, T, D]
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
            weights = _weights(chunk.flatten(1, 2), k[row, keys], hidden, scoring)
            out[row, :, queries] = (weights @ v[row, keys]).view(chunk.shape)
    return out.reshape(batch, -1, *out.shape[2:])


def _weights(q: Tensor, k: Tensor, hidden: Tensor, scoring: Scoring) -> Tensor:
    """Softmax for q [rows, G * n, D] on k [rows, T, D]. `hidden` [n, at most T] masks the last keys."""

    def products(keys: Tensor, shift: Tensor) -> Tensor:
        return soft_cap(torch.baddbmm(shift, q, keys.mT, beta=-1, alpha=scoring.scale), scoring.softcap)

    def masked(logits: Tensor) -> Tensor:
        last = hidden[:, -logits.shape[-1] :]
        logits.unflatten(1, (-1, len(last)))[..., -last.shape[1] :].masked_fill_(last, -torch.inf)
        return logits

    shift = q.new_zeros(())
    if q.itemsize == 2 and scoring.softcap is None:
        # A product is rounded only after the shift, which softmax ignores. So the logits that matter keep their
        # precision if it brings them near zero, and the largest is mostly a near key's or the first one's.
        near = masked(products(k[:, -2 * _QUERY_CHUNK :], shift)).amax(-1, keepdim=True)
        shift = near.maximum(products(k[:, :1], shift)).detach()
    return masked(products(k, shift)).softmax(-1)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """q [1, G, T, D] on one head's k, v [N, D], where `mask` [T, N] says what each query sees."""
    k, v = k[None, None], v[None, None]
    if not _products_are_faster(q, k):
        q, k, v = q.float(), k.float(), v.float()
        if scoring.softcap is None:
            return scaled_dot_product_attention(q, k, v, mask, scale=scoring.scale, enable_gqa=True)
    seen_by_all = 0 if scoring.window else int(mask.sum(1).min()) - 1
    return (_weights(q.flatten(1, 2), k[0], ~mask[:, seen_by_all:], scoring) @ v[0]).view(q.shape)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap
