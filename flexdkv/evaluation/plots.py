"""Results as pictures."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from flexdkv.evaluation.methods import DENSE, DISTANCE_KV
from flexdkv.evaluation.results import Result
from flexdkv.evaluation.tasks.synthetic import NEEDLES
from flexdkv.pattern.ablations import ABLATIONS

_PANELS_ACROSS = 3


def budget_figure(results: Sequence[Result], title: str) -> Figure:
    """Score or KL against bytes: a panel for each task and length, with a suite's tasks as their mean."""
    averaged = {result.task.partition(",")[0] for result in results if not result.scores}
    panels: dict[tuple[int | None, str], list[Result]] = {}
    for result in sorted(results, key=lambda result: result.length or 0):
        if result.suite not in averaged:
            panels.setdefault((result.length, result.task), []).append(result)
    down = math.ceil(len(panels) / _PANELS_ACROSS)
    across = math.ceil(len(panels) / down)
    figure = Figure(figsize=(3.6 * across + 2, 3.2 * down + 0.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    methods = list(dict.fromkeys(result.method for result in results if result.method != DENSE))
    handles = {}
    for index, ((length, task), panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, index)
        dense = next(result for result in panel if result.method == DENSE)
        handles[DENSE] = axes.axhline(dense.mean, color="black", linewidth=1, linestyle="--")
        for number, method in enumerate(methods):
            handles[method] = _curve(axes, [result for result in panel if result.method == method], number)
        at = f" at {length:,}" if length else ""
        axes.set_title(f"{task}{at} (n={dense.count})", fontsize="medium", parse_math=False)
        axes.set(xlabel="bytes kept", xlim=(0, None))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        if dense.metric == "kl":
            axes.set(ylabel="KL to dense, in nats", yscale="log")
        elif dense.metric == "worth":
            axes.set(ylabel="share of the context's worth")
        else:
            axes.set(ylabel="score", ylim=(-0.02, 1.02))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend = figure.legend(handles.values(), list(handles), loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _curve(axes: Any, points: Sequence[Result], number: int) -> Any:
    kept, method = [point.kept for point in points], points[0].method
    color = colormaps["tab10"](number % 10)
    style: dict[str, Any] = (
        {"linestyle": ":", "marker": "."} if method in ABLATIONS else {"marker": "o", "markersize": 4}
    )
    if method == DISTANCE_KV:  # one band: all of them would hide the lines
        axes.fill_between(
            kept, *zip(*(point.interval for point in points), strict=True), color=color, alpha=0.15
        )
        style |= {"linewidth": 2.5, "zorder": 3}
    return axes.plot(kept, [point.mean for point in points], color=color, **style)[0]


def needle_figure(results: Sequence[Result], title: str, sink: int, recent: int) -> Figure:
    """The grid of one needle task: a panel for each length, with a row for each method and budget."""
    lengths = sorted({result.length or 0 for result in results})
    rows = len(results) // len(lengths)
    figure = Figure(figsize=(4.2 * len(lengths) + 3, 0.24 * rows + 1.7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, length in zip(
        figure.subplots(1, len(lengths), sharey=True, squeeze=False)[0], lengths, strict=True
    ):
        panel = [result for result in results if result.length == length]
        needles = panel[0].needles
        columns = [[i for i, n in enumerate(needles) if int(n.depth * NEEDLES) == c] for c in range(NEEDLES)]
        grid = [[fmean([row.scores[i] for i in column] or [math.nan]) for column in columns] for row in panel]
        image = axes.imshow(grid, "viridis", vmin=0, vmax=1, aspect="auto")
        protected = [needle.position < sink or needle.distance <= recent for needle in needles]
        depths = [
            f"{100 * (number + 0.5) / NEEDLES:.0f}{'*' if any(protected[i] for i in column) else ''}"
            for number, column in enumerate(columns)
        ]
        axes.set_xticks(range(NEEDLES), depths)
        labels = [f"{row.method} {row.keep:g}" if row.keep else row.method for row in panel]
        axes.set_yticks(range(rows), labels, parse_math=False)
        axes.set(xlabel="depth of the needle, in %", title=f"{length:,} tokens (n={len(needles)} a row)")
    figure.colorbar(image, ax=figure.axes, label="needles found", format=PercentFormatter(1))
    if sink or recent:
        figure.supxlabel("* some needles lie in Distance-KV's sink or recent window", fontsize="small")
    return figure
