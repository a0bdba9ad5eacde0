"""Attention over the pool: store the new tokens, then one FlexAttention call.

Each row is a batch entry of the call, and its group of query heads is folded into the query length. That
serves ragged heads, shared blocks and any group size with one kernel.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from flexdkv.pool.codec import Operands, widen
from flexdkv.pool.compiling import per_sequence
from flexdkv.pool.dense import Scoring, masked_attention, soft_cap
from flexdkv.pool.layout import LayerState
from flexdkv.pool.lookup import flat_lookup, in_memory, lookup, unfused
from flexdkv.pool.storage import BLOCK

_PLAIN_TOKEN_CHUNK = 256


class Step(NamedTuple):
    """Where a forward pass's tokens go; the same for every layer."""

    start: Tensor  # int32 [B]: real tokens seen before the pass
    position: Tensor  # int32 [B, T]: real tokens count on from `start`, and pads come after them
    pads: Tensor  # int32 [B]

    @classmethod
    def of(cls, start: Tensor, real: Tensor) -> "Step":
        """For a pass in which `real`, bool [B, T], marks the tokens that are not padding."""
        pads_so_far = (~real).cumsum(1)
        offset = torch.where(real, real.cumsum(1) - 1, real.shape[1] - pads_so_far)
        return cls(start, (start[:, None] + offset).int(), (~real).sum(1, dtype=torch.int32))

    def marked(self) -> "Step":
        return Step(per_sequence(self.start), per_sequence(self.position, 1), per_sequence(self.pads))


