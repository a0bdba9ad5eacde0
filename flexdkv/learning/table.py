"""Needle accuracy and KL against budget on unseen samples, and the default budget that follows."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch

from flexdkv.learning.branches import Branches
from flexdkv.learning.documents import Writer
from flexdkv.learning.recording import record
from flexdkv.learning.retrieval import Sighting, run_dense
from flexdkv.learning.statistics import wilson_interval
from flexdkv.learning.wording import Phrasebook
from flexdkv.pattern import Pattern

DENSE = "dense"
DOCUMENTS = 6
BUDGETS = (0.1, 0.15, 0.2, 0.35, 0.5, 0.75)
CLOSE_ACCURACY, CLOSE_KL = 0.95, 0.05  # close to dense: this share of its answers, and at most these nats
USABLE_ACCURACY = 0.25  # a dense model below this cannot do the task, and its answers judge nothing
_FACTS, _CUTS, _PROSE_TOKENS = 16, 4, 64  # in one document

Row = dict[str, Any]


@dataclass
class Tally:
    """One pattern on one document."""

    correct: list[bool] = field(default_factory=list)
    kls: list[float] = field(default_factory=list)  # one per prose window
    prose_tokens: int = 0


def budgets(pattern: Pattern) -> dict[str, Pattern]:
    """The pattern at each of the table's budgets that leaves room for a bin."""
    least = replace(pattern, bits=torch.zeros_like(pattern.bits)).keep
    return {str(keep): pattern.at(keep) for keep in BUDGETS if keep > least}


def draw_samples(
    model: Any, writer: Writer, blank: Pattern, text: str, book: Phrasebook, length: int, rng: random.Random
) -> list[Branches]:
    """Prefill one document and cut it near its end. Each prunable fact is asked once; prose holds no fact."""
    window = max(1, min(_PROSE_TOKENS, (length - blank.sink - blank.recent) // (4 * _CUTS)))
    boundaries = range(length - _CUTS * window, length, window)
    reach = boundaries[0] - blank.recent
    document = writer.document(text, length, min(_FACTS, max(2, length // 128)), book, rng, length - reach)
    questions = [writer.ask(fact) for fact in document.facts_within(blank.sink, reach)]
    recording = record(model, document.ids)
    return [Branches(model, recording, cut, questions[i::_CUTS], window) for i, cut in enumerate(boundaries)]


@torch.no_grad()
def measure(
    samples: Iterable[Branches], blank: Pattern, patterns: Mapping[str, Pattern]
) -> tuple[dict[str, Tally], list[Sighting]]:
    """Score the dense model and each pattern on the same samples."""
    tallies, sightings = {name: Tally() for name in (DENSE, *patterns)}, []
    for branches in samples:
        dense, seen = run_dense(branches, blank)
        sightings += seen
        for name, tally in tallies.items():
            outcome = dense if name == DENSE else branches.run(patterns[name], patterns[name].bits)
            tally.correct += outcome.correct.tolist()
            tally.kls.append(outcome.kl.item())
            tally.prose_tokens += branches.prose
    return tallies, sightings


def summarise(tallies: Sequence[Tally]) -> Row:
    correct = [answer for tally in tallies for answer in tally.correct]
    low, high = wilson_interval(sum(correct), len(correct))
    return {
        "correct": sum(correct),
        "questions": len(correct),
        "accuracy": round(sum(correct) / max(1, len(correct)), 4),
        "accuracy_low": round(low, 4),
        "accuracy_high": round(high, 4),
        "kl": round(fmean(kl for tally in tallies for kl in tally.kls), 5),
        "prose_tokens": sum(tally.prose_tokens for tally in tallies),
    }


def dense_can_answer(rows: Sequence[Row]) -> bool:
    """`rows` rise in budget and end with the dense model's."""
    return rows[-1]["accuracy"] >= USABLE_ACCURACY


def default_budget(rows: Sequence[Row]) -> float:
    """The smallest budget from which every larger one stays close to dense."""
    needed = CLOSE_ACCURACY * rows[-1]["correct"] if dense_can_answer(rows) else 0
    budget = 1.0
    for row in reversed(rows[:-1]):
        if row["correct"] < needed or row["kl"] > CLOSE_KL:
            break
        budget = row["keep"]
    return budget
