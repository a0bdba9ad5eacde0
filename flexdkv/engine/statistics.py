"""Gathers what a quantised page format is fitted to. It must suit the prompt, and the turns that follow it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flexdkv.cache.quantize import Statistics
from flexdkv.methods.rotation import Rotation
from flexdkv.methods.seams import LayerPrompt

_PROMPT_TOKENS = 256  # enough for a mean and a spread
_SINKS = 4  # the first tokens are unlike all others
_AHEAD = 4096  # keys turn with their position, so they are also seen as they would be this far on


@dataclass(frozen=True)
class Sample:
    """The model's response to some fixed tokens, which makes up for what a short prompt does not show."""

    keys: list[Tensor]  # per layer [heads, n, D]
    values: list[Tensor]
    query_sizes: list[Tensor]  # per layer [heads, D]
    positions: Tensor  # [n]
    rotation: Rotation | None  # if the format needs a mean and a spread, and not a range

    def statistics(self, prompt: LayerPrompt, keep: Tensor, positions: Tensor) -> Statistics:
        """`keep` [heads, T] and `positions` [T] are the prompt's, on the host."""
        k, v, layer = prompt.k, prompt.v, prompt.layer
        first = torch.arange(len(k)), keep.int().argmax(1)
        first_tokens, has_first = torch.stack([k[first], v[first]], 1), keep.any(1).to(k.device)
        own_k, own_v, query_size = (x[layer].to(k.device) for x in (self.keys, self.values, self.query_sizes))
        if self.rotation is None:
            k, v = torch.cat([k, own_k], 1), torch.cat([v, own_v], 1)
        else:
            some, end = slice(_SINKS, None, k.shape[1] // _PROMPT_TOKENS + 1), int(positions[-1])
            both = torch.cat([k[:, some], own_k[:, _SINKS:]], 1)
            now = torch.cat([positions[some], self.positions[_SINKS:]])
            later = end + torch.arange(len(now)) * 0.618034 % 1 * _AHEAD  # evenly spread, in no order
            k = torch.cat([k[:, some], self.rotation.moved(both, later - now)], 1)
            v = torch.cat([v[:, some], own_v[:, _SINKS:]], 1)
        return Statistics(k, v, query_size, first_tokens, has_first, prompt.scoring.softcap is not None)
