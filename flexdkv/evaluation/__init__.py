"""Measuring what pruning costs: tasks give probes, methods give caches, and the runner crosses them."""

from flexdkv.evaluation.evaluator import evaluate
from flexdkv.evaluation.runner import Protocol

__all__ = ["Protocol", "evaluate"]
