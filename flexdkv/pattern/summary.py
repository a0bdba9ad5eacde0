"""A pattern in words and tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from flexdkv.pattern.baselines import ANY_LENGTH
from flexdkv.pattern.rule import Pattern

_USUAL_LENGTHS = (2048, 8192, 32768, 131072)
_USUAL_HEAD_DIM = 128  # for files that do not record their model's
# A saved file sorts its keys, so the held-out table's order is restored.
_LEADING = ("keep", "correct", "questions", "accuracy", "accuracy_low", "accuracy_high", "kl")


def usual_lengths(pattern: Pattern) -> list[int]:
    """Round context lengths within the pattern's reach, then the reach itself if it has one."""
    within = [length for length in _USUAL_LENGTHS if length < pattern.length]
    return within if pattern.length >= ANY_LENGTH else [*within, pattern.length]


def describe(pattern: Pattern) -> dict[str, str]:
    bins = f"{pattern.bins} bins of {pattern.block} tokens, reaching {pattern.length:,}"
    facts = {
        "shape": str(pattern.architecture or f"{pattern.layers} layers of {pattern.kv_heads} KV heads"),
        "always kept": f"the first {pattern.sink} and the last {pattern.recent} tokens",
        "the rest": "whole heads, at any length" if pattern.length >= ANY_LENGTH else bins,
        "keep": f"{pattern.keep:.3f}"
        + (" only" if pattern.scores is None else "; its scores serve any budget"),
    }
    plain = {name: str(value) for name, value in pattern.info.items() if not isinstance(value, list | dict)}
    return facts | {name.replace("_", " "): value for name, value in plain.items() if name not in facts}


def cache_sizes(pattern: Pattern, lengths: Iterable[int]) -> tuple[str, list[dict[str, str]]]:
    """What the sizes assume, and a row for each context length."""
    head_dim = pattern.architecture.head_dim if pattern.architecture else _USUAL_HEAD_DIM
    mebibytes = 2 * head_dim * torch.bfloat16.itemsize / 2**20  # one head's key and value for one token
    dense = replace(pattern, bits=torch.ones_like(pattern.bits))
    rows = [
        {
            "tokens": f"{length:,}",
            "dense MiB": f"{int(dense.kept_tokens(length).sum()) * mebibytes:,.1f}",
            "kept MiB": f"{int(pattern.kept_tokens(length).sum()) * mebibytes:,.1f}",
            "kept": f"{pattern.kept_share(length):.1%}",
        }
        for length in lengths
    ]
    width = "of width" if pattern.architecture else "taken to have width"
    return f"Keys and values in 16 bits, for heads {width} {head_dim}", rows


def as_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows as right-aligned columns under their keys."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [
        *(name for name in _LEADING if name in names),
        *(name for name in names if name not in _LEADING),
    ]
    lines = [columns, *([_cell(row.get(name, "")) for name in columns] for row in rows)]
    widths = [max(len(line[index]) for line in lines) for index in range(len(columns))]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def _cell(value: Any) -> str:
    return f"{value:.3f}" if isinstance(value, float) else str(value)
