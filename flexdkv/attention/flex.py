"""A GPU's attention over pages: one FlexAttention call, whose BlockMask is the block table."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from flexdkv import devices
from flexdkv.attention.dense import Scoring, soft_cap
from flexdkv.cache.metadata import Metadata
from flexdkv.cache.pages import PAGE, Pages
from flexdkv.torch_private import in_memory

_QUERY_BLOCK = 128
# Queries in a tile, keys in a tile and pipeline stages, fastest first.
_TILES = [(128, 64, 3), (64, 64, 3), (64, 64, 2), (64, 32, 2), (32, 32, 2), (32, 32, 1), (16, 16, 1)]
_DECODING_QUERIES = (16, 32, 64)  # the decoding kernel pads a row's queries to one of these


def flex_paged_attention(
    q: Tensor,
    pages: Pages,
    metadata: Metadata,
    last_visible: Tensor,
    scoring: Scoring,
    first_visible: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of q [rows, T, G, D], for the slots up to `last_visible` [rows, T]."""
    rows, length, group, width = q.shape
    if pages.value_scale is not None:  # the kernel widens 8-bit numbers as it reads them, but not 4-bit ones
        pages = Pages(*pages.widened(q.dtype))
    page_start, key_scale = metadata.page_start, pages.key_scale
    assert page_start is not None
    one_token = True if length == 1 else False  # noqa: SIM210 (`bool` would leave it symbolic)
    last_of_query = last_visible.repeat_interleave(1 if one_token else group, 1)
    # What a mask reads must be stored: Inductor fails to inline its computation into the kernel.
    last = in_memory(last_of_query[:, 0].contiguous() if one_token else last_of_query.contiguous())
    first = None if first_visible is None else in_memory(first_visible.contiguous())

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        index = page_start[slot // PAGE] + slot % PAGE
        seen = scoring.sees(last[row] if one_token else last[row, query], index)
        return seen if first is None else seen & (index >= first[row])

    def score_mod(score: Tensor, row: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        return soft_cap(
            score if key_scale is None else score * key_scale[slot // PAGE, slot % PAGE], scoring.softcap
        )

    k, v = (x.flatten(0, 1)[None, None] for x in (pages.keys, pages.values))
    mask = BlockMask.from_kv_blocks(
        *_page_lists(metadata.table, last_of_query, scoring.window),
        BLOCK_SIZE=(_QUERY_BLOCK, PAGE),
        mask_mod=mask_mod,
        seq_lengths=(length * group, k.shape[2]),
        compute_q_blocks=False,
    )
    padded = next((tile for tile in _DECODING_QUERIES if length * group <= tile), None)
    options = kernel_options(q.device, _fixed(rows), padded, _fixed(width), q.itemsize, k.itemsize, one_token)
    folded = q.reshape(rows, 1, length * group, width)
    out, aux = flex_attention(
        folded, k, v, score_mod, mask, scoring.scale, kernel_options=options, return_aux=AuxRequest(lse=True)
    )
    assert aux.lse is not None
    return out.reshape(q.shape), aux.lse.reshape(rows, length, group)


def _page_lists(table: Tensor, last_of_query: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
    """For each row and block of queries: how many pages it reads, and which."""
    (rows, width), queries = table.shape, last_of_query.shape[1]
    last = last_of_query[:, None]
    if queries > _DECODING_QUERIES[-1]:  # with a spare block, since a count of 1 would get a graph of its own
        query = torch.arange((queries // _QUERY_BLOCK + 2) * _QUERY_BLOCK, device=table.device)
        last = last_of_query[:, query.clamp(max=queries - 1).view(-1, _QUERY_BLOCK)]
    column, end = torch.arange(width, device=table.device), (last.amax(-1) // PAGE + 1).clamp(max=width)
    listed = table[:, None].expand(-1, end.shape[1], -1)
    if window is not None:
        begin = ((last.where(last >= 0, 2**30).amin(-1) - window + 1).clamp(min=0) // PAGE).minimum(end)
        end, listed = end - begin, listed.gather(2, (begin[..., None] + column).clamp(max=width - 1))
    # The general kernel finds a row's list by the stride of the head dimension. That has size 1, so Inductor
    # would give it stride 0, unless these are views of flat tensors.
    return in_memory(end.int().flatten()).view(rows, 1, -1), in_memory(listed.flatten()).view(
        rows, 1, -1, width
    )


def _fixed(size: int) -> int:
    """A size as a constant of the graph, even where a user's `torch.compile` has made it dynamic."""
    return len(list(range(size)))


@torch.compiler.assume_constant_result
def _limits(device: torch.device) -> tuple[int, int]:
    """A plain tuple, since Dynamo cannot read a richer constant."""
    card = devices.card_of(device)
    assert card is not None
    return card.multiprocessors, card.shared_memory


def kernel_options(
    device: torch.device,
    rows: int,
    padded: int | None,
    width: int,
    itemsize: int,
    key_itemsize: int,
    one_token: bool,
) -> Any:
    """The kernel, and the largest tiles that fit the card. `padded` is the queries of a row, if they are few."""
    multiprocessors, shared_memory = _limits(device)

    def fits(queries: int, keys: int, stages: int) -> bool:
        tiles = itemsize * (1 << (width - 1).bit_length()) * (queries + 2 * keys * stages)
        return tiles + 4 * queries * keys + 2048 <= shared_memory

    if padded is not None and (tile := next((x for x in _TILES if fits(padded, *x[1:])), None)):
        # Rows are cut into enough parts to keep every multiprocessor busy, however ragged they are.
        parts = min(max(8 * multiprocessors * 16 // (rows * padded), 1), 128)
        return {
            "BACKEND": "TRITON_DECODE",
            "SPLIT_KV": 1 << (parts.bit_length() - 1),
            "BLOCK_M": padded,
            "BLOCK_N": tile[1],
            "num_stages": tile[2],
            "num_warps": 2 if key_itemsize < itemsize and padded == 16 else 4,
            "IS_DIVISIBLE": one_token,  # pages are whole, and one token's mask reads nothing by query
        }
    queries, keys, stages = next((tile for tile in _TILES if fits(*tile)), _TILES[-1])
    warps = 8 if queries == 128 else 4
    return {
        "BACKEND": "TRITON",
        "BLOCK_M": queries,
        "BLOCK_N": keys,
        "num_stages": stages,
        "num_warps": warps,
    }
