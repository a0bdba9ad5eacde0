"""Attention for a few queries, a page at a time, in plain torch that Inductor turns into tight loops.

Each listed page is a work item: it gets a softmax of its own, and a row merges those of its items. So threads
share ragged rows evenly. Products are a multiply and a sum, into which Inductor fuses the gather of the pages
and their widening; `matmul` would copy them. Uncompiled, this is correct but slow.
"""

import torch
from torch import Tensor

from flexdkv.attention.dense import soft_cap
from flexdkv.cache.metadata import Work
from flexdkv.cache.pages import PAGE, Pages, widen_parts
from flexdkv.torch_private import in_memory

NO_LOGIT = -1e30  # the largest of no logits; finite, since -inf less -inf is NaN


def split_k_attention(
    q: Tensor,
    pages: Pages,
    work: Work,
    last_visible: Tensor,
    scale: float,
    softcap: float | None,
    window: int | None,
    first_visible: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For float32 q [rows, T, G, D]: the output, of that shape, and the logits' log-sum-exp [rows, T, G].

    A query sees at most `window` slots of its row, from `first_visible` [rows] to `last_visible` [rows, T].
    If there are none, it gets 0 and -inf. Hidden slots may hold any keys, but their values must be finite.
    """
    page, row, start = work.items.unbind(1)
    logits = _logits(q[row], pages.keys[page])  # [items, T, G, PAGE]
    if pages.key_scale is not None:
        logits = logits * pages.key_scale[page][:, None, None]

    index = start[:, None, None, None] + torch.arange(PAGE, dtype=torch.int32, device=q.device)
    last = last_visible[row][..., None, None]
    seen = index <= last
    if window is not None:
        seen = seen & (index > last - window)
    if first_visible is not None:
        seen = seen & (index >= first_visible[row][:, None, None, None])
    logits = torch.where(seen, soft_cap(logits * scale, softcap), -torch.inf)

    top = in_memory(logits.amax(-1).clamp(min=NO_LOGIT))  # in one loop, each exp would wait for its maximum
    weights = (logits - top[..., None]).exp()
    total = weights.sum(-1)
    if pages.value_scale is not None:
        weights = in_memory(weights * pages.value_scale[page][:, None, None])
    return _merge(top, total, _weighted(weights, pages.values[page]), work.by_row)


def _logits(q: Tensor, keys: Tensor) -> Tensor:
    """q [items, T, G, D] on stored keys [items, PAGE, W] gives [items, T, G, PAGE]."""

    def product(head: Tensor, slots: Tensor) -> Tensor:
        parts = widen_parts(slots[:, None])
        first, *rest = (k * x for k, x in zip(parts, head[:, :, None].chunk(len(parts), -1), strict=True))
        return sum(rest, first).sum(-1)

    sums = [product(head, slots) for head in q.unbind(2) for slots in _halves(keys, 1)]
    return torch.unflatten(torch.cat(sums, -1), -1, (q.shape[2], PAGE))


def _weighted(weights: Tensor, values: Tensor) -> Tensor:
    """Weights [items, T, G, PAGE] on stored values [items, PAGE, W] give [items, T, G, D]."""
    parts = widen_parts(values[:, None])
    parts = _halves(parts[0], -1) if len(parts) == 1 else parts
    sums = [(head[..., None] * part).sum(2) for head in weights.unbind(2) for part in parts]
    return torch.unflatten(torch.cat(sums, -1), -1, (weights.shape[2], -1))


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Splits the dimension that a CPU's vectors run along.

    Inductor puts sums of one shape in one loop. With a sum for each query head and each half, a load serves
    the whole group, the additions do not wait for each other, and a page is read in order.
    """
    return x.chunk(2, dim) if x.is_cpu and x.shape[dim] % 64 == 0 else (x,)


def _merge(top: Tensor, total: Tensor, out: Tensor, by_row: Tensor) -> tuple[Tensor, Tensor]:
    """Joins the items' largest logits and summed weights [items, T, G], and their outputs [items, T, G, D]."""
    listed = by_row[..., None, None] >= 0  # -1 reads another row's item, which may be NaN
    peak = torch.where(listed, top[by_row], NO_LOGIT).amax(0)
    share = (top[by_row] - peak).exp()
    total = torch.where(listed, share * total[by_row], 0).sum(0)  # at least 1, unless nothing is seen
    out = torch.where(listed[..., None], share[..., None] * out[by_row], 0).sum(0)
    return out / total.clamp(min=1)[..., None], peak + total.log()
