"""Results as Markdown, which also reads well in a terminal."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean

from flexdkv.evaluation.methods import DENSE
from flexdkv.evaluation.results import Result
from flexdkv.printing import aligned, one_line

DENSE_FAILS_BELOW = 0.3
_OVER_BUDGET = 0.005
_LEGEND = (
    "Scores are in percent and KL in nats per token, with 95% intervals. "
    "Kept is the measured share of the dense cache's bytes."
)
_MARKS = {
    "†": f"The dense model scores under {DENSE_FAILS_BELOW:.0%}, so this column says little about pruning.",
    "§": "The context does not help the dense model to these answers, so its worth means nothing.",
    "‡": "Over budget: what the method always holds takes more than this.",
}


def markdown(results: Sequence[Result], notes: Mapping[str, str], after_question: bool) -> str:
    """A table for each length: methods down, tasks across."""
    where = "after the question, as plain `generate` does" if after_question else "before the question"
    ordered = sorted(results, key=lambda result: result.length or 0)
    sections = [
        f"## {f'{length:,} tokens' if length else 'Data sets and files'}\n\n{_table(group)}"
        for length, group in groupby(ordered, lambda result: result.length)
    ]
    marks = [f"- {mark} {text}" for mark, text in _MARKS.items() if any(mark in part for part in sections)]
    remarks = [f"- {_escaped(name)}: {_escaped(note)}." for name, note in notes.items()]
    return "\n\n".join([f"Pruned {where}. {_LEGEND}", *sections, "\n".join(marks + remarks)]).strip() + "\n"


def _table(results: Iterable[Result]) -> str:
    rows: dict[tuple[str, float | None], list[Result]] = {}
    for result in results:
        rows.setdefault((result.method, result.keep), []).append(result)
    lines = [["method", "keep", "kept", *map(_heading, rows[DENSE, None])]]
    for (method, keep), row in rows.items():
        kept = fmean(result.kept for result in row)
        lines.append([_escaped(method), f"{keep:g}" if keep else "", f"{kept:.3f}", *map(_cell, row)])
    heading, *body = aligned(lines, str.ljust)
    return "\n".join(f"| {' | '.join(line)} |" for line in (heading, ["-" * len(x) for x in heading], *body))


def _heading(dense: Result) -> str:
    fails = dense.metric == "score" and dense.mean < DENSE_FAILS_BELOW
    if dense.metric == "worth" and sum(dense.scores) <= 0:
        return f"{_escaped(dense.task)} § (n={dense.count})"
    return f"{_escaped(dense.task)}{' †' if fails else ''} (n={dense.count})"


def _cell(result: Result) -> str:
    values = (result.mean if result.metric == "worth" else max(result.mean, 0), *result.interval)
    mean, low, high = (
        f"{value:.3f}" if result.metric != "score" else f"{100 * value:.0f}" for value in values
    )
    over = result.keep is not None and result.kept > result.keep + _OVER_BUDGET
    return f"{mean} ({low}-{high}){' ‡' if over else ''}"


def _escaped(text: str) -> str:
    """Names come from users' files. An underscore inside a word is plain in Markdown."""
    return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
