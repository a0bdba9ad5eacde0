"""Attention over pages without generated kernels: a row at a time, on a copy of its pages."""

import torch
from torch import Tensor

from flexdkv.attention.dense import Scoring, masked_attention
from flexdkv.cache.allocator import NO_PAGE
from flexdkv.cache.metadata import PagedLayer
from flexdkv.cache.pages import PAGE, Pages

_TOKEN_CHUNK = 256


def attention_by_rows(
    q: Tensor, layer: PagedLayer, index: Tensor, scoring: Scoring, dtype: torch.dtype
) -> Tensor:
    """q [rows, T, G, D], where `index` [rows, T] is each token's index in its row, or -1 on padding."""
    out, exact = torch.zeros_like(q), layer.format.exact(layer.metadata.constants)
    for row, own in enumerate(index.cpu()):
        if (end := int(own.max()) + 1) == 0:
            continue
        own = own.where(own >= 0, end - 1)
        first = max(int(own.min()) + 1 - (scoring.window or end), 0) // PAGE * PAGE
        k, v = _tokens(layer.pages, layer.metadata.table[row, first // PAGE : -(-end // PAGE)], dtype)
        if exact is not None and first == 0 and exact.slots[row]:
            k[0], v[0] = exact.key[row], exact.value[row]
        if layer.decoded is not None:
            pages, listed = layer.decoded[0], layer.decoded[1].table[row]
            old_k, old_v = _tokens(pages, listed[listed != NO_PAGE], dtype)
            k, v, first = torch.cat([old_k, k]), torch.cat([old_v, v]), first - len(old_k)
        for start in range(0, len(own), _TOKEN_CHUNK):
            tokens = slice(start, start + _TOKEN_CHUNK)
            seen = int(own[tokens].max()) + 1 - first
            mask = scoring.sees(
                own[tokens, None].to(q.device), torch.arange(first, first + seen, device=q.device)
            )
            queries = q[None, row, tokens].transpose(1, 2).to(dtype)
            out[row, tokens] = masked_attention(queries, k[:seen], v[:seen], mask, scoring)[0].transpose(0, 1)
    return out


def _tokens(pages: Pages, listed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    k, v = pages.map(lambda x: x[listed]).widened(dtype)
    return k.flatten(0, 1), v.flatten(0, 1)
