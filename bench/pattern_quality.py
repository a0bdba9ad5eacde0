"""Needle accuracy and prose KL of patterns, beside dense and StreamingLLM at equal bytes.

The wording is used neither for learning nor for the held-out table. Give prose that was not learned on:

    python bench/pattern_quality.py MODEL PATTERN... --text BOOK.txt --length 7680 --keep 0.2
"""

import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
import typer

from flexdkv import Pattern
from flexdkv.cli.models import DeviceOption, load_model
from flexdkv.files import read_text
from flexdkv.learning import table
from flexdkv.learning.documents import Writer
from flexdkv.learning.statistics import mean_interval
from flexdkv.learning.text import unwrap
from flexdkv.learning.wording import TEST


def main(
    model: str,
    patterns: list[Path],
    text: Path = typer.Option(help="Prose to use as filler."),  # noqa: B008
    length: int = 7680,
    keep: list[float] = typer.Option([], help="Default: the first pattern's own budget."),  # noqa: B008
    documents: int = typer.Option(12, min=2),
    device: DeviceOption = None,
) -> None:
    prose, loaded = unwrap([read_text(text)]), {path.stem: Pattern.load(path) for path in patterns}
    first = next(iter(loaded.values()))
    nearest_first = replace(first, scores=-torch.arange(first.bins).expand(first.bits.shape))
    rivals = {}
    for budget in keep or [first.keep]:
        rivals |= {f"{name}, keep={budget:.3f}": pattern.at(budget) for name, pattern in loaded.items()}
        same_bytes = first.at(budget).kept_share(length)
        rivals[f"StreamingLLM, as keep={budget:.3f}"] = nearest_first.at(same_bytes, length)
    network, tokenizer = load_model(model, device=device)
    writer, results = Writer(tokenizer), []
    for index in range(documents):
        rng = random.Random(f"test {length} {index}")
        samples = table.draw_samples(network, writer, first, prose, TEST, length, rng)
        results.append(table.measure(samples, first, rivals)[0])

    print(f"| {length} tokens | Bytes kept | Correct | 95% interval | KL | 95% interval over documents |")
    print("|---" * 6 + "|")
    for name in (table.DENSE, *rivals):
        tallies = [result[name] for result in results]
        row, (low, high) = table.summarise(tallies), mean_interval([fmean(tally.kls) for tally in tallies])
        print(
            f"| {name} | {rivals[name].kept_share(length) if name in rivals else 1:.1%} "
            f"| {row['correct']} / {row['questions']} "
            f"| {row['accuracy_low']:.0%} to {row['accuracy_high']:.0%} "
            f"| {row['kl']:.4f} | {max(0, low):.4f} to {high:.4f} |"
        )
    print(f"\n{documents} documents, {row['prose_tokens']} prose tokens")


if __name__ == "__main__":
    typer.run(main)
