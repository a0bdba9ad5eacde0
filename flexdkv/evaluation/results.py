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

    metric: str
    scores: list[float]
    kept: list[float]
    answers: list[str]  # empty unless text was generated
    needle: Needle | None
    part: str = ""  # its column, in a task that has several
    weight: float = 1  # for worth, the dense model's gain from the context; `scores` are the variants' gains


def outcomes_of(probe: Probe, entries: Sequence[Entry]) -> list[Outcome]:
    kept, values = [entry.kept for entry in entries], [entry.value for entry in entries]
    if numbers := [value for value in values if isinstance(value, list)]:
        losses, (dense, *_), (bare, *_), kls = zip(*numbers, strict=True)
        return [
            Outcome("worth", [bare - loss for loss in losses], kept, [], None, "worth", bare - dense),
            Outcome("kl", list(kls), kept, [], None, "KL"),
        ]
    answers = [value for value in values if isinstance(value, str)]
    scores = map(probe.metric, answers) if probe.metric else (x for x in values if not isinstance(x, list))
    needle = None
    if probe.needle:
        start = probe.needle.start
        needle = Needle(start / probe.boundary, start, probe.boundary - start)
    metric = "kl" if probe.kind == "kl" else "score"
    return [Outcome(metric, list(map(float, scores)), kept, answers, needle, probe.part)]


@dataclass(frozen=True)
class Result:
    """One method at one budget on one task."""

    task: str
    length: int | None
    method: str
    keep: float | None  # as asked for
    kept: float  # as measured: the mean share of the dense cache's bytes
    metric: str  # "score", from 0 to 1; "kl", in nats per token; or "worth", where dense is 1
    mean: float
    interval: tuple[float, float]  # 95%
    count: int
    suite: str | None = None  # set on the tasks that a suite's mean covers
    scores: list[float] = field(default_factory=list)  # in the same order for every method
    answers: list[str] = field(default_factory=list)
    needles: list[Needle] = field(default_factory=list)


def task_results(task: Task, variants: Sequence[Variant], outcomes: Sequence[Outcome]) -> list[Result]:
    results, metric, part = [], outcomes[0].metric, outcomes[0].part
    weights = [outcome.weight for outcome in outcomes]
    for index, variant in enumerate(variants):
        scores = [outcome.scores[index] for outcome in outcomes]
        mean = sum(scores) / (sum(weights) or 1)
        if (
            metric == "score"
        ):  # Wilson's interval is for pass or fail; for partial scores it errs on the wide side
            low, high = wilson_interval(sum(scores), len(scores))
        elif len(scores) == 1:
            low = high = mean
        else:  # of a ratio of sums, to first order
            unit = fmean(weights) or 1
            low, high = mean_interval(
                [mean + (x - mean * w) / unit for x, w in zip(scores, weights, strict=True)]
            )
        result = Result(
            f"{task.name} {part}" if part else task.name,
            task.length,
            variant.name,
            variant.keep,
            kept=fmean(outcome.kept[index] for outcome in outcomes),
            metric=metric,
            mean=mean,
            interval=(low if metric == "worth" else max(low, 0.0), high),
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
