"""Tasks by name. `NAME=PATH` gives a task its text or its data, and a bare path is the user's own file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

from flexdkv.evaluation.probes import Task
from flexdkv.evaluation.tasks import longbench, own, questions, ruler, scbench, synthetic
from flexdkv.evaluation.tasks.request import Request

MOST_SAMPLES = 100_000
Loader = Callable[[Request], Task]

# These make samples of each length that is asked for.
_GENERATED: dict[str, Loader] = {
    "needles": synthetic.needles,
    "needles-turn-2": partial(synthetic.needles, second_turn=True),
    "kl": synthetic.divergence,
    "questions": partial(questions.load, generating=True),
    "worth": partial(questions.load, generating=False),
    **{f"ruler:{name}": partial(ruler.load, name) for name in ruler.LIMITS},
}
# These run once, cut to the length of the request.
_DATA_SETS: dict[str, Loader] = {
    **{f"longbench:{name}": partial(longbench.load, name) for name in longbench.NAMES},
    **{f"scbench:{name}": partial(scbench.load, name) for name in scbench.CATEGORIES},
}
_LOADERS = _GENERATED | _DATA_SETS
_GROUPS = {
    "ruler-offline": [f"ruler:{name}" for name in ruler.OFFLINE],
    **{
        suite: [name for name in _LOADERS if name.startswith(f"{suite}:")]
        for suite in ("ruler", "longbench", "scbench")
    },
}


def load_tasks(
    specs: Sequence[str], lengths: Sequence[int], request: Request, samples: Sequence[int] = ()
) -> list[Task]:
    """Generated tasks at each of `lengths`, and the others once. `samples` is one count, or one per spec."""
    if too_long := [length for length in lengths if length > request.window]:
        raise ValueError(f"the length {too_long[0]} is past the model's window of {request.window} tokens")
    if len(samples) not in (0, 1, len(specs)) or not all(0 < count <= MOST_SAMPLES for count in samples):
        raise ValueError(f"samples must be one count from 1 to {MOST_SAMPLES}, or one for each task")
    plan = {
        step: count
        for spec, count in zip(specs, cycle(samples or [request.samples]))
        for step in _steps(spec, lengths, request.length)
    }
    tasks = [
        loader(replace(request, source=source, length=length, samples=count))
        for (loader, source, length), count in plan.items()
    ]
    if empty := [task.name for task in tasks if not task.cases]:
        raise ValueError(f"{empty[0]} has no samples")
    names = [(task.name, task.length) for task in tasks]
    if repeated := [name for name, length in names if names.count((name, length)) > 1]:
        raise ValueError(f"two tasks would both be called {repeated[0]}: rename a file, or run them apart")
    return tasks


def _steps(spec: str, lengths: Sequence[int], cap: int) -> list[tuple[Loader, Path | None, int]]:
    name, _, path = spec.partition("=")
    if name not in _LOADERS and name not in _GROUPS:
        if Path(spec).is_file():
            return [(own.load, Path(spec), cap)]
        suite = name.partition(":")[0]
        known = _GROUPS.get(suite) or [*(name for name in _LOADERS if ":" not in name), *_GROUPS]
        raise ValueError(f"{spec} is neither a file nor a task; the tasks are {', '.join(known)}")
    source = Path(path).expanduser() if path else None
    if name in _GROUPS and source is not None and not source.is_dir():
        raise ValueError(f"{name} has several tasks, so {source} must be a folder with a file for each")
    return [
        (_LOADERS[member], source, length)
        for member in _GROUPS.get(name, [name])
        for length in (lengths if member in _GENERATED else [cap])
    ]
