"""`flexdkv learn`."""

import shlex
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flexdkv.cli.console import console, say
from flexdkv.cli.jobs import reporting, start_job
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
    start_job(model)
    from flexdkv import learning
    from flexdkv.files import check_writable, read_text
    from flexdkv.learning.team import Team
    from flexdkv.pattern.summary import held_out_table

    if more_text and not text:  # the parser has no options of several values, so they arrive as arguments
        raise ValueError(f"unexpected argument {more_text[0]}: documents follow --text")
    texts = [read_text(path) for path in (*text, *(more_text or ()))] if text else None
    path = out or Path(f"{Path(model).resolve().name}.safetensors")
    checkpoint = Path(f"{path}.checkpoint")
    team = Team()
    team.from_leader(lambda: check_writable(path, "pattern", overwrite))
    if team.leads and checkpoint.exists():
        say(f"Resuming from {checkpoint}")
    loaded, tokenizer = load_model(model, dtype, device)
    with reporting(team.leads) as progress, warnings.catch_warnings(record=True) as caught:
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
        console.print(held_out_table(pattern.info["held_out"]))
        for warning in caught:
            say(f"Warning: {warning.message}")
        say(f"Wrote {path}, with a default budget of keep={pattern.keep:.2f}")
