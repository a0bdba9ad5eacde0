"""Distance-KV as a selector."""

import functools
from dataclasses import dataclass, replace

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

    def keep(self, prompt: LayerPrompt) -> Tensor:
        return self.keep_stored(prompt.layer, prompt.k.shape[1])

    def keep_stored(self, layer: int, length: int) -> Tensor:
        pattern = self.pattern
        if self.share is not None and length > pattern.length:
            pattern = _stretched(pattern, self.share, length)
        mask = pattern.token_mask(length, layer)
        mask[:, : self.pin] = True
        return mask if self.heads is None else mask[self.heads.start : self.heads.stop]

    def newest_kept(self) -> int | None:
        return None if self.share is None else self.pattern.recent

    def prunes_turn(self, length: int) -> bool:
        return length > self.pattern.sink + self.pattern.recent


def reaching(pattern: Pattern, length: int) -> Pattern:
    """`pattern` with bins wide enough to reach `length` tokens."""
    block = -(-(length - pattern.sink - pattern.recent) // pattern.bins)
    return replace(pattern, block=block) if block > pattern.block else pattern


@functools.lru_cache(maxsize=16)
def _stretched(pattern: Pattern, share: float, length: int) -> Pattern:
    """`pattern` reaching `length` tokens, of which it keeps `share`."""
    wider = reaching(pattern, length)
    return wider if wider.scores is None else wider.at(share, length)
