"""Attention from a few rows to a gated context, differentiable in the gates.

Both paths take:
    q        [Hkv, G * T, D]   scaled queries, with each KV head's group folded into its rows
    k, v     [Hkv, N, D]       ungated keys and values, the rows' own among them
    visible  [G * T, N]        which of those each row sees
    bias     [Hkv, C]          the log gate of each context token; -inf drops it
    context  2 x [Hkv, C, D]   keys and values, which take no gradient
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, flex_attention
from torch.nn.functional import pad

from flexdkv import devices
from flexdkv.attention.dense import soft_cap
from flexdkv.attention.flex import kernel_options

KeysAndValues = tuple[Tensor, Tensor]

_FLEX_ROWS = 512  # every call has this many rows, so the kernel compiles once per context length
_A100_SHARED_MEMORY = 163 * 1024
_CPU_ROWS = 192  # rows whose logits are held at once
_CPU_KEY_STEP = 256  # oneDNN builds a kernel for each new shape, so key counts are rounded up to this


def gated_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, bias: Tensor, context: KeysAndValues, cap: float | None
) -> Tensor:
    """One softmax over the gated context and the visible keys; returns [Hkv, G * T, D]."""
    card = devices.card_of(q.device)
    attend = flex_gated_attention if card and card.compiles(q.dtype) else _GatheredAttention.apply
    return attend(q, k, v, visible, bias, context, cap)


def flex_gated_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, bias: Tensor, context: KeysAndValues, cap: float | None
) -> Tensor:
    """FlexAttention reads the context where it lies; the other keys join through its log-sum-exp."""
    logits = soft_cap((q @ k.mT).float(), cap).masked_fill(~visible, -torch.inf)
    if not bias.shape[1]:
        return logits.softmax(-1).to(v.dtype) @ v
    rows = q.shape[1]
    read = _compiled_read() if devices.card_of(q.device) else _read_context
    chunks = pad(q, (0, 0, 0, -rows % _FLEX_ROWS)).split(_FLEX_ROWS, 1)
    # Lengths, times the inputs that take a gradient.
    with torch.compiler.config.patch(recompile_limit=64):  # type: ignore[attr-defined]
        parts = [read(chunk.contiguous(), bias, *context, cap, _tiles(q)) for chunk in chunks]
    out, log_sum = (torch.cat(part, 1)[:, :rows] for part in zip(*parts, strict=True))
    weights = torch.cat([log_sum[..., None], logits], -1).softmax(-1).to(v.dtype)
    return weights[..., :1] * out + weights[..., 1:] @ v


def _tiles(q: Tensor) -> dict[str, int] | None:
    """torch chooses its tiles for an A100 or better, and they overflow a smaller card's shared memory."""
    card, width = devices.card_of(q.device), q.shape[-1]
    if card is None or card.shared_memory >= _A100_SHARED_MEMORY:
        return None
    forward = kernel_options(q.device, 1, None, width, q.itemsize, q.itemsize, False)
    side = 16 if card.capability < (8, 0) or q.itemsize > 2 or width > 256 else 32 if width > 128 else 64
    return {
        **{f"fwd_{name}": forward[name] for name in ("BLOCK_M", "BLOCK_N", "num_stages", "num_warps")},
        **{f"bwd_BLOCK_{name}": side for name in ("M1", "N1", "M2", "N2")},
        "bwd_num_stages": 1,
    }


def _read_context(
    q: Tensor, bias: Tensor, k: Tensor, v: Tensor, cap: float | None, tiles: Any
) -> tuple[Tensor, Tensor]:
    # A gate per token, not per bin: the gradient's atomic adds would collide on a shared entry.
    def add_gate(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return soft_cap(score, cap) + bias[h, kv_idx]

    out, aux = flex_attention(
        q[None], k[None], v[None], add_gate, scale=1.0, kernel_options=tiles, return_aux=AuxRequest(lse=True)
    )
    assert aux.lse is not None
    return out[0], aux.lse[0]


@cache
def _compiled_read() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_read_context, dynamic=False, fullgraph=True)


class _GatheredAttention(torch.autograd.Function):
    """For a CPU, where FlexAttention has no backward pass, and for a GPU that cannot compile it.

    It multiplies by open tokens only, and recomputes the weights in the backward pass rather than keep them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        visible: Tensor,
        bias: Tensor,
        context: KeysAndValues,
        cap: float | None,
    ) -> Tensor:
        out = torch.empty_like(q)
        for head in range(len(q)):
            _, keys, values, offsets = _gather(head, k, v, bias, context)
            for rows, weights, _ in _weights(q[head], keys, offsets, visible, cap):
                torch.mm(weights, values, out=out[head, rows])
        ctx.save_for_backward(q, k, v, visible, bias, out)
        ctx.context, ctx.cap = context, cap
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, visible, bias, out = ctx.saved_tensors
        d_out, own = d_out.contiguous(), slice(-k.shape[1], None)
        d_q, d_k, d_v, d_bias = (
            torch.empty_like(q),
            torch.zeros_like(k),
            torch.zeros_like(v),
            torch.zeros_like(bias),
        )
        mean_gain = (d_out.float() * out).sum(-1, keepdim=True).to(q.dtype)
        for head in range(len(q)):
            tokens, keys, values, offsets = _gather(head, k, v, bias, ctx.context)
            d_offsets = torch.zeros(len(keys), device=q.device)
            for rows, weights, capped in _weights(q[head], keys, offsets, visible, ctx.cap):
                d_logits = (d_out[head, rows] @ values.T).sub_(mean_gain[head, rows]).mul_(weights)
                d_offsets += d_logits.sum(0)
                if capped is not None:
                    d_logits *= 1 - (capped / ctx.cap) ** 2
                torch.mm(d_logits, keys, out=d_q[head, rows])
                d_k[head].addmm_(d_logits[:, own].T, q[head, rows])
                d_v[head].addmm_(weights[:, own].T, d_out[head, rows])
            d_bias[head, tokens] = d_offsets[: len(tokens)]
        return d_q, d_k, d_v, None, d_bias, None, None


def _gather(
    head: int, k: Tensor, v: Tensor, bias: Tensor, context: KeysAndValues
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A head's open tokens; then keys, values and logit offsets for those, padding, and the ungated keys."""
    tokens = bias[head].isfinite().nonzero()[:, 0]
    count, own = len(tokens), k.shape[1]
    padding = -(count + own) % _CPU_KEY_STEP
    keys, values = (k.new_zeros(count + padding + own, k.shape[2]) for _ in range(2))
    for joined, past, new in zip((keys, values), context, (k, v), strict=True):
        torch.index_select(past[head], 0, tokens, out=joined[:count])
        joined[-own:] = new[head]
    offsets = pad(pad(bias[head, tokens], (0, padding), value=-torch.inf), (0, own))
    return tokens, keys, values, offsets.to(k.dtype)


def _weights(
    q: Tensor, keys: Tensor, offsets: Tensor, visible: Tensor, cap: float | None
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """For each chunk of rows: its attention weights, and its logits if they were capped."""
    for start in range(0, len(q), _CPU_ROWS):
        rows = slice(start, start + _CPU_ROWS)
        capped = None if cap is None else soft_cap(q[rows] @ keys.T, cap)
        logits = torch.addmm(offsets, q[rows], keys.T) if capped is None else capped + offsets
        logits[:, -visible.shape[1] :].masked_fill_(~visible[rows], -torch.inf)
        yield rows, logits.softmax(-1), capped
