"""The command line. Commands import torch only once they run, so that `--help` is instant."""

import typer

from flexdkv.cli.console import console
from flexdkv.cli.convert import convert
from flexdkv.cli.evaluate import evaluate
from flexdkv.cli.learn import learn
from flexdkv.cli.show import show

app = typer.Typer(
    help="Smaller KV caches and faster decoding for transformers models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(learn)
app.command()(show)
app.command()(convert)
app.command("eval")(evaluate)


def main() -> None:
    try:
        app()
    except (ValueError, OSError, ImportError) as error:
        console.print(f"flexdkv: {error}")
        raise SystemExit(1) from None
