"""Messages and progress, on stderr."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from flexdkv.printing import one_line

# No markup: file names and questions are users' text.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: object) -> None:
    console.print(one_line(message))


def progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


@contextmanager
def working(message: str) -> Iterator[None]:
    """A spinner on a terminal, and one line in a log."""
    if not console.is_terminal:
        say(message)
    with console.status(Text(one_line(message))):
        yield
