"""A whole evaluation: load the tasks, make the methods, measure, and write the report."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from flexdkv.evaluation import plots, tables
from flexdkv.evaluation.journal import Journal
from flexdkv.evaluation.methods import DISTANCE_KV, Bench, Variant, variants_of
from flexdkv.evaluation.probes import Task
from flexdkv.evaluation.results import Result, outcomes_of, suite_means, task_results
from flexdkv.evaluation.runner import Protocol, Runner
from flexdkv.evaluation.tasks import Request, load_tasks
from flexdkv.files import PathLike, check_ours, replacing, write_picture
from flexdkv.hf.patching import unpatch
from flexdkv.hf.support import window_of
from flexdkv.learning.recipe import Progress
from flexdkv.learning.team import Team
from flexdkv.pattern import Pattern

DEFAULT_LENGTH = 4096


def evaluate(
    model: Any,
    tokenizer: Any,
    out: PathLike,
    *,
    tasks: Sequence[str] = ("needles", "kl"),
    methods: Sequence[str] = (DISTANCE_KV, "streaming-llm"),
    pattern: Pattern | PathLike | None = None,
    budget: Sequence[float | str] = (),
    keep: Sequence[float] = (),
    lengths: Sequence[int] = (),
    samples: Sequence[int] = (),
    seed: int = 0,
    protocol: Protocol = Protocol(),  # noqa: B008 (it is frozen)
    progress: Progress | None = None,
) -> list[Result]:
    """Measure every method at every budget on every task, and write the report into the folder `out`.

    The arguments are those of `flexdkv eval`. The model is left unpatched. Inside a `torch.distributed`
    group, every process calls this alike, measures its share of the contexts, and gets all results.
    """
    folder, team, progress = Path(out), Team(), progress or (lambda stage, done, total: None)
    window = window_of(model.config)
    request = Request(tokenizer, window, max(lengths, default=window), seed=seed)
    lengths = sorted(set(lengths)) or [min(DEFAULT_LENGTH, window)]
    loaded = load_tasks(tasks, lengths, request, samples)
    team.from_leader(lambda: _check_folder(folder, loaded))
    folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(folder, team.rank)
    try:
        bench = Bench(unpatch(model), tokenizer, pattern, max(lengths), folder, progress)
        variants = variants_of(methods, keep, bench, budget)
        results = _measure(Runner(bench, variants, journal, protocol), loaded, team, progress)
    finally:
        unpatch(model)
    if team.leads:
        settings = {
            "model": model.name_or_path,
            "dtype": str(model.dtype).removeprefix("torch."),
            "device": model.device.type,
            "seed": seed,
            "after_question": protocol.after_question,
            "max_new_tokens": protocol.max_new_tokens,
            "notes": {variant.name: variant.method.note for variant in variants if variant.method.note},
            "versions": {name: version(name) for name in ("flexdkv", "torch", "transformers")},
        }
        _write_report(folder, settings, results)
        _draw(bench, variants, results, protocol)
    return results


def _check_folder(folder: Path, tasks: Sequence[Task]) -> None:
    """Refuse now, not after hours of measuring, to write over the user's own files."""
    for name in ("results.json", "results.md"):
        check_ours(folder / name, "report")
    for name in ("bytes", *(task.name for task in tasks if task.name.startswith("needles"))):
        check_ours(folder / f"{name}.png", "picture")


def _measure(runner: Runner, tasks: Sequence[Task], team: Team, progress: Progress) -> list[Result]:
    work = [(number, index) for number, task in enumerate(tasks) for index in range(len(task.cases))]
    mine, outcomes = team.share(work), {}
    for done, (number, index) in enumerate(mine):
        progress("Contexts", done, len(mine))
        probes = tasks[number].cases[index]()
        outcomes[number, index] = [
            one for pair in zip(probes, runner.run(probes), strict=True) for one in outcomes_of(*pair)
        ]
    for part in team.gather(outcomes):
        outcomes |= part
    results = []
    for number, task in enumerate(tasks):
        in_order = [outcome for index in range(len(task.cases)) for outcome in outcomes[number, index]]
        for column in dict.fromkeys(outcome.part for outcome in in_order):
            results += task_results(task, runner.variants, [x for x in in_order if x.part == column])
    return results + suite_means(tasks, results)


def _write_report(folder: Path, settings: dict[str, Any], results: Sequence[Result]) -> None:
    texts = {
        "results.json": json.dumps(settings | {"results": list(map(asdict, results))}),
        "results.md": tables.markdown(results, settings["notes"], settings["after_question"]),
    }
    for name, text in texts.items():
        with replacing(folder / name, "report") as scratch:
            scratch.write_text(text, encoding="utf-8")


def _draw(bench: Bench, variants: Sequence[Variant], results: Sequence[Result], protocol: Protocol) -> None:
    where = "after" if protocol.after_question else "before"
    title = f"{Path(bench.model.name_or_path).name}, pruned {where} the question"
    write_picture(bench.folder / "bytes.png", plots.budget_figure(results, title))
    ours = any(variant.name == DISTANCE_KV for variant in variants)
    protected = (bench.pattern.sink, bench.pattern.recent) if ours else (0, 0)
    for task in dict.fromkeys(result.task for result in results if result.needles):
        grid = [result for result in results if result.task == task]
        write_picture(bench.folder / f"{task}.png", plots.needle_figure(grid, title, *protected))
