"""The options of other projects' pattern files, shared by `show` and `convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from flexdkv.pattern import Pattern

Source = Annotated[
    str, typer.Argument(help="A file, a folder, a Hub name, or the name of a model with a shipped pattern.")
]
Keep = Annotated[float | None, typer.Option(help="Share of the cache that stays. Default: the file's own.")]


def _option(meaning: str) -> Any:
    return typer.Option(help=meaning, rich_help_panel="Other projects' files")


KvHeads = Annotated[int | None, _option("Distance-KV, MoA: the model's KV heads.")]
Sparsity = Annotated[float | None, _option("DuoAttention: share of streaming heads. Default: 0.5.")]
Ratio = Annotated[float | None, _option("KVzip: share of full heads. Default: 0.6.")]
Length = Annotated[int | None, _option("MoA: tokens of prompt and answer. Default: 8192.")]
Sink = Annotated[int | None, _option("DuoAttention, KVzip: first tokens that every head keeps.")]
Recent = Annotated[int | None, _option("DuoAttention: last tokens that every head keeps.")]
_OPTIONS = ("kv_heads", "sparsity", "ratio", "length", "sink", "recent")


def open_pattern(context: typer.Context) -> "Pattern":
    """The pattern that a command's source, --keep and format options name."""
    from flexdkv.pattern import Pattern
    from flexdkv.pattern.sources import find_shipped

    source, keep = context.params["source"], context.params["keep"]
    options = {name: context.params[name] for name in _OPTIONS if context.params[name] is not None}
    shipped = None if options or Path(source).exists() else find_shipped(source)
    pattern = shipped or Pattern.load(source, **options)
    return pattern if keep is None else pattern.at(keep)
