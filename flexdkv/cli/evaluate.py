"""`flexdkv eval`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from typer import Option

from flexdkv.cli.console import say
from flexdkv.cli.jobs import reporting, start_job
from flexdkv.cli.models import DeviceOption, Dtype, DtypeOption, load_model

T = TypeVar("T")

_TASKS = (
    "needles, needles-turn-2, kl, questions=FILE, worth=FILE, ruler, ruler-offline, longbench, scbench, "
    "one task as in ruler:vt, NAME=PATH for local text or data, or your own .jsonl file. Default: needles,kl."
)
_METHODS = (
    "distance-kv, streaming-llm, duo-attention, moa, kvzip-ci, baselines, ablations, struct-kv, "
    "residual-kv, freq-depth-kv, int8, distance-kv-int8, ..., "
    "or NAME=FILE for any pattern. Dense always runs. Default: distance-kv,streaming-llm."
)


def evaluate(
    model: Annotated[str, typer.Argument(help="A Hub name or a folder.")],
    task: Annotated[list[str] | None, Option(help=_TASKS)] = None,
    method: Annotated[list[str] | None, Option(help=_METHODS)] = None,
    pattern: Annotated[
        str | None,
        Option(help="The Distance-KV pattern. Default: the shipped one, a learned one or a calibration."),
    ] = None,
    budget: Annotated[
        list[str] | None, Option(help="Budgets for Distance-KV, as in patch: 0.125, 2GB or auto.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(help="Shares of each context's bytes that stay. Default: the pattern's own.")
    ] = None,
    length: Annotated[
        list[str] | None,
        Option(help="Tokens of prompt and answer. Default: 4096; for data sets, the window."),
    ] = None,
    samples: Annotated[
        list[str] | None, Option(help="Contexts at each length: one count, or one for each --task.")
    ] = None,
    out: Annotated[Path, Option(help="Folder for the report, and for resuming.")] = Path("flexdkv-eval"),
    after_question: Annotated[
        bool, Option("--after-question", help="Prune where plain generate does, which is an easier test.")
    ] = False,
    max_new_tokens: Annotated[int | None, Option(min=1, help="Lower the tasks' own limits to this.")] = None,
    cache_gb: Annotated[float, Option(min=0, help="Room for the caches that answer in one batch.")] = 8.0,
    compile: Annotated[bool, Option(help="Use generated kernels.")] = True,
    seed: int = 0,
    dtype: DtypeOption = Dtype.auto,
    device: DeviceOption = None,
) -> None:
    """Measure what pruning costs, against dense and baselines at equal bytes.

    Lists take commas or a repeated option. Run the same command again to resume; use torchrun to shard.
    """
    chosen = {
        "tasks": _listed(task, str, "--task"),
        "methods": _listed(method, str, "--method"),
        "budget": _listed(budget, str, "--budget"),
        "keep": _listed(keep, float, "--keep"),
        "lengths": _listed(length, int, "--length"),
        "samples": _listed(samples, int, "--samples"),
    }
    start_job(model)
    from flexdkv import evaluation
    from flexdkv.learning.team import Team

    leads = Team().leads
    loaded, tokenizer = load_model(model, dtype, device)
    with reporting(leads) as progress:
        evaluation.evaluate(
            loaded,
            tokenizer,
            out,
            **{name: values for name, values in chosen.items() if values},  # type: ignore[arg-type]
            pattern=pattern,
            seed=seed,
            protocol=evaluation.Protocol(after_question, max_new_tokens, cache_gb * 1e9, compile),
            progress=progress,
        )
    if leads:
        print((out / "results.md").read_text(encoding="utf-8"))
        say(f"Wrote the table, results.json and plots to {out}")


def _listed(values: list[str] | None, parse: Callable[[str], T], option: str) -> list[T]:
    """Values split at commas, except those that name a file, which may have commas of its own."""
    items = []
    for value in values or ():
        items += [value] if Path(value.split("=", 1)[-1]).exists() else [x.strip() for x in value.split(",")]
    try:
        return [parse(item) for item in items if item]
    except ValueError:
        raise ValueError(f"{option} takes numbers separated by commas, not {','.join(items)}") from None
