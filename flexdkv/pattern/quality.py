"""What a calibration measured of its own pattern, kept in the pattern's `info`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from flexdkv.pattern.rule import Pattern

BAR = 0.02  # the most loss that passes the quality check
MEASURED_FORMATS = ("int8", "int4")


@dataclass(frozen=True)
class Quality:
    """A loss is the KL divergence from the dense model on answers, as a share of that with no context.

    Eviction and rounding are measured apart, and a mix of the two is taken to lose their sum.
    """

    shares: list[float]  # of the tokens, rising to 1
    evicting: list[float]  # the loss at each
    rounding: dict[str, float]  # the loss of each format, with every token kept
    questions: int

    @classmethod
    def of(cls, pattern: Pattern) -> "Quality | None":
        """The pattern's table, if it has one. It may come from a file, and so be anything."""
        fields: Any = pattern.info.get("quality")
        if fields is None:
            return None
        try:
            table = cls(**fields)
            losses = [*table.evicting, *(table.rounding[name] for name in MEASURED_FORMATS)]
            valid = len(table.shares) == len(table.evicting) and table.shares == sorted(table.shares)
            valid &= table.shares[0] > 0 and table.shares[-1] == 1 and type(table.questions) is int
            valid &= all(map(math.isfinite, [*losses, *table.shares]))
        except (LookupError, TypeError, OverflowError):
            valid = False
        if not valid:
            raise ValueError("the pattern's info holds a malformed quality table")
        return table

    def loss(self, storage: str, share: float) -> float:
        """Of keeping this share of the tokens in this page format."""
        rounding = 0 if storage == "plain" else self.rounding["int4" if storage == "int4" else "int8"]
        worst = np.maximum.accumulate(self.evicting[::-1])[::-1]  # so that a lucky low share cannot pass
        return rounding + float(np.interp(share, self.shares, worst))

    def least_share(self, storage: str) -> float | None:
        """The smallest share of the tokens that passes the check in this format, if any does."""
        return next((n / 100 for n in range(1, 101) if self.loss(storage, n / 100) <= BAR), None)
