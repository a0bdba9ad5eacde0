"""What a page holds, and how its numbers are read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

PAGE = 64  # slots


class Pages(NamedTuple):
    """A key is `widen(keys) * key_scale`, and likewise a value. uint8 holds two 4-bit codes."""

    keys: Tensor  # [pages, PAGE, W]
    values: Tensor
    key_scale: Tensor | None = None  # [pages, PAGE]
    value_scale: Tensor | None = None

    def tensors(self) -> list[Tensor]:
        return [x for x in self if x is not None]

    def map(self, change: Callable[[Tensor], Any]) -> "Pages":
        return Pages(*(None if x is None else change(x) for x in self))  # type: ignore[arg-type]

    def widened(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The keys and values that these stand for."""

        def scaled(stored: Tensor, scale: Tensor | None) -> Tensor:
            if stored.dtype == dtype:
                return stored
            return (widen(stored) if scale is None else widen(stored) * scale[..., None].float()).to(dtype)

        return scaled(self.keys, self.key_scale), scaled(self.values, self.value_scale)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Codes 0 to 15 [..., D] as uint8 [..., D / 2]: the width's first half is in the low bits."""
    low, high = codes.to(torch.uint8).chunk(2, -1)
    return low | high << 4


def widen(stored: Tensor) -> Tensor:
    """Stored numbers [..., W] as float32 [..., D]."""
    parts = widen_parts(stored)
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def widen_parts(stored: Tensor) -> tuple[Tensor, ...]:
    """`widen` in consecutive parts [..., W]. Inductor would store them to join them."""
    if stored.dtype == torch.uint8:
        byte = stored.int()
        return (byte & 15).float() - 7.5, (byte >> 4).float() - 7.5
    if stored.dtype != torch.float8_e4m3fn or stored.is_cuda:
        return (stored.float(),)
    # A CPU converts fp8 one number at a time, but does this arithmetic on its bits in vectors.
    bits = stored.view(torch.int8).int()
    sign, magnitude = (bits >> 7) | 1, bits & 127
    exponent = (magnitude >> 3).clamp(min=1)  # a subnormal has the exponent 1, and no leading bit
    return (sign * ((magnitude - 8 * (exponent - 1)) << exponent) * 2.0**-10,)
