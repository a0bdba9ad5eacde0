"""Prints a run's figures, and plots cache size and latency against length: report.py RESULTS.json PLOT.png"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

results = json.loads(Path(sys.argv[1]).read_text())["benchmarks"]
curves = defaultdict(lambda: defaultdict(list))
for result in results:
    figures = {"seconds": result["stats"]["median"], **result["extra_info"]}
    numbers = (f"{name}={value:.4g}" for name, value in figures.items() if isinstance(value, int | float))
    print(f"{result['name']:<64}", *numbers)
    if result["name"].startswith("test_decode["):
        case = result["params"]
        curves[case["shape"]][case["contender"]].append((case["length"], figures))

if curves:
    figure = Figure(figsize=(10, 3.4 * len(curves)), layout="constrained")
    for row, (shape, contenders) in zip(
        figure.subplots(len(curves), 2, squeeze=False), curves.items(), strict=True
    ):
        for axes, key, label in zip(
            row, ("cache_mb", "ms_per_token"), ("Cache (MB)", "ms per token"), strict=True
        ):
            for contender, points in contenders.items():
                style = "o-" if contender.startswith("flexdkv") else "x--"
                axes.plot(
                    [length for length, _ in points], [own[key] for _, own in points], style, label=contender
                )
            axes.set(title=shape, xlabel="Context (tokens)", ylabel=label, ylim=(0, None))
            axes.grid(alpha=0.3)
        row[0].legend()
    figure.savefig(sys.argv[2], dpi=110)
