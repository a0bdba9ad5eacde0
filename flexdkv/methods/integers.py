"""Low-bit integers in groups, and the codecs of ResidualKV's full layers."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flexdkv.cache.archive import Archive
from flexdkv.methods.seams import Codec, Launch, Strip
from flexdkv.torch_private import varying

GROUP = 32


def quantize(groups: Tensor, bits: int, dim: int, model_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Round to `bits` between the extremes along `dim`: packed codes, and each group's 16-bit low and step.

    The last dimension is cut into 8 / bits equal runs, and a byte holds one entry of each.
    """
    narrow = torch.bfloat16 if model_dtype == torch.bfloat16 else torch.float16  # Inductor mixes them badly
    groups, top = groups.float(), 2**bits - 1
    least = groups.amin(dim, keepdim=True)
    low = (least - least.abs() * torch.finfo(narrow).eps / 2).to(narrow)  # rounded down, so nothing clips
    step = ((groups.amax(dim, keepdim=True) - low) / top).to(narrow)
    codes = ((groups - low) / step).nan_to_num(0, 0, 0).round().clamp(0, top).to(torch.uint8)
    runs = (run << bits * number for number, run in enumerate(codes.chunk(8 // bits, -1)))
    return functools.reduce(torch.bitwise_or, runs), low, step


def dequantize(codes: Tensor, low: Tensor, step: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    # Run by run, which gives Inductor plain loops that it vectorises.
    count = 8 // bits
    lows, steps = (
        x.float().expand(*x.shape[:-1], codes.shape[-1] * count).chunk(count, -1) for x in (low, step)
    )
    runs = [((codes.int() >> bits * run) & (2**bits - 1)) * steps[run] + lows[run] for run in range(count)]
    return torch.cat([run.to(dtype) for run in runs], -1)


def appended(old: Mapping[str, Tensor], new: Mapping[str, Tensor], dim: int) -> dict[str, Tensor]:
    """`old` with `new` joined on. The result is always a copy, so no view keeps a dense tensor alive."""
    return {
        **old,
        **{name: torch.cat([old[name], x] if name in old else [x], dim) for name, x in new.items()},
    }


@dataclass(frozen=True)
class Int4(Codec):
    """KIVI's layout: keys in groups of 32 tokens per channel, values in groups of 32 channels per token."""

    def encode(self, archive: Archive, strip: Strip) -> Archive:
        k, v = strip.k[:, strip.coded], strip.v[:, strip.coded]
        keys = quantize(k.unflatten(1, (-1, GROUP)), 4, -2, k.dtype)
        values = quantize(v.unflatten(2, (-1, math.gcd(GROUP, v.shape[2]))), 4, -1, v.dtype)
        parts = dict(zip(_PARTS, (*keys, *values, k[:, :0]), strict=True))
        return replace(archive, tensors=appended(archive.tensors, parts, 1))

    def decode(
        self, archive: Archive, layer: int, picks: Tensor | None, launch: Launch
    ) -> tuple[Tensor, Tensor]:
        parts = [varying(archive.tensors[name], 1) for name in _PARTS[:-1]]
        return launch(_decode_int4, parts[:3], parts[3:], archive.tensors["like"].dtype)


_PARTS = ("key_codes", "key_low", "key_step", "value_codes", "value_low", "value_step", "like")


def _decode_int4(keys: list[Tensor], values: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    k, v = (
        dequantize(keys[0], keys[1], keys[2], 4, dtype),
        dequantize(values[0], values[1], values[2], 4, dtype),
    )
    return k.flatten(1, 2), v.flatten(2)


@dataclass(frozen=True)
class Verbatim(Codec):
    """Archives tokens as they are, for a layer whose old tokens a reader must be able to rank."""

    def encode(self, archive: Archive, strip: Strip) -> Archive:
        parts = {"k": strip.k[:, strip.coded], "v": strip.v[:, strip.coded]}
        return replace(archive, tensors=appended(archive.tensors, parts, 1))

    def decode(
        self, archive: Archive, layer: int, picks: Tensor | None, launch: Launch
    ) -> tuple[Tensor, Tensor]:
        return archive.tensors["k"], archive.tensors["v"]
