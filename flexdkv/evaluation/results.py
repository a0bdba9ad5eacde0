"""From single measurements to means and intervals."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from flexdkv.evaluation.journal import Entry
from flexdkv.evaluation.methods import Variant
from flexdkv.evaluation.probes import Probe, Task
from flexdkv.learning.statistics import mean_interval, wilson_interval


class Needle(NamedTuple):
    depth: float  # from 0 at the context's start to 1 at its end
    position: int
    distance: int  # tokens between it and the boundary


class Outcome(NamedTuple):
    """One probe under every variant."""

    is_kl: bool
    scores: list[float]
    kept: list[float]
    answers: list[str]  # empty unless text was generated
    needle: Needle | None

    @classmethod
    def of(cls, probe: Probe, entries: Sequence[Entry]) -> "Outcome":
        answers = [entry.value for entry in entries if isinstance(entry.value, str)]
        scores = map(probe.metric, answers) if probe.metric else (entry.value for entry in entries)
        needle = None
        if probe.needle:
            start = probe.needle.start
            needle = Needle(start / probe.boundary, start, probe.boundary - start)
        return cls(probe.kind == "kl", list(map(float, scores)), [e.kept for e in entries], answers, needle)


@dataclass(frozen=True)
class Result:
    """One method at one budget on one task."""

    task: str
    length: int | None
    method: str
    keep: float | None  # as asked for
    kept: float  # as measured: the mean share of the dense cache's bytes
    metric: str  # "score", from 0 to 1, or "kl", in nats per token
    mean: float
    interval: tuple[float, float]  # 95%
    count: int
    suite: str | None = None  # set on the tasks that a suite's mean covers
    scores: list[float] = field(default_factory=list)  # in the same order for every method
    answers: list[str] = field(default_factory=list)
    needles: list[Needle] = field(default_factory=list)


def task_results(task: Task, variants: Sequence[Variant], outcomes: Sequence[Outcome]) -> list[Result]:
    results, is_kl = [], outcomes[0].is_kl
    for index, variant in enumerate(variants):
        scores = [outcome.scores[index] for outcome in outcomes]
        # Wilson's interval is for pass or fail; for partial scores it errs on the wide side.
        low, high = mean_interval(scores) if is_kl else wilson_interval(sum(scores), len(scores))
        result = Result(
            task.name,
            task.length,
            variant.name,
            variant.keep,
            kept=fmean(outcome.kept[index] for outcome in outcomes),
            metric="kl" if is_kl else "score",
            mean=fmean(scores),
            interval=(max(low, 0.0), high),
            count=len(scores),
            suite=task.suite,
            scores=scores,
            answers=[outcome.answers[index] for outcome in outcomes if outcome.answers],
            needles=[outcome.needle for outcome in outcomes if outcome.needle],
        )
        results.append(result)
    return results


def suite_means(tasks: Sequence[Task], results: Sequence[Result]) -> list[Result]:
    """For each suite of which several tasks ran: the mean of its categories, each the mean of its tasks."""
    category = {task.name: task.category or task.name for task in tasks}
    groups: dict[tuple[str, int | None, str, float | None], list[Result]] = {}
    for result in results:
        if result.suite:
            groups.setdefault((result.suite, result.length, result.method, result.keep), []).append(result)
    means = []
    for (suite, length, method, keep), parts in groups.items():
        sizes = Counter(category[part.task] for part in parts)
        weighted = [(1 / len(sizes) / sizes[category[part.task]], part) for part in parts]
        mean = sum(weight * part.mean for weight, part in weighted)
        kept = sum(weight * part.kept for weight, part in weighted)
        # As many equally weighted samples would give the same variance.
        trials = round(1 / sum(weight**2 / part.count for weight, part in weighted))
        interval, count = wilson_interval(min(mean, 1) * trials, trials), sum(part.count for part in parts)
        if len(parts) > 1:
            name = f"{suite}, mean of {len(parts)}"
            means.append(Result(name, length, method, keep, kept, "score", mean, interval, count))
    return means
