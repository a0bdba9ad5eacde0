"""FreqDepthKV (arXiv 2607.06519): neighbouring layers share what they store."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from flexdkv.architecture import Architecture
from flexdkv.cache.archive import Archive
from flexdkv.cache.pages import PAGE
from flexdkv.methods.basis import channel_weights, principal_directions
from flexdkv.methods.depth_routing import Sharing, route
from flexdkv.methods.rotation import Rotation, split
from flexdkv.methods.seams import Codec, Encoder, Launch, Strip
from flexdkv.torch_private import varying


@dataclass(frozen=True)
class FreqDepthKV(Codec):
    """Evicts nothing. Experimental: the paper's own basis, "dct", fails on the models that we measured."""

    budget: float = 0.5  # the share of the dense bytes
    basis: Literal["pca", "dct"] = "pca"
    block: int | None = (
        None  # layers that share; None is 2 for "pca", whose steps cost in proportion, and 4 for "dct"
    )
    rotation: Any = field(default=None, repr=False)  # set by `for_model`, like `blocks`
    blocks: tuple[tuple[int, ...], ...] = field(default=(), repr=False)

    sink = 4
    tail = 32
    grows = False  # a block's first layer attends before its later layers have keys

    def __post_init__(self) -> None:
        if (
            not 0 < self.budget <= 1
            or (self.block is not None and self.block < 1)
            or self.basis not in ("pca", "dct")
        ):
            raise ValueError("FreqDepthKV needs 0 < budget <= 1, block >= 1 and a basis of 'pca' or 'dct'")

    @property
    def format(self) -> str:
        return f"FreqDepthKV(basis={self.basis!r})"

    def at(self, keep: float) -> "FreqDepthKV":
        return replace(self, budget=keep)

    def for_model(self, architecture: Architecture, rotation: Rotation, *, pruned: bool) -> "FreqDepthKV":
        if pruned:
            raise ValueError(
                "FreqDepthKV needs the same tokens in every layer, so it cannot follow a selector"
            )
        layers = [layer for layer, window in enumerate(architecture.windows) if window is None]
        blocks = layer_blocks(layers, self.block or (2 if self.basis == "pca" else 4))
        if self.basis == "dct" and self.budget < len(blocks) / len(layers):
            raise ValueError(
                f"budget={self.budget} is too small: {len(layers)} layers in {len(blocks)} blocks take at "
                f"least {math.ceil(1000 * len(blocks) / len(layers)) / 1000}"
            )
        return replace(self, rotation=rotation, blocks=blocks)

    def coded_span(self, archive: Archive, tokens: int, head_dim: int) -> slice:
        return super().coded_span(archive, tokens if self.budget < 1 else 0, head_dim)

    def encoder(self) -> Encoder:
        return (_PcaEncoder if self.basis == "pca" else _DctEncoder)(self)

    def decode(
        self, archive: Archive, layer: int, picks: Tensor | None, launch: Launch
    ) -> tuple[Tensor, Tensor]:
        stored = archive.tensors
        if self.basis == "dct":
            k, v = torch.cat([stored["shared"], stored["own"]], 1)
            return k[None], v[None]
        table = self.rotation.table(self.sink + archive.tokens, stored["mean"].device)
        x = torch.addmm(stored["mean"], stored["coordinates"], stored["basis"])
        return launch(
            split, varying(x, 0), varying(table[self.sink :][: archive.tokens], 0), archive.heads, x.dtype
        )

    def coded_share(self, strip: Strip) -> float:
        """The share of their dense bytes left for the coded tokens, once the exact ones are paid for.

        On a short prompt those would take the whole budget, so they get at most half of it.
        """
        tokens, coded = strip.k.shape[1], strip.coded.stop - strip.coded.start
        exact_slots = -(-(tokens - coded) // PAGE) * PAGE + PAGE  # with the page that takes padding
        return max((self.budget * tokens - exact_slots) / coded, self.budget / 2)


class _BlockEncoder(Encoder):
    """Holds strips until a block of layers is complete."""

    codec: FreqDepthKV

    def __init__(self, codec: FreqDepthKV) -> None:
        super().__init__(codec)
        self._waiting: list[Any] = []

    def add(self, strip: Strip) -> None:
        if strip.coded.stop == strip.coded.start:
            self.archives[strip.layer] = [Archive(len(strip.k))]
            return
        self._waiting.append(self.summarise(strip))
        if block := next((block for block in self.codec.blocks if block[-1] == strip.layer), None):
            self.add_block(block, self._waiting, self.codec.coded_share(strip), strip.k.dtype)
            self._waiting = []

    def summarise(self, strip: Strip) -> Any:
        """What to hold of a layer; not all its queries, which are large."""
        raise NotImplementedError

    def add_block(
        self, layers: tuple[int, ...], summaries: list[Any], share: float, dtype: torch.dtype
    ) -> None:
        raise NotImplementedError


class _PcaEncoder(_BlockEncoder):
    def summarise(self, strip: Strip) -> Any:
        rotation = self.codec.rotation
        x = rotation.joined(strip.k, strip.v, strip.positions)[strip.coded]
        return x, channel_weights(strip, len(rotation.frequencies)), len(strip.k)

    def add_block(
        self, layers: tuple[int, ...], summaries: list[Any], share: float, dtype: torch.dtype
    ) -> None:
        parts, weights, heads = zip(*summaries, strict=True)
        x = torch.cat([part.to(parts[0].device) for part in parts], 1)
        tokens, width = x.shape
        rank = max(int((share * tokens - 1) * width / (tokens + width)), 1)  # the basis and mean count too
        coordinates, basis, mean = principal_coordinates(
            x, torch.cat([w.to(x.device) for w in weights]), rank
        )
        on_device = {part.device: coordinates.to(part.device, dtype) for part in parts}
        columns = zip(basis.chunk(len(layers), 1), mean.chunk(len(layers)), strict=True)
        for layer, part, (own_basis, own_mean) in zip(layers, parts, columns, strict=True):
            own = {"basis": own_basis, "mean": own_mean}
            tensors = {name: x.to(part.device, dtype, copy=True).contiguous() for name, x in own.items()}
            self.archives[layer] = [
                Archive(heads[0], tokens, tensors | {"coordinates": on_device[part.device]})
            ]


class _DctEncoder(_BlockEncoder):
    """One price of memory serves the whole model, so nothing is stored until every layer has been seen."""

    def __init__(self, codec: FreqDepthKV) -> None:
        super().__init__(codec)
        self._sharings: list[Sharing] = []
        self._share = 1.0

    def summarise(self, strip: Strip) -> Any:
        return Sharing.probe(strip)

    def add_block(
        self, layers: tuple[int, ...], summaries: list[Any], share: float, dtype: torch.dtype
    ) -> None:
        self._sharings += Sharing.of_block(layers, summaries)
        self._share = share

    def finish(self) -> dict[int, list[Archive]]:
        for sharing, exact in zip(self._sharings, route(self._sharings, self._share), strict=True):
            for layer, archive in zip(sharing.layers, sharing.archives(exact), strict=True):
                self.archives[layer].append(archive)
        return self.archives


def layer_blocks(layers: list[int], size: int) -> tuple[tuple[int, ...], ...]:
    """Two layers at each end, and blocks of `size` between; the remainder comes before the last."""
    end = min(size, 2)
    first, middle, last = layers[:end], layers[end:-end], layers[end:][-end:]
    between = [middle[start : start + size] for start in range(0, len(middle), size)]
    return tuple(tuple(block) for block in (first, *between, last) if block)


def principal_coordinates(x: Tensor, weights: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Coordinates [n, rank], basis [rank, width] and mean, with x near coordinates @ basis + mean."""
    mean = x.mean(0)
    weighted = (x - mean) * weights
    directions = principal_directions(weighted.T @ weighted, rank)
    return weighted @ directions, directions.T / weights, mean
