"""Measuring what pruning costs."""
