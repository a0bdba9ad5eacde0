"""`flexdkv show`."""

from pathlib import Path
from typing import Annotated

import typer

from flexdkv.cli import formats


def show(
    source: formats.Source,
    keep: formats.Keep = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, max=2**22, help="A context length to give the cache's size at; may be repeated."),
    ] = None,
    pictures: Annotated[Path | None, typer.Option(help="Draw the pattern into this folder.")] = None,
    kv_heads: formats.KvHeads = None,
    sparsity: formats.Sparsity = None,
    ratio: formats.Ratio = None,
    length: formats.Length = None,
    sink: formats.Sink = None,
    recent: formats.Recent = None,
) -> None:
    """Summarise a pattern: what it keeps, and how large the cache will be."""
    from flexdkv.pattern.summary import as_text, cache_sizes, describe, held_out_table, usual_lengths

    pattern = formats.open_pattern(
        source,
        keep,
        kv_heads=kv_heads,
        sparsity=sparsity,
        ratio=ratio,
        length=length,
        sink=sink,
        recent=recent,
    )
    lengths = tokens or usual_lengths(pattern)
    for name, value in describe(pattern).items():
        print(f"{name:<12} {value}")
    assumption, sizes = cache_sizes(pattern, lengths)
    print(f"\n{assumption}:\n{as_text(sizes)}")
    if {"recipe", "held_out"} <= pattern.info.keys():  # from `learn`; other files may hold anything there
        print(f"\n{held_out_table(pattern.info['held_out'])}")
    if pictures is None:
        return

    from flexdkv.pattern.pictures import retention_figure, retrieval_figure

    name = Path(str(pattern.info.get("model") or pattern.info.get("method") or source)).name
    figures = {"pattern.png": retention_figure(pattern, name, max(lengths))}
    if pattern.retrieval is not None:
        figures["retrieval.png"] = retrieval_figure(pattern, name)
    pictures.mkdir(parents=True, exist_ok=True)
    print()
    for file, figure in figures.items():
        figure.savefig(pictures / file, dpi=120)
        print(f"Wrote {pictures / file}")
