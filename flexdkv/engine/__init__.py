"""Runs the passes of a model over a paged cache."""
