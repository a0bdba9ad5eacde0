"""`flexdkv show`."""

from pathlib import Path
from typing import Annotated

import typer

from flexdkv.cli import formats
from flexdkv.printing import one_line

_MOST_TOKENS = 2**22


def show(
    context: typer.Context,
    source: formats.Source,
    keep: formats.Keep = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=_MOST_TOKENS, help="A context length to give the cache's size at; may be repeated."
        ),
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
    from flexdkv.files import write_picture
    from flexdkv.pattern.summary import describe, held_out_table, size_table, usual_lengths

    pattern = formats.open_pattern(context)
    lengths = tokens or usual_lengths(pattern)
    print(f"{describe(pattern)}\n\n{size_table(pattern, lengths)}")
    if {"recipe", "held_out"} <= pattern.info.keys():  # from `learn`; other files may hold anything there
        print(f"\n{held_out_table(pattern.info['held_out'])}")
    if pictures is None:
        return

    from flexdkv.pattern.pictures import retention_figure, retrieval_figure

    name = one_line(Path(str(pattern.info.get("model") or pattern.info.get("method") or source)).name)[:80]
    figures = {"pattern.png": retention_figure(pattern, name, min(max(lengths), _MOST_TOKENS))}
    if pattern.retrieval is not None:
        figures["retrieval.png"] = retrieval_figure(pattern, name)
    pictures.mkdir(parents=True, exist_ok=True)
    print()
    for file, figure in figures.items():
        write_picture(pictures / file, figure)
        print(f"Wrote {one_line(pictures / file)}")
