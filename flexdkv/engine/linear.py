"""Lets Inductor generate the matrix products of a CPU decode step, which have few rows."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flexdkv.engine.compile import can_compile, run_compiled
from flexdkv.torch_private import in_memory, varying

_LARGE_HEAD = 2**20  # weights; below this, calling a compiled graph costs more than it saves
_FEW_ROWS = {1: 8, 2: 8, 4: 16}  # by a weight's bytes: with more rows than this, the libraries catch up
_ROW_BLOCK = 4  # rows that share each load of a weight; with more, a CPU no longer reads far enough ahead
_OUTPUT_BLOCK = 32  # outputs whose weights stay in the cache for the next block of rows


class RowProducts(TorchFunctionMode):
    """Within a compiled region, rewrites `linear` on a few rows as a multiply and a sum.

    The BLAS libraries read a weight at a third of the memory's speed in that case. The reduction also reads
    torchao's int8 weights as they are.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.linear and not kwargs and _has_few_rows(*args[:2]):
            return _row_product(*args)
        if func is Tensor.unflatten:  # Dynamo cannot trace the method under a mode
            func = torch.unflatten
        return func(*args, **(kwargs or {}))


def head_forward(head: nn.Linear, input: Tensor) -> Tensor:
    """The output layer, which in a small model is a fifth of the weights."""
    eager = not (
        torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling() or torch.is_autocast_enabled("cpu")
    )
    large = head.weight.numel() >= _LARGE_HEAD
    if eager and large and _has_few_rows(input, head.weight) and can_compile(input.device, input.dtype):
        with torch.inference_mode(False), torch.no_grad():
            rows = varying(input.reshape(-1, input.shape[-1]).clone(), 0)
            return run_compiled(_row_product, rows.device, rows, head.weight, head.bias).view(
                *input.shape[:-1], -1
            )
    return nn.Linear.forward(head, input)


def _has_few_rows(x: Tensor, weight: Tensor) -> bool:
    int8 = _is_int8(weight)
    known = int8 or type(weight) in (Tensor, nn.Parameter)  # other quantised weights bring their own kernels
    if not known or x.device.type != "cpu" or x.dtype != weight.dtype:
        return False
    return 0 < x.numel() // x.shape[-1] <= _FEW_ROWS.get(1 if int8 else x.dtype.itemsize, 0)


def _is_int8(weight: Any) -> bool:
    """Whether this is what torchao's `Int8WeightOnlyConfig` makes, with one scale for each output."""
    if type(weight).__name__ != "Int8Tensor":  # by name, since torchao is slow to import
        return False
    weight_only = weight.act_quant_kwargs is None and weight.act_pre_scale is None
    return weight_only and weight.scale.shape == (weight.shape[0], 1)


def _row_product(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).float()
    if _is_int8(weight):
        out = _products(rows, weight.qdata)
        if weight.zero_point is not None:
            out = out - rows.sum(-1, keepdim=True) * weight.zero_point.T
        out = out * weight.scale.T
    else:
        out = _products(rows, weight)
    return (out if bias is None else out + bias).to(x.dtype).reshape(*x.shape[:-1], -1)


def _products(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, for float32 rows [R, K] and a weight [O, K]."""
    count, (outputs, width) = rows.shape[0], weight.shape
    block = 1 if count == 1 else _ROW_BLOCK
    filled = torch.arange((count + block - 1) // block * block).clamp(max=count - 1)
    # Stored, or Inductor would repeat the norm before this product for each of its outputs.
    blocks = in_memory(rows[filled]).view(-1, block, 1, width)
    tiles = weight.view(-1, 1, math.gcd(outputs, _OUTPUT_BLOCK), width).float()
    # Inductor puts these sums in one loop. [output blocks, row blocks, rows, outputs]
    sums = torch.stack([_sum(tiles * row, weight.dtype) for row in blocks.unbind(1)], 2)
    return in_memory(sums.permute(1, 2, 0, 3).contiguous()).view(-1, outputs)[:count]


def _sum(terms: Tensor, stored: torch.dtype) -> Tensor:
    """`terms.sum(-1)`. Memory delivers int8 faster than one chain of additions takes it: add vectors in pairs."""
    if stored != torch.int8 or terms.shape[-1] % 32:
        return terms.sum(-1)
    even, odd = terms.unflatten(-1, (-1, 2, 16)).unbind(-2)
    return (even + odd).sum((-2, -1))
