"""Indexing that the CPU's FlexAttention template can compile, in its mask and score functions and after it.

The template renames its size variables by text substitution, which can corrupt the name of any other size
in the function. Plain indexing names a table's dynamic sizes: for strides, bounds and negative indices.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order


def in_memory(flat: Tensor) -> Tensor:
    """Makes Inductor store a 1-D tensor, which it would otherwise recompute wherever it is read."""
    return force_stride_order(flat, (1,))


def unfused(out: Tensor, integers: Tensor) -> Tensor:
    """The template's output, read by an index that depends on data. It fails if Inductor offers it an epilogue."""
    zero = integers.flatten()[0].clamp(0, 0)
    if len(out) == 1:  # Inductor drops an index into a dimension of size 1
        return out[..., torch.arange(out.shape[-1]) + zero]
    return out[torch.arange(len(out)) + zero]


def lookup(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, for a 1-D table."""
    if table.is_cuda:
        return table[index]
    return torch.ops.aten._unsafe_masked_index(table, index >= 0, [index], 0)


def flat_lookup(table: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """(row, column) -> entry, for a 2-D table of any width."""
    if table.is_cuda:
        return lambda row, column: table[row, column]
    # The template can capture only tensors that are already in memory. Inductor puts none there that has
    # one element or reads nothing, hence the second entries, and the last term, which is zero.
    flat = table.flatten().repeat(2) if table.numel() == 1 else table.flatten()
    row_starts = torch.arange(table.shape[0] + 1) * table.shape[1] + table[0, 0].clamp(0, 0)
    entries, starts = in_memory(flat), in_memory(row_starts)
    return lambda row, column: lookup(entries, lookup(starts, row) + column)
