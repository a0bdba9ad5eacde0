"""A pattern in words and tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from flexdkv.pattern.baselines import ANY_LENGTH
from flexdkv.pattern.rule import Pattern

_USUAL_LENGTHS = (2048, 8192, 32768, 131072)
_USUAL_HEAD_DIM = 128  # for files that do not record their model's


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


def held_out_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """What `learn` measured at each budget."""
    cells = [
        {
            "keep": "dense" if row["keep"] == 1 else f"{row['keep']:.2f}",
            "correct": str(row["correct"]),
            "accuracy (95% interval)": "{accuracy:.0%} ({accuracy_low:.0%} to {accuracy_high:.0%})".format_map(
                row
            ),
            "KL to dense": f"{row['kl']:.4f}",
        }
        for row in rows
    ]
    return f"Held out: {rows[0]['questions']} questions, {rows[0]['prose_tokens']} prose tokens\n{as_text(cells)}"


def as_text(rows: Sequence[Mapping[str, str]]) -> str:
    """Rows as right-aligned columns under their keys."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)
