"""Calibrating or learning a pattern for a frozen model."""

from flexdkv.learning.learner import learn
from flexdkv.learning.library import calibrate

__all__ = ["calibrate", "learn"]
