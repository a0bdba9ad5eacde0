"""Attention over pages: store the new tokens, then read all that the rows hold.

A row is a (sequence, KV head) pair with a list of pages. It is a batch entry of the kernel, and its group of
query heads joins its tokens. So one kernel serves ragged heads, shared pages and any group size.
"""

import torch
from torch import Tensor

from flexdkv.attention.dense import Scoring
from flexdkv.attention.flex import flex_paged_attention
from flexdkv.attention.rows import attention_by_rows
from flexdkv.attention.split_k import NO_LOGIT, split_k_attention
from flexdkv.cache.allocator import NO_PAGE
from flexdkv.cache.metadata import Metadata, PagedLayer
from flexdkv.cache.pages import PAGE, Pages


def attend(layer: PagedLayer, positions: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """Append k, v [B, Hkv, T, D] to their rows, and attend q [B, Hq, T, D] to them. Gives [B, Hq, T, D].

    `positions`, int32 [B, T], counts each sequence's real tokens, and is -1 on padding.
    """
    (batch, heads, length, width), (format, pages, metadata, _) = k.shape, layer
    positions = positions.repeat_interleave(heads, 0)
    index = torch.where(positions < 0, -1, positions - metadata.dropped[:, None])  # [rows, T], in the row

    column = (index // PAGE).clamp(0, metadata.table.shape[1] - 1).long()
    page = torch.where(index < 0, NO_PAGE, metadata.table.gather(1, column))  # with `index`, the slot mapping
    new = format.encode(k.flatten(0, 1), v.flatten(0, 1), metadata.constants)
    for stored, tokens in zip(pages.tensors(), new.tensors(), strict=True):
        stored[page, index % PAGE] = tokens  # through a view, Inductor would copy the whole pool

    group = q.shape[1] // heads  # not left to `reshape`, which would make it depend on the batch size
    queries = format.query(q.reshape(batch * heads, group, length, width).transpose(1, 2), metadata.constants)
    read = _attention_by_kernels if torch.compiler.is_dynamo_compiling() else attention_by_rows
    out = format.restore(read(queries, layer, index, scoring, q.dtype), metadata.constants)  # [rows, T, G, D]
    return out.to(q.dtype).transpose(1, 2).reshape(q.shape)


def _attention_by_kernels(
    q: Tensor, layer: PagedLayer, index: Tensor, scoring: Scoring, dtype: torch.dtype
) -> Tensor:
    """One softmax over the pages, any decoded archive and any exact token, joined by their log-sum-exps."""

    def over(pages: Pages, metadata: Metadata, last: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        # A GPU has work items only for 4 bits, which FlexAttention would have to widen first.
        if metadata.work is not None and (not q.is_cuda or q.shape[1] == 1):
            return split_k_attention(q.float(), pages, metadata.work, last, *scoring, first)
        return flex_paged_attention(q.to(dtype), pages, metadata, last, scoring, first)

    exact = layer.format.exact(layer.metadata.constants)
    parts = [over(layer.pages, layer.metadata, index, None if exact is None else exact.slots)]
    if layer.decoded is not None:
        last = (layer.decoded[1].table != NO_PAGE).sum(1, keepdim=True).int() * PAGE - 1
        parts.append(over(*layer.decoded, last.expand_as(index).contiguous(), None))
    if exact is not None:
        logit = scoring.logits((q * exact.key[:, None, None]).sum(-1))
        seen = scoring.sees(index, 0) & (exact.slots[:, None] > 0)
        parts.append((exact.value[:, None, None], logit.where(seen[..., None], -torch.inf)))
    if len(parts) == 1:
        return parts[0][0]
    shares = torch.stack([log_sum for _, log_sum in parts]).clamp(min=NO_LOGIT).softmax(0)
    first, *others = (share[..., None] * out for share, (out, _) in zip(shares, parts, strict=True))
    return sum(others, first)
