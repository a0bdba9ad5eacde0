"""Learning a pattern for a model."""
