"""Lets Inductor generate the one-row matrix products of a CPU decode step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flexdkv.pool.compiling import can_compile, compile_settings, kernel

_LARGE_HEAD = 2**20  # weights; below this, calling a compiled graph costs more than it saves


class RowProducts(TorchFunctionMode):
    """Within a compiled region, rewrites `linear` on a single row as a multiply and a sum.

    The BLAS libraries read a weight at a third of the memory's speed in that case; the reduction keeps up.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.linear and not kwargs and _is_one_row(*args[:2]):
            return _row_product(*args)
        return func(*args, **(kwargs or {}))


def head_forward(head: nn.Linear, input: Tensor) -> Tensor:
    """The output layer, which in a small model is a fifth of the weights."""
    eager = not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    if (
        eager
        and _is_one_row(input, head.weight)
        and head.weight.numel() >= _LARGE_HEAD
        and can_compile("cpu")
    ):
        with compile_settings(), torch.inference_mode(False), torch.no_grad():
            row = input.flatten().clone()
            return kernel(_row_product, "cpu")(row, head.weight, head.bias).view(*input.shape[:-1], -1)
    return nn.Linear.forward(head, input)


def _is_one_row(x: Tensor, weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter)  # quantised weights bring their own kernels
    return plain and x.device.type == "cpu" and x.dtype == weight.dtype and x.numel() == x.shape[-1]


def _row_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = torch.sum(x.float()[..., None, :] * weight.float(), -1)
    return (out if bias is None else out + bias).to(x.dtype)
