"""The default recipe: a few prefills, cut at many boundaries, teach one ranking for every budget."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from flexdkv.learning.branches import Branches
from flexdkv.learning.documents import Document, Question
from flexdkv.learning.gates import budget_threshold, hard_concrete
from flexdkv.learning.rankings import Ranking
from flexdkv.learning.recipe import Workshop
from flexdkv.learning.wording import TRAINING
from flexdkv.pattern import Pattern

STEPS_PER_DOCUMENT = 40
STEPS_PER_VISIT = 10  # steps in a row on one document; if none fits in memory, each visit is a prefill
TOKENS_PER_FACT = 192
MOST_FACTS = 128
QUESTIONS, COPIES, PROSE_TOKENS = 4, 1, 48  # in one step
ANSWER_WEIGHT, DRIFT_WEIGHT, KL_WEIGHT = 0.3, 10.0, 3.0
LEARNING_RATE = 0.15
WEIGHT_DECAY = 0.05  # a gate whose score has run far from the threshold gets no gradient
SHARES = (0.08, 0.4)  # each step draws the share of bins to keep from this range, log-uniformly
FULL_LENGTH_SHARE = 0.7  # of steps cut their document near its end


def default_documents(bins: int) -> int:
    return max(6, round(math.sqrt(bins)))


class DefaultRecipe:
    def __init__(
        self, shop: Workshop, texts: Sequence[str], ranking: Ranking, documents: int, steps: int, batch: int
    ) -> None:
        self.shop, self.steps, self.batch = shop, steps, batch
        self.state = ranking(shop.blank)
        self.optimizer = torch.optim.AdamW(
            self.state.parameters(), LEARNING_RATE, betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY
        )
        facts = min(max(4, shop.length // TOKENS_PER_FACT), MOST_FACTS)
        self.documents = [
            shop.writer.document(texts[i % len(texts)], shop.length, facts, TRAINING, shop.rng("document", i))
            for i in range(documents)
        ]
        assert shop.blank.architecture
        self.prunable = torch.tensor([window is None for window in shop.blank.architecture.windows])

    def start(self) -> None:
        pass

    def losses(self, step: int) -> Iterator[Tensor]:
        for lane in self.shop.team.share(range(self.batch)):
            yield self._loss(step, lane) / self.batch

    def update(self, step: int) -> None:
        # Tight budgets and lost answers give far larger gradients; at one norm, every step has one vote.
        gradients = [p.grad for p in self.state.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).clamp(min=1e-12)
        for gradient in gradients:
            gradient /= norm
        self.optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - step / self.steps))
        self.optimizer.step()

    def pattern(self) -> Pattern:
        return replace(self.shop.blank, scores=self._scores())

    def _scores(self) -> Tensor:
        return self.state().expand(self.shop.blank.bits.shape)

    def _loss(self, step: int, lane: int) -> Tensor:
        shop, rng = self.shop, self.shop.rng("step", step, lane)
        document = self.documents[(step // STEPS_PER_VISIT * self.batch + lane) % len(self.documents)]
        boundary = self._boundary(rng)
        questions = self._questions(document, boundary, rng)
        branches = Branches(shop.model, shop.recordings[document.ids], boundary, questions, PROSE_TOKENS)
        scores = self._scores()
        # Every prunable bin of a KV head costs the same bytes, so a share of them is a byte budget.
        log_alpha = scores - budget_threshold(scores[self.prunable], self._share(step, rng))
        gates = hard_concrete(log_alpha, shop.uniform(scores.shape, "gates", step, lane))
        outcome = branches.run(shop.blank, gates)
        answers = outcome.losses.sum() / max(1, len(questions))
        # Answers alone fit the training wording; staying near the dense model carries over to others.
        return (
            ANSWER_WEIGHT * answers
            + DRIFT_WEIGHT * branches.drift(shop.blank, outcome)
            + KL_WEIGHT * outcome.kl
        )

    def _share(self, step: int, rng: random.Random) -> float:
        """Budgets start loose: until the ranking means something, a tight one loses every answer."""
        least, most = SHARES
        return most * (least / most) ** (rng.random() * min(1, 5 * step / self.steps))

    def _boundary(self, rng: random.Random) -> int:
        """Any length, but often a long one, since only those reach the far bins."""
        blank = self.shop.blank
        first = blank.sink + blank.recent + 1
        last = max(first, self.shop.length - PROSE_TOKENS)
        return round(
            first + (last - first) * rng.uniform(0.85 if rng.random() < FULL_LENGTH_SHARE else 0.1, 1)
        )

    def _questions(self, document: Document, boundary: int, rng: random.Random) -> list[Question]:
        writer, prunable = self.shop.writer, (self.shop.blank.sink, boundary - self.shop.blank.recent)
        facts = document.facts_within(*prunable)
        asked = [writer.ask(fact) for fact in rng.sample(facts, min(QUESTIONS, len(facts)))]
        return asked + [copy for _ in range(COPIES) if (copy := writer.copy(document, *prunable, rng))]
