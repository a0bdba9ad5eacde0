"""The retrieval score: how often a query head looks at the token that the model must copy."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from flexdkv.attention.dense import Scoring
from flexdkv.learning.branches import Branches, Outcome
from flexdkv.pattern import Pattern

TOP = 5


class Sighting(NamedTuple):
    bin: int  # where the answer stood
    scores: Tensor  # [layers, query heads]
    weight: float = 1.0


@torch.no_grad()
def run_dense(branches: Branches, geometry: Pattern) -> tuple[Outcome, list[Sighting]]:
    """The unpruned outcome, and per question the share of answer tokens among each head's top five keys."""
    rows, boundary = branches.answer_rows, branches.boundary
    sources = torch.tensor([source for question in branches.questions for source in question.sources]).long()
    hits = []

    def observe(layer: int, q: Tensor, k: Tensor, scoring: Scoring) -> None:
        past = branches.recording.context[layer][0][0, :, :boundary]
        positions = torch.cat([torch.arange(boundary), branches.positions.cpu()]).to(q.device)
        hidden = positions[boundary:][rows, None] - positions >= (scoring.window or torch.inf)
        hidden[:, boundary:] |= ~branches.visible[rows].to(q.device)
        source = sources.to(q.device).expand(q.shape[1], -1)[..., None]
        for head in range(len(k)):
            logits = q[head][:, rows].float() @ torch.cat([past[head], k[head]]).float().T  # [G, rows, keys]
            wanted = logits.masked_fill_(hidden, -torch.inf).gather(-1, source)
            hits.append((((logits > wanted).sum(-1) < TOP) & wanted[..., 0].isfinite()).cpu())

    outcome = branches.run(geometry, torch.ones(geometry.bits.shape), observe=observe)
    by_row = torch.cat(hits).unflatten(0, (geometry.layers, -1)).float()
    by_question = by_row.split([len(question.sources) for question in branches.questions], -1)
    bins = geometry.token_bins(boundary)
    return outcome, [
        Sighting(int(bins[question.sources[0]]), scores.mean(-1))
        for question, scores in zip(branches.questions, by_question, strict=False)
    ]


def retrieval_profile(sightings: Iterable[Sighting], bins: int) -> Tensor | None:
    """The weighted mean score [layers, query heads, bins]; a bin that held no answer is interpolated."""
    totals: dict[int, Tensor] = {}
    weights: dict[int, float] = {}
    for where, scores, weight in sightings:
        if where < bins:
            totals[where] = totals.get(where, 0) + weight * scores
            weights[where] = weights.get(where, 0) + weight
    if not (seen := sorted(totals)):
        return None
    means = torch.stack([totals[where] / weights[where] for where in seen], -1)
    spread = numpy.stack([numpy.interp(range(bins), seen, row) for row in numpy.eye(len(seen))])
    return means @ torch.from_numpy(spread).float()
