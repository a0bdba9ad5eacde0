"""Distance-KV as a selector."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flexdkv.architecture import Architecture
from flexdkv.methods.seams import Held, LayerPrompt, Preview, Prompt, Selector
from flexdkv.pattern import Pattern


@dataclass(frozen=True)
class ByDistance(Selector):
    pattern: Pattern
    heads: range | None = None
    share: float | None = None  # `keep`, which holds at any length; None is the paper's rule
    pin: int = 0  # first tokens that stay besides

    def for_model(self, architecture: Architecture, heads: range) -> "ByDistance":
        self.pattern.check_fits(architecture)
        return replace(self, heads=heads)

    def at(self, keep: float) -> "ByDistance":
        return replace(self, pattern=self.pattern.at(keep), share=keep if keep < 1 else None)

    def plan(self, prompts: list[Prompt], preview: Preview) -> tuple[None, list[Selector]]:
        return None, [self if prompt.pin is None else replace(self, pin=prompt.pin) for prompt in prompts]

    def for_turn(self, held: Held) -> "ByDistance":
        return replace(self, pin=max(self.pin - held.length, 0))

    def for_stored(self, held: Held) -> "ByDistance":
        return replace(self, pattern=_as_windows(self._pattern_for(held.length), held.length), share=None)

    def keep(self, prompt: LayerPrompt) -> Tensor:
        return self.keep_stored(prompt.layer, prompt.k.shape[1])

    def keep_stored(self, layer: int, length: int) -> Tensor:
        mask = self._pattern_for(length).token_mask(length, layer)
        mask[:, : self.pin] = True
        return mask if self.heads is None else mask[self.heads.start : self.heads.stop]

    def newest_kept(self) -> int | None:
        return None if self.share is None else self.pattern.recent

    def prunes_turn(self, length: int) -> bool:
        return length > self.pattern.sink + self.pattern.recent

    def _pattern_for(self, length: int) -> Pattern:
        is_longer = self.share is not None and length > self.pattern.length
        return _stretched(self.pattern, self.share, length) if is_longer else self.pattern


def _as_windows(pattern: Pattern, length: int) -> Pattern:
    """Each head's bins within `length` as one window, since a token that ages through a gap is gone for good.

    A head with gaps gets an eighth fewer, which pays for the tokens that gather between two rankings.
    """
    bits = pattern.bits[..., : max(-(-(length - pattern.sink - pattern.recent) // pattern.block), 1)]
    window = bits.cumprod(-1).sum(-1).maximum(bits.sum(-1) * 7 // 8)
    return replace(pattern, bits=torch.arange(pattern.bins) < window[..., None])


def reaching(pattern: Pattern, length: int) -> Pattern:
    """`pattern` with bins wide enough to reach `length` tokens."""
    block = -(-(length - pattern.sink - pattern.recent) // pattern.bins)
    return replace(pattern, block=block) if block > pattern.block else pattern


@functools.lru_cache(maxsize=16)
def _stretched(pattern: Pattern, share: float, length: int) -> Pattern:
    """`pattern` reaching `length` tokens, of which it keeps `share`."""
    wider = reaching(pattern, length)
    return wider if wider.scores is None else wider.at(share, length)
