"""The pattern for a model: the one that the user names, or the one that ships for its weights."""

from dataclasses import replace
from importlib.resources import files
from typing import Any

from flexdkv.architecture import Architecture
from flexdkv.files import PathLike
from flexdkv.identity import descends_from
from flexdkv.pattern.published import merge_query_heads
from flexdkv.pattern.rule import Pattern


def pattern_for(source: Pattern | PathLike, architecture: Architecture) -> Pattern:
    """The pattern that `patch` was given, checked against the model."""
    pattern = source if isinstance(source, Pattern) else Pattern.load(source, architecture=architecture)
    if pattern.architecture is None and (query_heads := pattern.info.get("query_heads")):
        if query_heads != architecture.query_heads:
            raise ValueError(
                f"the pattern is for {query_heads!r:.20} query heads, but the model is {architecture}"
            )
        if pattern.kv_heads == query_heads:
            pattern = replace(pattern, bits=merge_query_heads(pattern.bits, architecture.kv_heads))
    pattern.check_fits(architecture)
    return pattern if pattern.architecture else replace(pattern, architecture=architecture)


def shipped_pattern(name: str) -> Pattern:
    """The pattern shipped for the model of this Hub name, with or without its owner."""
    if pattern := find_shipped(name):
        return pattern
    raise ValueError(f"no pattern ships for {name}; learn one with `flexdkv learn {name}` and pass its path")


def find_shipped(name: str) -> Pattern | None:
    return next((p for p in _shipped() if f"/{p.info['model']}".lower().endswith(f"/{name}".lower())), None)


def shipped_for(model: Any, architecture: Architecture) -> Pattern | None:
    """By the weights, since a folder's name says nothing of what it holds."""
    for pattern in _shipped():
        if pattern.architecture == architecture and descends_from(model, pattern.info["landmarks"]):
            return pattern
    return None


def _shipped() -> list[Pattern]:
    names = sorted(map(str, files("flexdkv.shipped").iterdir()))
    return [Pattern.read(name) for name in names if name.endswith(".safetensors")]
