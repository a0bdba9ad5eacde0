"""ResidualKV (arXiv 2602.08005): a token is a short code for its difference from similar reference tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from flexdkv.architecture import Architecture
from flexdkv.cache.archive import Archive
from flexdkv.cache.pages import widen
from flexdkv.files import PathLike
from flexdkv.methods.basis import channel_weights, principal_directions
from flexdkv.methods.integers import GROUP, Int4, Verbatim, appended, dequantize, quantize
from flexdkv.methods.residual_file import read_codec
from flexdkv.methods.rotation import Rotation, split
from flexdkv.methods.seams import BLOCK, Codec, Launch, Reader, Strip
from flexdkv.torch_private import varying

NEIGHBOURS = 4
_SEARCH_CHUNK = 4096  # tokens whose distances to all references exist at once

Weights = Mapping[str, Tensor]  # "decoder", with a PCA's "importance" or a SwiGLU's "gate", "up" and "down"


@dataclass(frozen=True)
class ResidualKV(Codec):
    """Evicts nothing. A few full layers read all tokens, and pick those that the layers after them decode."""

    codec: PathLike | None = None  # a file from `flexdkv fit-codec`; None fits a PCA basis to each prompt
    code_share: float = 0.25  # that basis's width over a token's, rounded up to a multiple of 32
    untrained: bool = False  # store the whole difference
    bits: int | None = 4  # of a code's entries; None also leaves the references unrounded
    read: float = 0.17  # the share of coded tokens that a sparse layer reads at each step
    full_layers: tuple[int, ...] | None = None  # None is the first `early_layers`, L/4 and 9L/16
    early_layers: int = 3
    full_bits: int = 4  # or 16, which is faster
    stride: int = 10  # between references, at first
    growth: float = 0.001  # of that stride, per token
    rotation: Any = field(default=None, repr=False)  # set by `for_model`, like the fields below
    pruned: bool = field(default=False, repr=False)
    weights: Mapping[int, Weights] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.bits not in (2, 4, None) or self.full_bits not in (4, 16):
            raise ValueError("ResidualKV needs bits of 2, 4 or None, and full_bits of 4 or 16")
        if not 0 < self.read <= 1 or self.stride < 1 or self.growth < 0:
            raise ValueError("ResidualKV needs 0 < read <= 1, stride >= 1 and growth >= 0")
        if not 0 < self.code_share <= 1:
            raise ValueError(f"code_share must be above 0 and at most 1, not {self.code_share}")

    @property
    def format(self) -> str:
        return f"ResidualKV(bits={self.bits}, full_layers={self.full_layers}, full_bits={self.full_bits})"

    def for_model(self, architecture: Architecture, rotation: Rotation, *, pruned: bool) -> "ResidualKV":
        layers = architecture.layers
        full = self.full_layers
        if full is None:
            full = tuple(
                sorted({*range(self.early_layers), layers // 4, 9 * layers // 16} & set(range(layers)))
            )
        if 0 not in full or not set(full) <= set(range(layers)):
            raise ValueError(f"full_layers must hold layer 0, and only layers below {layers}, not {full}")
        if pruned and self.codec is not None:
            raise ValueError("a fitted codec joins all KV heads, so it cannot follow a selector: drop codec=")
        weights = self.weights if self.codec is None else read_codec(self.codec, architecture)
        return replace(self, full_layers=full, pruned=pruned, rotation=rotation, weights=weights)

    def coded_span(self, archive: Archive, tokens: int, head_dim: int) -> slice:
        span = super().coded_span(archive, tokens, head_dim)
        fits_basis = not (archive.tokens or self.weights or self.untrained)
        # A basis serves all later tokens too, so it waits for as many tokens as it has dimensions.
        too_few = fits_basis and span.stop - span.start < 2 * archive.heads * head_dim
        return slice(self.sink, self.sink) if too_few else span

    def encode(self, archive: Archive, strip: Strip) -> Archive:
        if self._is_full(strip.layer):
            return self._full_codec.encode(archive, strip)
        x = self.rotation.joined(strip.k, strip.v, strip.positions)
        added, references, neighbours = self.search(
            x, strip.coded, archive.tokens, archive.tensors.get("references")
        )
        x, mean = x[strip.coded], neighbour_mean(references, neighbours)
        fitted = {} if archive.tokens or self.weights or self.untrained else self._fit_basis(x - mean, strip)
        given = archive.weights or {n: w.to(strip.k) for n, w in self.weights.get(strip.layer, {}).items()}
        codes = residual_codes(x, mean, {**archive.tensors, **fitted, **given})
        parts = {
            "references": added,
            "neighbours": neighbours.to(torch.int16 if len(references) < 2**15 else torch.int32),
        }
        parts["like"] = strip.k[0, :0]
        if self.pruned:  # otherwise a token's index gives its position
            parts["positions"] = strip.positions[strip.coded].to(x.device)
        if self.bits is None:
            parts["codes"] = codes
        else:
            groups = codes.unflatten(1, (-1, math.gcd(GROUP, codes.shape[1])))
            parts |= zip(
                ("codes", "low", "step"), quantize(groups, self.bits, -1, strip.k.dtype), strict=True
            )
        return replace(archive, tensors=appended({**archive.tensors, **fitted}, parts, 0), weights=given)

    def search(
        self, x: Tensor, coded: slice, done: int, known: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The new references among x[coded], which follows `done` coded tokens; all references; and each
        token's nearest ones, [n, NEIGHBOURS]. A token never points to a later reference."""
        first, count = self.sink + done, coded.stop - coded.start
        places = torch.tensor(
            reference_places(self.sink, self.stride, self.growth, first + count), device=x.device
        )
        added = x[coded][places[places >= first] - first]
        added = added if known is not None else torch.cat([x[: self.sink], added])
        if self.bits is not None:
            added = added.clamp(-448, 448).to(torch.float8_e4m3fn)
        references = added if known is None else torch.cat([known, added])
        candidates, nearest = references.float(), []
        for start in range(0, count, _SEARCH_CHUNK):
            tokens = x[coded][start : start + _SEARCH_CHUNK]
            distance = candidates.square().sum(1) - 2 * tokens @ candidates.T
            later = places > first + start + torch.arange(len(tokens), device=x.device)[:, None]
            nearest.append(distance.masked_fill(later, torch.inf).topk(NEIGHBOURS, largest=False).indices)
        return added, references, torch.cat(nearest)

    def decode(
        self, archive: Archive, layer: int, picks: Tensor | None, launch: Launch
    ) -> tuple[Tensor, Tensor]:
        if self._is_full(layer):
            return self._full_codec.decode(archive, layer, None, launch)
        stored, like = archive.tensors, archive.tensors["like"]
        picks = torch.arange(archive.tokens, device=like.device) if picks is None else picks.to(like.device)
        by_token = {name: varying(stored[name], 0) for name in _BY_TOKEN if name in stored}
        neighbours = varying(stored["neighbours"][picks].int(), 0)  # a CPU does not vectorise int16
        table = self.rotation.table(archive.end, like.device)
        decoder = stored.get("decoder", archive.weights.get("decoder"))
        # Widened first, and not again for each token that points to one. Older GPUs compile no fp8.
        narrow = varying(stored["references"], 0)
        references = varying(narrow.to(like.dtype) if like.is_cuda else launch(widen, narrow), 0)
        return launch(
            _decode,
            varying(picks, 0),
            by_token,
            neighbours,
            references,
            decoder,
            table,
            self.bits,
            archive.heads,
            like.dtype,
        )

    def reader(self) -> Reader:
        # After a selector, layers hold different tokens, so one layer cannot pick for another.
        return Reader() if self.read == 1 or self.pruned else _LedByFullLayers(self)

    def width_for(self, token_width: int) -> int:
        return min(math.ceil(self.code_share * token_width / GROUP) * GROUP, token_width)

    def _fit_basis(self, residuals: Tensor, strip: Strip) -> dict[str, Tensor]:
        weights = channel_weights(strip, len(self.rotation.frequencies))
        weighted = residuals * weights
        basis = linear_codec(weighted.T @ weighted, weights, self.width_for(len(weights)))
        return {name: matrix.to(strip.k.dtype) for name, matrix in basis.items()}

    def _is_full(self, layer: int) -> bool:
        return layer in (self.full_layers or ())

    @property
    def _full_codec(self) -> Codec:
        return Int4() if self.full_bits == 4 else Verbatim()


