"""The command line. Commands import torch only once they run, so that `--help` is instant."""

import atexit
import gc
import logging
from importlib.metadata import version
from typing import Annotated

import typer

from flexdkv.cli.ask import ask
from flexdkv.cli.console import say
from flexdkv.cli.convert import convert
from flexdkv.cli.evaluate import evaluate
from flexdkv.cli.fit_codec import fit_codec
from flexdkv.cli.learn import learn
from flexdkv.cli.show import show

app = typer.Typer(
    help="Smaller KV caches and faster decoding for transformers models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(ask)
app.command()(learn)
app.command()(show)
app.command()(convert)
app.command("eval")(evaluate)
app.command()(fit_codec)


def _print_version(asked: bool) -> None:
    if asked:
        print(", ".join(f"{name} {version(name)}" for name in ("flexdkv", "torch", "transformers")))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the versions.")] = False,
) -> None:
    pass


def main() -> None:
    logging.disable(logging.WARNING)  # torch and torchao log notes for their own developers on import
    atexit.register(gc.freeze)  # a last collection over all that torch imported takes seconds
    try:
        app()
    except (ValueError, OSError, ImportError) as error:
        say(f"flexdkv: {error}")
        raise SystemExit(1) from None
