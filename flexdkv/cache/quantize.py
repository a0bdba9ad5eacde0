"""Page formats: how a token's key and value are stored in its slot.

Attention reads the stored numbers directly. A format centres and scales each channel of a row, and that folds
away: the keys' scale moves into the query, their centre shifts a query's logits alike, which softmax ignores,
and the values' scale and centre apply to the output.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from flexdkv.cache.pages import Pages, pack_nibbles
from flexdkv.torch_private import in_memory

_STEP = 0.335  # of a token's root mean square: the best of 16 even steps for a normal distribution


class Statistics(NamedTuple):
    """What a format fits its constants to, in one sequence and layer."""

    k: Tensor  # [heads, n, D]: like the keys that will be stored
    v: Tensor
    query_size: Tensor  # [heads, D]: each channel's root mean square
    first: Tensor  # [heads, 2, D]: the key and value of each row's first token
    has_first: Tensor  # bool [heads]: false if the row keeps none of the prompt
    is_capped: bool  # the logits pass through tanh, which does not ignore a shift


class Exact(NamedTuple):
    """A row's first token, unrounded. It draws so much attention that it stands in for its slot."""

    key: Tensor  # [rows, D], in the units of the stored keys
    value: Tensor
    slots: Tensor  # int32 [rows]: 1, or 0 if there is none


@dataclass(frozen=True)
class Format:
    """Stores keys and values as they are."""

    name: str = "plain"

    def fit(self, statistics: Statistics) -> Tensor:
        """One sequence's constants, [heads, ...]."""
        return statistics.k.new_empty(len(statistics.k), 0)

    def encode(self, k: Tensor, v: Tensor, constants: Tensor) -> Pages:
        """What to store for tokens [rows, T, D], given their rows' constants.

        A masked value still enters a product with zero, so it must be finite. Its key carries the fault instead.
        """
        if v.is_cpu and not torch.compiler.is_dynamo_compiling() and math.isfinite(v.sum()):
            return self._encode(k, v, constants)  # one pass, where the general way takes four
        is_finite = v.abs() < torch.inf
        return self._encode(k.where(is_finite, torch.nan), v.where(is_finite, 0), constants)

    def query(self, q: Tensor, constants: Tensor) -> Tensor:
        """q [rows, T, G, D] in the units of the stored keys."""
        return q

    def restore(self, out: Tensor, constants: Tensor) -> Tensor:
        """Attention's output [rows, T, G, D] in the model's own units."""
        return out

    def exact(self, constants: Tensor) -> Exact | None:
        return None

    def are_valid(self, constants: Tensor) -> bool:
        """Whether `fit` could have given these from finite keys and values."""
        return True

    def example(self, width: int, dtype: torch.dtype) -> tuple[Tensor, Pages]:
        """One head's constants and one stored token, on the host, for their shapes and dtypes."""
        token = torch.ones(1, 1, width, dtype=dtype, device="cpu")
        constants = self.fit(
            Statistics(token, token, token[0], token.repeat(1, 2, 1), token[0, :, 0] > 0, False)
        )
        return constants, self.encode(token, token, constants)

    def check_dtype(self, pages: Pages, dtype: torch.dtype) -> None:
        if self == Format() and pages.keys.dtype != dtype:
            raise ValueError(f"the cache holds {pages.keys.dtype}, but the model runs in {dtype}")

    def _encode(self, k: Tensor, v: Tensor, constants: Tensor) -> Pages:
        return Pages(k, v)


@dataclass(frozen=True)
class EightBit(Format):
    """Constants [heads, 4, D] are the keys' centre and scale, then the values'. Each key has a scale of its own too."""

    dtype: torch.dtype = torch.int8
    top: float = 127
    # Later values stray outside a short prompt's range. Room for them costs int8 precision, but fp8 none.
    value_room: float = 3

    def fit(self, statistics: Statistics) -> Tensor:
        k, v = statistics.k, statistics.v
        key_centre, value_centre = (x.mean(1, dtype=torch.float32) for x in (k, v))
        key_centre *= not statistics.is_capped
        value_scale = _reach(v, value_centre) * self.value_room / self.top
        return torch.stack([key_centre, _reach(k, key_centre), value_centre, value_scale], 1)

    def query(self, q: Tensor, constants: Tensor) -> Tensor:
        return q * constants[:, None, None, 1]

    def restore(self, out: Tensor, constants: Tensor) -> Tensor:
        return out * constants[:, None, None, 3] + constants[:, None, None, 2]

    def are_valid(self, constants: Tensor) -> bool:
        return bool(constants.isfinite().all() and (constants[:, [1, 3]] > 0).all())

    def _encode(self, k: Tensor, v: Tensor, constants: Tensor) -> Pages:
        k, v = _normalised(k, v, constants)
        key_scale = k.abs().amax(-1).clamp(min=1e-6) / self.top
        return Pages(self._round(k / key_scale[..., None]), self._round(v), key_scale)

    def _round(self, x: Tensor) -> Tensor:
        x = x.nan_to_num(0).clamp(-self.top, self.top)
        return (x if self.dtype.is_floating_point else x.round()).to(self.dtype)


