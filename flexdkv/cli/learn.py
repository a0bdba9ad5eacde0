"""`flexdkv learn`."""

import os
import shlex
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from typer import Option

from flexdkv.cli.console import console, progress_bar
from flexdkv.cli.models import DeviceOption, Dtype, DtypeOption, load_model

_SCALED = "Default: scaled to the length."


def learn(
    model: Annotated[str, typer.Argument(help="A Hub name or a folder.")],
    more_text: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")] = None,
    out: Annotated[
        Path | None, Option(help="The pattern file. Default: MODEL's name + .safetensors.")
    ] = None,
    length: Annotated[
        int | None, Option(help="Longest context. Default: the window, up to 128K on a GPU and 8K on a CPU.")
    ] = None,
    text: Annotated[list[Path] | None, Option(metavar="FILE...", help="Learn on your own documents.")] = None,
    recipe: Annotated[str, Option(help="default, or paper for the Distance-KV paper's.")] = "default",
    ranking: Annotated[str, Option(help="head_and_distance, head, distance or span.")] = "head_and_distance",
    ratio: Annotated[float | None, Option(help="Query-head bins kept by the paper's recipe: 0.2.")] = None,
    block: Annotated[int | None, Option(help=f"Tokens in a bin. {_SCALED}")] = None,
    sink: Annotated[int | None, Option(help=f"First tokens, always kept. {_SCALED}")] = None,
    recent: Annotated[int | None, Option(help=f"Last tokens, always kept. {_SCALED}")] = None,
    documents: Annotated[int | None, Option(help=f"Contexts to learn on. {_SCALED}")] = None,
    steps: Annotated[int | None, Option(help="Updates. Default: 40 a document.")] = None,
    batch: Annotated[int | None, Option(help="Contexts in a step. Default: one per process.")] = None,
    held_out: Annotated[int, Option(min=1, help="Documents for the closing table.")] = 6,
    memory_gb: Annotated[float, Option(help="Room for prefilled contexts beyond the one in use.")] = 4.0,
    seed: int = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the pattern file if it exists.")] = False,
    dtype: DtypeOption = Dtype.auto,
    device: DeviceOption = None,
) -> None:
    """Learn a pattern for a model. Run the same command again to resume; use torchrun for more devices."""
    from flexdkv import learning
    from flexdkv.files import read_text
    from flexdkv.learning.team import Team

    if more_text and not text:  # the parser has no options of several values, so they arrive as arguments
        raise ValueError(f"unexpected argument {more_text[0]}: documents follow --text")
    texts = [read_text(path) for path in (*text, *(more_text or ()))] if text else None
    path = out or Path(f"{Path(model).resolve().name}.safetensors")
    checkpoint = Path(f"{path}.checkpoint")
    with _process_group():
        team = Team()
        team.from_leader(lambda: _check_writable(path, overwrite))
        if team.leads and checkpoint.exists():
            console.print(f"Resuming from {checkpoint}")
        loaded, tokenizer = load_model(model, dtype, device)
        with _reporting(team.leads) as progress, warnings.catch_warnings(record=True) as caught:
            pattern = learning.learn(
                loaded,
                tokenizer,
                length=length,
                texts=texts,
                recipe=recipe,
                ranking=ranking,
                ratio=ratio,
                block=block,
                sink=sink,
                recent=recent,
                documents=documents,
                steps=steps,
                batch=batch,
                held_out=held_out,
                memory_gb=memory_gb,
                seed=seed,
                checkpoint=checkpoint,
                progress=progress,
            )
    if team.leads:
        replace(pattern, info=pattern.info | {"command": shlex.join(["flexdkv", *sys.argv[1:]])}).save(path)
        checkpoint.unlink()
        console.print(_table(pattern.info["held_out"]))
        for warning in caught:
            console.print(f"Warning: {warning.message}")
        console.print(f"Wrote {path}, with a default budget of keep={pattern.keep:.2f}")


def _check_writable(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder: give --out a file name")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists: pass --overwrite, or choose another name with --out")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _process_group() -> Iterator[None]:
    """Join the other processes under torchrun. Gloo is enough on any device: only gate gradients travel."""
    from datetime import timedelta

    import torch.distributed as dist

    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    dist.init_process_group("gloo", timeout=timedelta(hours=6))  # one may wait for a whole round of prefills
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def _reporting(shown: bool) -> Iterator[Any]:
    """A progress bar on a terminal; in a log, a line with the time left for each tenth of a stage."""
    if not shown:
        yield None
        return
    tasks: dict[str, Any] = {}
    with progress_bar() as bar:
        bar.speed_estimate_period = 600  # spans several prefills, which come in bursts

        def report(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bar.add_task(stage, total=total, completed=done)
            bar.update(tasks[stage], completed=done)
            if not console.is_terminal and done % -(-total // 10) == 0:
                left = bar.tasks[-1].time_remaining
                console.print(f"{stage} {done}/{total}" + (f", about {left:.0f} s left" if left else ""))

        yield report


def _table(rows: list[dict[str, Any]]) -> Table:
    title = f"Held out: {rows[0]['questions']} questions, {rows[0]['prose_tokens']} prose tokens"
    table = Table("keep", "correct", "accuracy (95% interval)", "KL to dense", title=title, box=None)
    for row in rows:
        table.add_row(
            "dense" if row["keep"] == 1 else f"{row['keep']:.2f}",
            str(row["correct"]),
            f"{row['accuracy']:.0%} ({row['accuracy_low']:.0%} to {row['accuracy_high']:.0%})",
            f"{row['kl']:.4f}",
        )
    return table
