"""The command line. Commands import torch only once they run, so that `--help` is instant."""

import typer

from flexdkv.cli.console import console

app = typer.Typer(
    help="Smaller KV caches and faster decoding for transformers models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def main() -> None:
    try:
        app()
    except (ValueError, OSError, ImportError) as error:
        console.print(f"flexdkv: {error}")
        raise SystemExit(1) from None
