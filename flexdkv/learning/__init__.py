"""Learning a pattern for a frozen model."""

from flexdkv.learning.learner import learn

__all__ = ["learn"]
