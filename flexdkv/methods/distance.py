"""Distance-KV as a selector."""

from dataclasses import dataclass

from torch import Tensor

from flexdkv.architecture import Architecture
from flexdkv.methods.seams import LayerPrompt, Selector
from flexdkv.pattern import Pattern


@dataclass(frozen=True)
class ByDistance(Selector):
    pattern: Pattern
    heads: range | None = None

    def for_model(self, architecture: Architecture, heads: range) -> "ByDistance":
        self.pattern.check_fits(architecture)
        return ByDistance(self.pattern, heads)

    def at(self, keep: float) -> "ByDistance":
        return ByDistance(self.pattern.at(keep), self.heads)

    def identity(self) -> object:
        pattern = self.pattern
        return pattern.block, pattern.sink, pattern.recent, pattern.bits.numpy().tobytes()

    def keep(self, prompt: LayerPrompt) -> Tensor:
        mask = self.pattern.token_mask(prompt.k.shape[1], prompt.layer)
        return mask if self.heads is None else mask[self.heads.start : self.heads.stop]

    def prunes_turn(self, length: int) -> bool:
        return length > self.pattern.sink + self.pattern.recent
