"""A pattern in words and tables."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from flexdkv.pattern.baselines import ANY_LENGTH
from flexdkv.pattern.rule import Pattern
from flexdkv.printing import aligned, one_line

_USUAL_LENGTHS = (2048, 8192, 32768, 131072)
_USUAL_HEAD_DIM = 128  # for files that do not record their model's


def usual_lengths(pattern: Pattern) -> list[int]:
    """Round context lengths within the pattern's reach, then the reach itself if it has one."""
    within = [length for length in _USUAL_LENGTHS if length < pattern.length]
    return within if pattern.length >= ANY_LENGTH else [*within, pattern.length]


def describe(pattern: Pattern) -> str:
    bins = f"{pattern.bins} bins of {pattern.block} tokens, reaching {pattern.length:,}"
    facts = {
        "shape": str(pattern.architecture or f"{pattern.layers} layers of {pattern.kv_heads} KV heads"),
        "always kept": f"the first {pattern.sink} and the last {pattern.recent} tokens",
        "the rest": "whole heads, at any length" if pattern.length >= ANY_LENGTH else bins,
        "keep": f"{pattern.keep:.3f}"
        + (" only" if pattern.scores is None else "; its scores serve any budget"),
    }
    for name, value in pattern.info.items():
        if not isinstance(value, list | dict):
            facts.setdefault(one_line(name.replace("_", " ")), one_line(value))
    return "\n".join(f"{name:<12} {value}" for name, value in facts.items())


def size_table(pattern: Pattern, lengths: Iterable[int]) -> str:
    """The cache's size at each context length."""
    head_dim = pattern.architecture.head_dim if pattern.architecture else _USUAL_HEAD_DIM
    mebibytes = 2 * head_dim * torch.bfloat16.itemsize / 2**20  # one head's key and value for one token
    dense = replace(pattern, bits=torch.ones_like(pattern.bits))
    rows = [["tokens", "dense MiB", "kept MiB", "kept"]]
    for length in lengths:
        whole, kept = (int(one.kept_tokens(length).sum()) * mebibytes for one in (dense, pattern))
        rows.append([f"{length:,}", f"{whole:,.1f}", f"{kept:,.1f}", f"{kept / whole:.1%}"])
    width = "of width" if pattern.architecture else "taken to have width"
    return _table(f"Keys and values in 16 bits, for heads {width} {head_dim}:", rows)


def held_out_table(measured: Any) -> str:
    """What `learn` measured at each budget. It may come from a file, and so be anything."""
    rows = [["keep", "correct", "accuracy (95% interval)", "KL to dense"]]
    try:
        for row in measured:
            keep = "dense" if row["keep"] == 1 else f"{row['keep']:.2f}"
            accuracy = "{accuracy:.0%} ({accuracy_low:.0%} to {accuracy_high:.0%})".format_map(row)
            rows.append([keep, f"{row['correct']:d}", accuracy, f"{row['kl']:.4f}"])
        title = "Held out: {questions:d} questions, {prose_tokens:d} prose tokens".format_map(measured[0])
    except (LookupError, TypeError, ValueError, OverflowError):
        raise ValueError("the pattern's info holds a malformed held_out table") from None
    return _table(title, rows)


def _table(title: str, rows: Sequence[Sequence[str]]) -> str:
    return "\n".join([title, *map("  ".join, aligned(rows, str.rjust))])
