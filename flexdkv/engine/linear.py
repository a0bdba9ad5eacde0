"""Lets Inductor generate the matrix products of a CPU decode step, which have few rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flexdkv.engine.compile import can_compile, run_compiled
from flexdkv.torch_private import in_memory, varying

_LARGE_HEAD = 2**20  # weights; below this, calling a compiled graph costs more than it saves
_FEW_ROWS = {2: 6, 4: 16}  # by a number's bytes: with more rows than this, the libraries are faster


class RowProducts(TorchFunctionMode):
    """Within a compiled region, rewrites `linear` on a few rows as a multiply and a sum.

    The BLAS libraries read a weight at a third of the memory's speed in that case; the reduction keeps up.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.linear and not kwargs and _has_few_rows(*args[:2]):
            return _row_product(*args)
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
    plain = type(weight) in (Tensor, nn.Parameter)  # quantised weights bring their own kernels
    if not plain or x.device.type != "cpu" or x.dtype != weight.dtype:
        return False
    return 0 < x.numel() // x.shape[-1] <= _FEW_ROWS.get(x.dtype.itemsize, 0)


def _row_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Stored, or Inductor would repeat the norm before this product for each of its outputs.
    rows = in_memory(x.float().flatten()).view(-1, x.shape[-1])
    # Stored with the outputs outermost, so that each row of the weight is fetched once.
    out = in_memory(torch.sum(weight.float()[:, None] * rows, -1).flatten()).view(len(weight), -1).T
    return (out if bias is None else out + bias).to(x.dtype).reshape(*x.shape[:-1], -1).contiguous()
