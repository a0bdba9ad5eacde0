"""How a token's key and value are stored in its slot."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from flexdkv.pool.dense import Scoring


class Operands(NamedTuple):
    """What attention reads."""

    q: Tensor  # [rows, 1, queries, D]
    k: Tensor  # [blocks, BLOCK, D], perhaps in a narrower dtype than q
    v: Tensor
    key_scale: Tensor | None = None  # [blocks, BLOCK]; multiplies each key's logit


@dataclass(frozen=True)
class SlotCodec:
    """Stores keys and values as they are. Subclasses may fit constants for each row at prefill."""

    name = "plain"

    def fit(self, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Constants [Hkv, ...] for one sequence, from sample keys and values [Hkv, T, D]."""
        return k.new_empty(len(k), 0)

    def encode(self, k: Tensor, v: Tensor, constants: Tensor) -> tuple[Tensor, ...]:
        """What to store for tokens [rows, T, D], given their rows' constants."""
        return k, v

    def operands(self, q: Tensor, pages: tuple[Tensor, ...], constants: Tensor) -> Operands:
        return Operands(q, *pages)

    def restore(self, out: Tensor, constants: Tensor) -> Tensor:
        """Attention's output [rows, 1, queries, D] in the model's own units."""
        return out


@dataclass(frozen=True)
class EightBit(SlotCodec):
    """Centres and scales each channel of a row, which tames outlier channels, then rounds to 8 bits.

    Attention reads the 8-bit numbers directly. The keys' channel scale moves into the query, and their
    centre shifts a query's logits alike, so softmax ignores it. The values' scale and centre apply to the
    output. Each key also has a scale of its own, so it never clips.
    """

    dtype: torch.dtype

    @property
    def name(self) -> str:  # type: ignore[override]
        return "int8" if self.dtype == torch.int8 else "fp8"

    def fit(self, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """[Hkv, 4, D]: the keys' centre and scale, then the values'."""
        key_centre, value_centre = (x.mean(1, dtype=torch.float32) for x in (k, v))
        if scoring.softcap is not None:  # tanh does not ignore a shift
            key_centre = torch.zeros_like(key_centre)
        # Later values stray far outside a short prompt's range. Room for them costs int8 precision, but fp8 none.
        value_top = self._top / (3 if self.dtype == torch.int8 else 16)
        key_scale, value_scale = _reach(k, key_centre), _reach(v, value_centre) / value_top
        return torch.stack([key_centre, key_scale, value_centre, value_scale], 1)

    def encode(self, k: Tensor, v: Tensor, constants: Tensor) -> tuple[Tensor, ...]:
        key_centre, key_scale, value_centre, value_scale = constants[:, None].unbind(2)
        k = (k - key_centre) / key_scale
        token_scale = k.abs().amax(-1).clamp(min=1e-6) / self._top
        return (
            self._round(k / token_scale[..., None]),
            self._round((v - value_centre) / value_scale),
            token_scale,
        )

    def operands(self, q: Tensor, pages: tuple[Tensor, ...], constants: Tensor) -> Operands:
        return Operands((q * constants[:, None, None, 1]).to(q.dtype), *pages)

    def restore(self, out: Tensor, constants: Tensor) -> Tensor:
        return (out * constants[:, None, None, 3] + constants[:, None, None, 2]).to(out.dtype)

    @property
    def _top(self) -> float:
        return 127.0 if self.dtype == torch.int8 else 448.0

    def _round(self, scaled: Tensor) -> Tensor:
        from torchao.quantization.quant_primitives import _quantize_affine_float8, quantize_affine

        flat, unit = scaled.reshape(-1, 1), scaled.new_ones(1, 1)
        if self.dtype == torch.int8:
            return quantize_affine(flat, (-1, 1), unit, torch.zeros_like(unit), torch.int8).view(scaled.shape)
        return _quantize_affine_float8(flat, unit, self.dtype).view(scaled.shape)


SLOT_CODECS = {
    codec.name: codec for codec in (SlotCodec(), EightBit(torch.int8), EightBit(torch.float8_e4m3fn))
}


def widen(x: Tensor) -> Tensor:
    """`x.float()`. A CPU converts fp8 one number at a time, but does this arithmetic on its bits in vectors."""
    if x.dtype != torch.float8_e4m3fn or x.is_cuda:
        return x.float()
    bits = x.view(torch.int8).int()
    sign, magnitude = (bits >> 7) | 1, bits & 127
    exponent = (magnitude >> 3).clamp(min=1)  # a subnormal has the exponent 1, and no leading bit
    return sign * ((magnitude - 8 * (exponent - 1)) << exponent) * 2.0**-10


def _reach(x: Tensor, centre: Tensor) -> Tensor:
    """Each channel's largest distance from its centre."""
    return torch.maximum(x.amax(1) - centre, centre - x.amin(1)).clamp(min=1e-6)
