"""What a `budget` means, and the bytes that stored tokens take from it."""

import math
import re
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
import torch

from flexdkv.cache.batch import REWIND
from flexdkv.cache.pages import PAGE
from flexdkv.cache.quantize import Format

_UNITS = {"b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_METADATA = 16  # bytes for each page in use, and half as many for each entry of a block table


@dataclass(frozen=True)
class Budget:
    """A share of the dense bytes, a size in bytes, the smallest cache that passes, or a share of the tokens."""

    kind: Literal["share", "size", "auto", "keep"]
    amount: float = 0

    @classmethod
    def parse(cls, budget: object) -> "Budget":
        """From what a user gave, in Python or on the command line."""
        if budget == "auto":
            return cls("auto")
        text = str(float(budget) if isinstance(budget, Real) and not isinstance(budget, bool) else budget)
        if found := re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e-\d+)?) *([a-z%]*)", text.strip().lower()):
            number, unit = float(found[1]), found[2]
            if unit in _UNITS and math.isfinite(number * _UNITS[unit]):
                return cls("size", round(number * _UNITS[unit]))
            share = number / 100 if unit == "%" else number
            if unit in ("", "%") and 0 < share <= 1:
                return cls("share", share)
        raise ValueError(
            "budget must be a share of the dense cache above 0 and at most 1, a size with its unit such as "
            f"'2GB' or '512MiB', or 'auto', not {budget!r:.40}"
        )

    def __str__(self) -> str:
        """Rounded up, so that the smallest budget that an error names does work."""
        if self.kind == "auto":
            return "auto"
        unit = next((unit for unit in ("gb", "mb", "kb") if self.amount >= _UNITS[unit]), "b")
        number = self.amount / _UNITS[unit]
        step = 10.0 ** (math.floor(math.log10(number or 1)) - 2)
        return f"{math.ceil(number / step - 1e-9) * step:g}{unit.upper() * (self.kind == 'size')}"


@dataclass(frozen=True)
class Footprint:
    """What `nbytes` counts for one sequence in one page format."""

    slot: int  # bytes of one token in one row
    constants: int  # bytes for each row
    heads: int
    windows: tuple[int | None, ...]
    on_gpu: bool

    @classmethod
    def of(
        cls, format: Format, like: torch.Tensor, heads: int, windows: tuple[int | None, ...]
    ) -> "Footprint":
        """For keys like `like` [..., D]."""
        constants, token = format.example(like.shape[-1], like.dtype)
        slot = sum(x.nbytes for x in token.tensors())
        return cls(slot, constants.nbytes, heads, windows, not like.is_cpu)

    @property
    def pruned(self) -> list[int]:
        return [layer for layer, window in enumerate(self.windows) if window is None]

    def nbytes(self, kept: np.ndarray | int, length: int, *, growing: bool = False) -> float:
        """With `kept` tokens in each row [pruned layers, heads] of a sequence of `length`.

        A `growing` sequence also has metadata, pages for its next tokens, and its boundaries' last pages.
        """
        pages = np.broadcast_to(-(-np.asarray(kept) // PAGE), (len(self.pruned), self.heads))
        rows, spare = len(self.windows) * self.heads, 4 * growing
        sliding = [
            min(-(-length // PAGE), (3 if growing else 1) * (-(-(window + REWIND * growing) // PAGE) + 1))
            for window in self.windows
            if window
        ]
        used: float = int(pages.sum()) + sum(sliding) * self.heads + spare * rows + len(self.windows)
        if self.on_gpu:  # see `Pool.fit`
            used = (used * 33 / 32 + (19 if growing else 3) * rows) * (1.25 if growing else 1)
        widths = (pages.max(1) + spare).sum() + len(sliding) * (length // PAGE + spare)
        metadata = _METADATA * (used + widths * self.heads / 2 + rows) if growing else 0
        return used * PAGE * self.slot + rows * self.constants + metadata

    def tokens(self, count: int) -> int:
        """The bytes of `count` more tokens in every pruned row, at most."""
        return -(-count // PAGE) * (PAGE * self.slot + 2 * _METADATA) * len(self.pruned) * self.heads
