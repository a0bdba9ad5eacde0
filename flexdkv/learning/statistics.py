"""Intervals for measured figures."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a success rate."""
    if not trials:
        return 0.0, 1.0
    centre = successes + _Z**2 / 2
    reach = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4)
    return max(0.0, (centre - reach) / (trials + _Z**2)), min(1.0, (centre + reach) / (trials + _Z**2))


def mean_interval(samples: Sequence[float]) -> tuple[float, float]:
    """The 95% normal interval of the mean of two or more samples."""
    reach = _Z * stdev(samples) / math.sqrt(len(samples))
    return fmean(samples) - reach, fmean(samples) + reach
