"""FreqDepthKV as published: a probe routes each head of a block to shared, residual or exact storage.

The first DCT coefficient across layers is their mean, and a token with all its other coefficients is
exact. So the method stores the block's mean, except for some tokens that each layer keeps as they are.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from flexdkv.cache.archive import Archive
from flexdkv.methods.seams import Strip

_PROBES = 32  # the last queries, and as many evenly spaced ones
_EXACT_SHARES = (0, 1 / 16, 1 / 4, 1 / 2, 1)  # shared, three residual modes, and exact


@dataclass(frozen=True)
class Sharing:
    """One KV head of one block of layers."""

    layers: tuple[int, ...]
    rows: list[Tensor]  # per layer [2, n, D]: keys and values
    order: Tensor  # tokens, by the worst logit error that sharing gives them, largest first
    errors: Tensor  # [n + 1]: the squared logit error left when the first r tokens of `order` are exact

    @staticmethod
    def probe(strip: Strip) -> tuple[Tensor, Tensor, Tensor]:
        """A layer's rows [heads, 2, n, D], its probe queries [heads, G, P, D], and which keys they see, [P, n]."""
        assert strip.q is not None
        length = strip.q.shape[2]
        places = torch.cat(
            [torch.linspace(0, length - 1, _PROBES).long(), torch.arange(length)[-_PROBES:]]
        ).unique()
        rows = torch.stack([strip.k[:, strip.coded], strip.v[:, strip.coded]], 1)
        return rows, strip.q[:, :, places].float(), places[:, None] >= strip.positions[strip.coded]

    @classmethod
    def of_block(
        cls, layers: tuple[int, ...], probes: list[tuple[Tensor, Tensor, Tensor]]
    ) -> list["Sharing"]:
        device, sharings = probes[0][0].device, []
        for head in range(len(probes[0][0])):
            rows = [layer_rows[head] for layer_rows, _, _ in probes]
            keys = torch.stack([pair[0].to(device, torch.float32) for pair in rows])
            queries = torch.stack([q[head].to(device) for _, q, _ in probes])  # [layers, G, P, D]
            error = queries @ (keys - keys.mean(0))[:, None].mT * probes[0][2].to(device)
            order = error.abs().amax((0, 1, 2)).argsort(descending=True, stable=True)
            left = error.square().sum((0, 1)).mean(0)[order].flip(0).cumsum(0).flip(0)
            sharings.append(cls(layers, rows, order, torch.cat([left, left.new_zeros(1)]).cpu()))
        return sharings

    def archives(self, exact: int) -> list[Archive]:
        """One for each layer; they hold the same tensor of shared rows."""
        own, shared = self.order[:exact], self.order[exact:]
        mean = torch.stack([pair.to(shared.device)[:, shared].float() for pair in self.rows]).mean(0)
        on_device = {pair.device: mean.to(pair) for pair in self.rows}
        return [
            Archive(
                1, len(self.order), {"shared": on_device[pair.device], "own": pair[:, own.to(pair.device)]}
            )
            for pair in self.rows
        ]


def route(sharings: list[Sharing], share: float) -> list[int]:
    """How many tokens of each stay exact: the least error + price * memory, at the lowest price that fits."""
    if not sharings:
        return []
    tokens = len(sharings[0].order)
    exact = torch.tensor([int(part * tokens) for part in _EXACT_SHARES])
    depth = torch.tensor([len(sharing.layers) for sharing in sharings])[:, None]
    rows = tokens + (depth - 1) * exact  # [sharings, modes]
    errors = torch.stack([sharing.errors[exact] for sharing in sharings]).double()

    def modes(price: float) -> Tensor:
        return (errors + price * rows.double() / (depth * tokens)).argmin(1)  # the cheaper mode wins a tie

    low, high = 0.0, 64 * float(errors.max()) + 1  # at this price everything is shared
    for _ in range(100):
        middle = (low + high) / 2
        fits = rows.gather(1, modes(middle)[:, None]).sum() <= share * tokens * depth.sum()
        low, high = (low, middle) if fits else (middle, high)
    return exact[modes(high)].tolist()
