"""Patterns: the retention rule, and where patterns come from."""

from flexdkv.pattern.rule import Pattern

__all__ = ["Pattern"]