def attend(state: LayerState, step: Step, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """Append k, v [B, Hkv, T, D] to their rows and attend q [B, Hq, T, D] to all that the rows hold."""
    batch, heads, length, width = k.shape
    group = q.shape[1] // heads
    index = step.position.repeat_interleave(heads, 0) - state.dropped[:, None]  # [rows, T]

    block = state.table.gather(1, (index // BLOCK).clamp(max=state.table.shape[1] - 1).long())
    encoded = state.codec.encode(k.flatten(0, 1), v.flatten(0, 1), state.constants)
    for page, tokens in zip(state.pages, encoded, strict=True):
        page[block, index % BLOCK] = tokens

    operands = state.codec.operands(_fold(q, heads), state.pages, state.constants)
    if torch.compiler.is_compiling():
        mask = _block_mask(state, step, index, group, scoring.window)
        out = _flex(operands, mask, scoring, decoding=length == 1)
    else:
        out = _plain(operands, state, index, scoring)
    out = state.codec.restore(out, state.constants)
    return out.view(batch, heads, length, group, width).transpose(2, 3).flatten(1, 2)


def _fold(q: Tensor, heads: int) -> Tensor:
    """[B, Hq, T, D] to [rows, 1, T * G, D], token-major so that a block of queries spans few tokens."""
    group = q.shape[1] // heads
    row = torch.arange(len(q) * heads, device=q.device)[:, None, None]
    query = torch.arange(q.shape[2] * group, device=q.device)
    # A gather, not a reshape: the CPU back end reads the shape of the buffer beneath any view.
    return q[row // heads, row % heads * group + query % group, query // group]


def visible(index: Tensor, last_visible: Tensor, window: int | None) -> Tensor:
    """Whether a query sees the slot with this index in its row."""
    causal = index <= last_visible
    return causal if window is None else causal & (index > last_visible - window)


def _block_mask(state: LayerState, step: Step, index: Tensor, group: int, window: int | None) -> BlockMask:
    """`index` [rows, T] is each new token's index in its row."""
    table, (rows, length), blocks = state.table, index.shape, state.pages[0].shape[0]
    heads, queries, decoding = rows // len(step.start), length * group, bool(length == 1)
    stored, pads = step.start.repeat_interleave(heads) - state.dropped, step.pads.repeat_interleave(heads)
    first_index, last_visible = flat_lookup(state.first_index), flat_lookup(index)

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        # The decoding kernel also asks about queries past the end.
        token = query * 0 if decoding else query // group
        return visible(first_index(row, slot // BLOCK) + slot % BLOCK, last_visible(row, token), window)

    def listing(begin: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
        """Columns [begin, end) of the table for each block of queries, padded to span the pool.

        CUDA's general kernel finds a row's list by the stride of the head dimension. That has size 1, so
        Inductor would give it stride 0, unless these are views of flat tensors.
        """
        columns = (begin[..., None] + torch.arange(blocks, device=table.device)).clamp(max=table.shape[1] - 1)
        listed = table[:, None].expand(-1, end.shape[1], -1).gather(2, columns)
        counts = in_memory((end - begin).int().flatten())
        return counts.view(rows, 1, -1), in_memory(listed.flatten()).view(rows, 1, -1, blocks)

    first_query = torch.arange((queries + BLOCK - 1) // BLOCK, device=table.device) * BLOCK
    last_token = (first_query + BLOCK - 1).clamp(max=queries - 1) // group
    end = ((stored[:, None] + last_token) // BLOCK + 1).clamp(max=table.shape[1])  # [rows, query blocks]
    begin = torch.zeros_like(end)
    full: tuple[Any, Any] = (None, None)
    if window is not None:
        first_token = (first_query // group - pads[:, None]).clamp(min=0)
        begin = (stored[:, None] + first_token - window + 1).clamp(min=0) // BLOCK
    elif not table.is_cuda:  # skipping the mask on filled blocks pays on a CPU, but costs a GPU a second loop
        filled = (stored[:, None] // BLOCK).minimum(end)
        full, begin = listing(begin, filled), filled
    return BlockMask.from_kv_blocks(
        *listing(begin, end),
        *full,
        BLOCK_SIZE=BLOCK,
        mask_mod=mask_mod,
        seq_lengths=(queries, blocks * BLOCK),
        compute_q_blocks=False,
    )


def _flex(operands: Operands, mask: BlockMask, scoring: Scoring, *, decoding: bool) -> Tensor:
    q, k, v, key_scale = operands
    options = kernel_options(q, k, decoding=decoding)
    # Only the GPU kernel widens 8-bit numbers as it reads them. A CPU both widens and attends fastest in float32.
    if not q.is_cuda and k.dtype != q.dtype:
        q, k, v = q.float(), widen(k), widen(v)
    slot_scale = None if key_scale is None else key_scale.flatten()

    def score_mod(score: Tensor, row: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        if slot_scale is not None:
            score = score * lookup(slot_scale, slot)
        return soft_cap(score, scoring.softcap)

    k, v = k.flatten(0, 1)[None, None], v.flatten(0, 1)[None, None]
    out: Any = flex_attention(q, k, v, score_mod, mask, scoring.scale, kernel_options=options)
    return (out if q.is_cuda else unfused(out, mask.kv_num_blocks)).to(operands.q.dtype)


def kernel_options(q: Tensor, k: Tensor, *, decoding: bool) -> Any:
    if not q.is_cuda:
        # No multiple of BLOCK, which rules out the one-query kernel: torch may pick that from a shape
        # that is not the query's, and it then returns garbage.
        return {"PARTITION_SIZE": 1}
    if not decoding:  # the decoding kernel's tile follows the query length, which here is dynamic
        return {"FORCE_USE_FLEX_ATTENTION": True}
    if not _is_hopper(q.device) or q.shape[-1] > 128 or q.dtype == torch.float32:
        return {"SPLIT_KV": 64}  # torch's own tiles, which fit any GPU's shared memory
    tiles = {"BLOCK_N": 64, "num_warps": 2} if k.dtype != q.dtype else {"BLOCK_N": 128, "num_warps": 4}
    return {"SPLIT_KV": 128, "num_stages": 3, "IS_DIVISIBLE": True, **tiles}


@torch.compiler.assume_constant_result
def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


def _plain(operands: Operands, state: LayerState, last_visible: Tensor, scoring: Scoring) -> Tensor:
    """The same attention without generated kernels: a row at a time, on a copy of its blocks."""
    q, k, v, key_scale = operands
    length, offsets = last_visible.shape[1], torch.arange(BLOCK, device=q.device)
    out = torch.empty_like(q)
    # Views of shape [rows, 1, G, T, D].
    q_heads, out_heads = (x.unflatten(2, (length, -1)).transpose(2, 3) for x in (q, out))
    for row, first_index in enumerate(state.first_index):
        starts, blocks = first_index.sort()
        blocks = blocks[: int((starts <= last_visible[row].max()).sum())]
        index = (starts[: len(blocks), None] + offsets).flatten()
        keys, values = (x.index_select(0, blocks).flatten(0, 1) for x in (k, v))
        if key_scale is not None:
            keys, values = widen(keys) * key_scale[blocks].view(-1, 1), widen(values)
        for start in range(0, length, _PLAIN_TOKEN_CHUNK):
            tokens = slice(start, start + _PLAIN_TOKEN_CHUNK)
            last = last_visible[row, tokens, None]
            seen = slice(int((index <= last.max()).sum()))
            mask, queries = visible(index[seen], last, scoring.window), q_heads[row, :, :, tokens]
            out_heads[row, :, :, tokens] = masked_attention(queries, keys[seen], values[seen], mask, scoring)
    return out