@dataclass(frozen=True)
class FourBit(EightBit):
    """Also rotates each token, which spreads its outliers over all channels, and rounds it with a scale of its own.

    Constants [heads, 7, D] go on with the row's exact key and value, and whether it has them.
    """

    def fit(self, statistics: Statistics) -> Tensor:
        (key_spread, key_centre), (value_spread, value_centre) = (
            torch.std_mean(x.float(), 1, correction=0) for x in (statistics.k, statistics.v)
        )
        if statistics.is_capped:
            key_spread, key_centre = key_spread.hypot(key_centre), torch.zeros_like(key_centre)
        # An error in a key's channel costs in proportion to the queries there.
        key_scale = (key_spread.clamp(min=1e-6) / statistics.query_size.clamp(min=1e-6)).sqrt()
        fitted = torch.stack([key_centre, key_scale, value_centre, value_spread.clamp(min=1e-6).sqrt()], 1)
        first = _normalised(statistics.first[:, :1], statistics.first[:, 1:], fitted)
        has_first = statistics.has_first[:, None, None].expand_as(first[0])
        return torch.cat([fitted, *map(_rotated, first), has_first], 1)

    def query(self, q: Tensor, constants: Tensor) -> Tensor:
        return _rotated(super().query(q, constants))

    def restore(self, out: Tensor, constants: Tensor) -> Tensor:
        return super().restore(_rotated(out.float()), constants)

    def exact(self, constants: Tensor) -> Exact:
        return Exact(constants[:, 4], constants[:, 5], (constants[:, 6, 0] > 0).int())

    def _encode(self, k: Tensor, v: Tensor, constants: Tensor) -> Pages:
        narrow = torch.float16 if k.dtype == torch.float16 else torch.bfloat16  # Inductor mixes the two badly
        (keys, key_scale), (values, value_scale) = (
            _nibbles(_rotated(x)) for x in _normalised(k, v, constants)
        )
        value_scale = value_scale.nan_to_num(0).clamp(max=torch.finfo(narrow).max)
        return Pages(keys, values, key_scale.to(narrow), value_scale.to(narrow))


FORMATS = {
    format.name: format
    for format in (Format(), EightBit("int8"), EightBit("fp8", torch.float8_e4m3fn, 448, 16), FourBit("int4"))
}


def _normalised(k: Tensor, v: Tensor, constants: Tensor) -> tuple[Tensor, Tensor]:
    key_centre, key_scale, value_centre, value_scale = constants[:, None, :4].unbind(2)
    return (k - key_centre) / key_scale, (v - value_centre) / value_scale


def _reach(x: Tensor, centre: Tensor) -> Tensor:
    """Each channel's largest distance from its centre."""
    return torch.maximum(x.amax(1) - centre, centre - x.amin(1)).clamp(min=1e-6)


def _nibbles(x: Tensor) -> tuple[Tensor, Tensor]:
    """Packed codes, and the scale at which they are as long as `x` in its own direction: so no logit shrinks."""
    power = x.square().mean(-1)
    codes = (x / (_STEP * power.sqrt()[..., None]) + 8).nan_to_num(8).floor().clamp(0, 15)
    return pack_nibbles(codes), power / (x * (codes - 7.5)).mean(-1).clamp(min=1e-20)


def _rotated(x: Tensor) -> Tensor:
    """Float32 [rows, T, ..., D] times a Hadamard matrix, which is its own inverse.

    A width that is no power of two is rotated in blocks of the largest one that divides it.
    """
    size = min(x.shape[-1] & -x.shape[-1], 256)
    index = torch.arange(size, dtype=torch.int32, device=x.device)
    bits = index[:, None] & index
    for shift in (4, 2, 1):
        bits = bits ^ (bits >> shift)  # the lowest bit becomes the parity of all eight
    matrix, blocks = (1 - 2 * (bits & 1)) * size**-0.5, torch.unflatten(x, -1, (-1, size))
    if torch.compiler.is_dynamo_compiling() and x.shape[1] == 1:  # too small to be worth a library's call
        return (in_memory(blocks)[..., None, :] * in_memory(matrix)).sum(-1).flatten(-2)
    return (blocks.reshape(-1, size) @ matrix).float().view(x.shape)
