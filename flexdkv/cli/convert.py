"""`flexdkv convert`."""

from pathlib import Path
from typing import Annotated

import typer

from flexdkv.cli import formats
from flexdkv.printing import one_line


def convert(
    context: typer.Context,
    source: formats.Source,
    out: Annotated[Path, typer.Argument(help="The .safetensors file to write.")],
    keep: formats.Keep = None,
    push: Annotated[str | None, typer.Option(help="Also upload it to this Hub repository.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
    kv_heads: formats.KvHeads = None,
    sparsity: formats.Sparsity = None,
    ratio: formats.Ratio = None,
    length: formats.Length = None,
    sink: formats.Sink = None,
    recent: formats.Recent = None,
) -> None:
    """Save a Distance-KV, DuoAttention, MoA or KVzip file as a flexdkv pattern."""
    from flexdkv.files import check_writable

    if out.suffix != ".safetensors":
        raise ValueError(f"the output must be a .safetensors file, not {out}")
    check_writable(out, "pattern", overwrite or out.resolve() == Path(source).resolve())
    pattern = formats.open_pattern(context)
    pattern.save(out)
    print(
        f"Wrote {one_line(out)}: {pattern.layers} layers of {pattern.kv_heads} KV heads, keep={pattern.keep:.3f}"
    )
    if push is not None:
        print(pattern.push_to_hub(push))