class _LedByFullLayers(Reader):
    """OmniKV's rule: one set, the tokens that any head of the last full layer attends to most."""

    def __init__(self, method: ResidualKV) -> None:
        self.method = method
        self._picks: Tensor | None = None

    def picks(self, layer: int) -> Tensor | None:
        return None if self.method._is_full(layer) else self._picks

    def observe(self, layer: int, q: Tensor, k: Tensor) -> None:
        if self.method._is_full(layer) and not self.method._is_full(layer + 1):
            logits = q.unflatten(0, (len(k), -1)) @ k.mT * k.shape[-1] ** -0.5
            # Rounded up to whole blocks: masking the rest of a block would cost as much as reading it.
            count = -(-max(math.floor(self.method.read * k.shape[1]), 1) // BLOCK) * BLOCK
            self._picks = logits.float().softmax(-1).amax((0, 1)).topk(count, sorted=False).indices


def reference_places(sink: int, stride: int, growth: float, end: int) -> list[int]:
    """The sinks, then tokens at a stride that grows with the distance from them."""
    places, place = list(range(sink)), sink
    while place < end:
        places.append(place)
        place += stride + math.floor(growth * (place - sink))
    return places


def neighbour_mean(references: Tensor, neighbours: Tensor) -> Tensor:
    widened = references.float()
    return sum(widened[neighbours[:, column].long()] for column in range(NEIGHBOURS)) / NEIGHBOURS  # type: ignore[return-value]


def linear_codec(second_moment: Tensor, weights: Tensor, width: int) -> dict[str, Tensor]:
    """The PCA codec, from x^T x of residuals whose channels were multiplied by `weights`."""
    directions = principal_directions(second_moment, width)
    return {"decoder": (directions.T / weights).contiguous(), "importance": weights}


def residual_codes(x: Tensor, mean: Tensor, weights: Weights) -> Tensor:
    """f(x) - f(mean), for a linear f, a SwiGLU one, or none."""
    if "importance" in weights:  # a PCA encoder follows from its decoder, so it is not stored
        return (x - mean) @ (weights["decoder"].float() * weights["importance"].float().square()).T
    if "gate" not in weights:
        return x - mean
    gate, up, down = (weights[name].float() for name in ("gate", "up", "down"))
    return (silu(x @ gate) * (x @ up) - silu(mean @ gate) * (mean @ up)) @ down


_BY_TOKEN = ("codes", "low", "step", "positions")


def _decode(
    picks: Tensor,
    by_token: dict[str, Tensor],
    neighbours: Tensor,
    references: Tensor,
    decoder: Tensor | None,
    table: Tensor,
    bits: int | None,
    heads: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    picked = {name: x[picks] for name, x in by_token.items()}
    codes = (
        picked["codes"]
        if bits is None
        else dequantize(picked["codes"], picked["low"], picked["step"], bits, dtype).flatten(1)
    )
    residuals = codes if decoder is None else codes.to(dtype) @ decoder
    return split(
        residuals + neighbour_mean(references, neighbours),
        table[picked.get("positions", picks + Codec.sink)],
        heads,
        dtype,
    )
