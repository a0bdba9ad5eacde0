"""Attention over dense keys and values, and over pages."""
